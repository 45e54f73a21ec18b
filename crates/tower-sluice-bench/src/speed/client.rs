//! The throughput that a hyper client loses to all three layers, against a server that does no work.

use std::time::Duration;

use axum::{Router, routing::get};
use http::{Request, Uri};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{net::TcpListener, task::JoinSet, time::Instant};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};
use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, WarmupRoutingLayer};

use super::{OUT_OF_REACH, SECOND, median, print_header, runtime};

const CALLERS: usize = 32;
const ROUNDS: usize = 21;
const ROUND: Duration = Duration::from_millis(500);

async fn requests_per_second<S>(client: &S, uri: &Uri) -> Result<f64, BoxError>
where
    S: Service<Request<String>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
{
    let start = Instant::now();
    let caller = |_| {
        let (mut client, uri) = (client.clone(), uri.clone());
        async move {
            let mut count = 0;
            while start.elapsed() < ROUND {
                let request = Request::get(&uri).body(String::new())?;
                let response = client.ready().await.map_err(Into::into)?.call(request);
                response.await.map_err(Into::into)?;
                count += 1;
            }
            Ok::<u32, BoxError>(count)
        }
    };
    let counts = (0..CALLERS).map(caller).collect::<JoinSet<_>>().join_all().await;
    let total = counts.into_iter().sum::<Result<u32, _>>()?;
    Ok(f64::from(total) / start.elapsed().as_secs_f64())
}

pub fn run() -> Result<(), BoxError> {
    runtime(2)?.block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let uri: Uri = format!("http://{}/", listener.local_addr()?).parse()?;
        tokio::spawn(
            axum::serve(listener, Router::new().route("/", get(async || ()))).into_future(),
        );

        let bare = Client::builder(TokioExecutor::new()).build_http();
        let limit = AdaptiveConcurrencyLimitLayer::builder().http();
        let layered = |limit| {
            let bucket = LeakyBucketLayer::builder().rate(OUT_OF_REACH.into(), SECOND).http();
            let stack = ServiceBuilder::new()
                .layer(WarmupRoutingLayer::builder().dedicated(bare.clone()).http().build()?)
                .layer(bucket.build()?);
            Ok::<_, BoxError>(stack.layer(limit).service(bare.clone()))
        };
        let roomy = layered(limit.clone().min_concurrency(CALLERS).build()?)?;
        let limit = limit.build()?;
        let adapting = layered(limit.clone())?;

        let (mut rounds, mut limits) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            rounds.push([
                requests_per_second(&bare, &uri).await?,
                requests_per_second(&adapting, &uri).await?,
                requests_per_second(&roomy, &uri).await?,
            ]);
            limits.push(limit.handle().snapshot().limit as f64);
        }
        print_header(&["hyper client", "Requests a second", "Lost"]);
        let names = [
            format!("bare, with {CALLERS} callers"),
            format!("three layers; the limit settles at {}", median(limits)),
            format!("three layers, with a limit of {CALLERS} or more"),
        ];
        for (index, name) in names.iter().enumerate() {
            let rate = median(rounds.iter().map(|round| round[index]).collect());
            let kept = median(rounds.iter().map(|round| round[index] / round[0]).collect());
            println!("| {name} | {rate:.0} | {:.1}% |", 100.0 * (1.0 - kept));
        }
        Ok(())
    })
}
