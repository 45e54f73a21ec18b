//! Protects an axum server: a rate for each API key, and one limit for the whole service.

mod support;

use std::time::Duration;

use axum::{Router, extract::Request, routing::get};
use tower::BoxError;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, http::RejectionResponseLayer};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let api_key = |request: &Request| format!("{:?}", request.headers().get("x-api-key"));
    let bucket = LeakyBucketLayer::builder().rate(1, SECOND).capacity(1).key(api_key).build()?;
    let limit = AdaptiveConcurrencyLimitLayer::builder().queue(1_000, SECOND).http().build()?;
    let limits = (RejectionResponseLayer::new(), bucket.and(limit));
    let app = Router::new().route("/", get("hello")).layer(limits);

    let (url, client) =
        (support::serve(app).await?, reqwest::Client::builder().no_proxy().build()?);
    for key in ["a", "a", "b"] {
        let response = client.get(&url).header("x-api-key", key).send().await?;
        println!(
            "{key}: {}, retry after {:?}",
            response.status(),
            response.headers().get("retry-after")
        );
    }
    Ok(())
}
