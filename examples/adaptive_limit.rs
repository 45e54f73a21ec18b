//! Pushes a stream of requests as fast as the backend can take them.

mod support;

use std::time::Duration;

use axum::{Router, routing::get};
use futures_util::{TryStreamExt, stream};
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_sluice::AdaptiveConcurrencyLimitLayer;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let slow = || tokio::time::sleep(Duration::from_millis(10));
    let url = support::serve(Router::new().route("/", get(slow))).await?;

    let limit =
        AdaptiveConcurrencyLimitLayer::builder().max_concurrency_limit(100).http().build()?;
    let handle = limit.handle();
    let client = ServiceBuilder::new()
        .layer(limit)
        .timeout(Duration::from_secs(5))
        .service(Client::builder(TokioExecutor::new()).build_http());

    let requests = (0..1_000).map(|_| Request::get(&url).body(String::new()));
    let requests = requests.collect::<Result<Vec<_>, _>>()?;
    let responses: Vec<_> =
        client.call_all(stream::iter(requests)).unordered().try_collect().await?;
    println!("{} responses; {:?}", responses.len(), handle.snapshot());
    Ok(())
}
