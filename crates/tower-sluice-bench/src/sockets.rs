//! Adaptive limits against the same real backends, measured by what the servers count.

#[path = "../../../examples/demo/servers.rs"]
#[allow(dead_code, reason = "the demo uses the rest")]
mod servers;

use std::{sync::Arc, time::Duration};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{runtime::Runtime, sync::Semaphore, time::timeout};
use tower::{BoxError, Layer, Service, ServiceExt, util::BoxService};
use tower_resilience_adaptive::AdaptiveLimiterLayer;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, concurrency::Aimd};

use self::servers::{Behaviour, Server};

/// The most requests that any limiter may have open. It keeps within a default limit on sockets.
const MAX_OPEN: usize = 450;

const LIMITERS: [&str; 6] = [
    "tower-sluice, default",
    "tower-sluice, Aimd",
    "tower-acc, Aimd",
    "tower-acc, Vegas",
    "tower-resilience, Aimd",
    "tower-resilience, Vegas",
];

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How long each limiter runs against each backend, from a cold start.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: u64,
}

pub fn run(options: &Options) -> Result<(), BoxError> {
    let (ms, span) = (Duration::from_millis, Duration::from_secs(options.seconds));
    let backends = [
        ("small: 4 workers, 20 ms", Behaviour::Workers { workers: 4, service_time: ms(20) }),
        ("wide: 300 workers, 50 ms", Behaviour::Workers { workers: 300, service_time: ms(50) }),
        (
            "429 above 1,000/s, 20 ms",
            Behaviour::RateLimit { per_second: 1e3, burst: 50.0, service_time: ms(20) },
        ),
    ];
    println!(
        "| Backend | Limiter | Goodput/s | p50 ms | p99 ms | Refused |\n|---|---|---|---|---|---|"
    );
    for (backend, behaviour) in backends {
        for (index, limiter) in LIMITERS.iter().enumerate() {
            // A runtime for each run, so that its servers and connections end with it.
            let counts = Runtime::new()?.block_on(async {
                let server = Server::start(behaviour).await?;
                if let Ok(failure) = timeout(span, flood(limited(index)?, server.uri.clone())).await
                {
                    failure?;
                }
                Ok::<_, BoxError>(server.counts())
            })?;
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

type Limited = BoxService<Request<String>, Response<Incoming>, BoxError>;

/// Each has its defaults, but for the maximum. For the peers, a 429 is made an error.
fn limited(index: usize) -> Result<Limited, BoxError> {
    fn boxed<S>(service: S) -> Limited
    where
        S: Service<Request<String>, Response = Response<Incoming>, Error: ToString, Future: Send>
            + Send
            + 'static,
    {
        service.map_err(|error| error.to_string().into()).boxed()
    }

    let client = Client::builder(TokioExecutor::new()).build_http();
    let strict = client.clone().map_result(|result: Result<Response<Incoming>, _>| match result? {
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
        _ => boxed(
            AdaptiveLimiterLayer::new(resilience().vegas().max_limit(MAX_OPEN).build()?)
                .layer(strict),
        ),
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
