//! Evens out a burst, and refuses what would wait too long.

mod support;

use std::time::Duration;

use axum::{Router, routing::get};
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_sluice::{LeakyBucketLayer, Rejected};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = support::serve(Router::new().route("/", get("hello"))).await?;

    let bucket =
        LeakyBucketLayer::builder().rate(5, Duration::from_secs(1)).capacity(5).http().build()?;
    let client = ServiceBuilder::new()
        .layer(bucket)
        .service(Client::builder(TokioExecutor::new()).build_http());

    let start = Instant::now();
    let calls = (0..7).map(async |number| {
        match client.clone().oneshot(Request::get(&url).body(String::new())?).await {
            Ok(response) => {
                println!("{number}: {} after {:.1?}", response.status(), start.elapsed())
            }
            Err(error) => match Rejected::find(&*error) {
                Some(rejected) => println!("{number}: {rejected}"),
                None => return Err(error),
            },
        }
        Ok(())
    });
    futures_util::future::try_join_all(calls).await?;
    Ok(())
}
