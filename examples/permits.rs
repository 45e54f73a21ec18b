//! Limits for code that is not a tower service: queries and HTTP calls under one shared limit.

mod support;

use std::{io, time::Duration};

use axum::{Router, routing::get};
use futures_util::future::try_join_all;
use reqwest_middleware::ClientBuilder;
use tokio::time::sleep;
use tower::BoxError;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Outcome};

/// Stands for a database driver's call.
async fn count_orders(customer: u32) -> io::Result<u32> {
    sleep(Duration::from_millis(5)).await;
    if customer == 3 { Err(io::ErrorKind::NotFound.into()) } else { Ok(customer * 2) }
}

/// Only a timeout means that the database is overloaded. A missing row says nothing about load.
fn classify(result: &io::Result<u32>) -> Outcome {
    match result {
        Ok(_) => Outcome::Success,
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Outcome::OVERLOAD,
        Err(_) => Outcome::Ignore,
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = support::serve(Router::new().route("/", get("ok"))).await?;

    // The API in front of the database, and the database itself, have one capacity.
    let limit = AdaptiveConcurrencyLimitLayer::builder().http().build()?;
    let http = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(10)).build()?;
    let client = ClientBuilder::new(http).with(limit.clone()).build();

    try_join_all((0..5).map(async |customer| {
        let orders = limit.acquire().classifier(classify).run(count_orders(customer)).await?;
        let status = client.get(&url).send().await?.status();
        println!("customer {customer}: {orders:?} orders, and the API says {status}");
        Ok::<_, BoxError>(())
    }))
    .await?;

    // One export a minute for each customer, with no waiting.
    let exports = LeakyBucketLayer::builder().rate(1, Duration::from_secs(60)).build()?;
    for customer in [1, 2, 1] {
        match exports.acquire().key(customer).now() {
            Ok(_permit) => println!("export for customer {customer}: started"),
            Err(rejected) => println!("export for customer {customer}: {rejected}"),
        }
    }
    Ok(())
}
