//! Adaptive limits against the same real backends, measured beneath the limiter.

mod nginx;
#[path = "../../../../examples/demo/servers.rs"]
#[allow(dead_code, reason = "the demo uses the rest")]
mod servers;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{
    runtime::{Builder, Runtime},
    sync::Semaphore,
    time::{Instant, timeout},
};
use tower::{
    BoxError, Layer, Service, ServiceExt, service_fn,
    util::{BoxCloneService, BoxService},
};
use tower_resilience_adaptive::AdaptiveLimiterLayer;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, concurrency::Aimd};

use self::{
    nginx::Nginx,
    servers::{Behaviour, Counts, Server},
};

/// The most requests that any limiter may have open. It keeps within a default limit on sockets.
const MAX_OPEN: usize = 450;

const LIMITERS: [&str; 7] = [
    "tower-sluice, default",
    "tower-sluice, Aimd",
    "tower-acc, Aimd",
    "tower-acc, Vegas",
    "tower-resilience, Aimd",
    "tower-resilience, Vegas",
    "none",
];

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How long each limiter runs against each backend, from a cold start.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: u64,
}

pub fn run(options: &Options) -> Result<(), BoxError> {
    let (ms, span) = (Duration::from_millis, Duration::from_secs(options.seconds));
    let workers = |workers, millis| Behaviour::Workers { workers, service_time: ms(millis) };
    let bucket = Behaviour::RateLimit { per_second: 1e3, burst: 50.0, service_time: ms(20) };
    let backends = [
        ("small: 4 workers, 20 ms", workers(4, 20), None),
        ("wide: 300 workers, 50 ms", workers(300, 50), None),
        ("CPU-bound: 1 thread, 2 ms", Behaviour::CpuBound { work: ms(2) }, None),
        ("429 above 1,000/s, 20 ms", bucket, None),
        ("nginx refuses above 1,000/s", workers(MAX_OPEN, 20), Some("burst=50 nodelay")),
        ("nginx delays above 1,000/s", workers(MAX_OPEN, 20), Some("burst=300")),
    ];
    println!(
        "| Backend | Limiter | Goodput/s | p50 ms | p99 ms | Refused |\n|---|---|---|---|---|---|"
    );
    for (backend, behaviour, limit_req) in backends {
        for (index, limiter) in LIMITERS.iter().enumerate() {
            // Runtimes for each run, so that its servers and connections end with it.
            let server_runtime =
                Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
            let server = server_runtime.block_on(Server::start(behaviour))?;
            let nginx = limit_req.map(|options| Nginx::start(options, &server.uri)).transpose()?;
            let uri = nginx.as_ref().map_or(&server.uri, |it| &it.uri).clone();
            let counts = Arc::new(Mutex::new(Counts::default()));
            let run = async {
                timeout(span, flood(limited(index, counts.clone())?, uri)).await.unwrap_or(Ok(()))
            };
            Runtime::new()?.block_on(run)?;

            let counts = counts.lock().expect("counting doesn't panic");
            let goodput = counts.served.len() as f64 / span.as_secs_f64();
            let [p50, p99] = [0.5, 0.99].map(|share| counts.latency(share).as_secs_f64() * 1e3);
            let refused = 100.0 * counts.refused as f64
                / (counts.refused + counts.served.len()).max(1) as f64;
            println!(
                "| {backend} | {limiter} | {goodput:.0} | {p50:.0} | {p99:.0} | {refused:.1}% |"
            );
        }
    }
    Ok(())
}

/// A hyper client that reads each response to its end, and counts it.
fn counting(
    counts: Arc<Mutex<Counts>>,
) -> BoxCloneService<Request<String>, Response<()>, BoxError> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let call = move |request| {
        let (response, counts, sent) = (client.request(request), counts.clone(), Instant::now());
        async move {
            let (head, body) = response.await?.into_parts();
            body.collect().await?;
            let mut counts = counts.lock().expect("counting doesn't panic");
            if head.status.is_success() {
                counts.served.push((sent, sent.elapsed()));
            } else {
                counts.refused += 1;
            }
            Ok(Response::from_parts(head, ()))
        }
    };
    service_fn(call).boxed_clone()
}

type Limited = BoxService<Request<String>, Response<()>, BoxError>;

/// Each has its defaults, but for the maximum. For the peers, a 429 is made an error.
fn limited(index: usize, counts: Arc<Mutex<Counts>>) -> Result<Limited, BoxError> {
    fn boxed<S>(service: S) -> Limited
    where
        S: Service<Request<String>, Response = Response<()>, Error: ToString, Future: Send>
            + Send
            + 'static,
    {
        service.map_err(|error| error.to_string().into()).boxed()
    }

    let client = counting(counts);
    let strict =
        client.clone().map_result(|result: Result<Response<()>, BoxError>| match result? {
            response if response.status().is_success() => Ok(response),
            _ => Err(BoxError::from("refused")),
        });
    let ours = AdaptiveConcurrencyLimitLayer::builder().max_concurrency_limit(MAX_OPEN).http();
    let resilience = AdaptiveLimiterLayer::<tower_resilience_adaptive::Aimd>::builder;
    Ok(match index {
        0 => boxed(ours.build()?.layer(client)),
        1 => boxed(ours.algorithm(Aimd::default()).build()?.layer(client)),
        2 => boxed(tower_acc::ConcurrencyLimit::new(
            strict,
            tower_acc::Aimd::builder().max_limit(MAX_OPEN).build(),
        )),
        3 => boxed(tower_acc::ConcurrencyLimit::new(
            strict,
            tower_acc::Vegas::builder().max_limit(MAX_OPEN).build(),
        )),
        4 => boxed(
            AdaptiveLimiterLayer::new(resilience().aimd().max_limit(MAX_OPEN).build()?)
                .layer(strict),
        ),
        5 => boxed(
            AdaptiveLimiterLayer::new(resilience().vegas().max_limit(MAX_OPEN).build()?)
                .layer(strict),
        ),
        _ => boxed(client),
    })
}

async fn flood(mut client: Limited, uri: http::Uri) -> Result<(), BoxError> {
    let open = Arc::new(Semaphore::new(MAX_OPEN));
    loop {
        let permit = open.clone().acquire_owned().await?;
        let response = client.ready().await?.call(Request::get(&uri).body(String::new())?);
        tokio::spawn(async move { drop((response.await, permit)) });
    }
}
