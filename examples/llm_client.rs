//! A reqwest client for an API that limits requests and tokens per tenant, and streams its answers.

mod support;

use std::time::Duration;

use axum::{Router, routing::post};
use reqwest::{Client, Request};
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, http::BodyHold, leaky_bucket::Rate,
};

const MINUTE: Duration = Duration::from_secs(60);
const EXPECTED_ANSWER_TOKENS: u64 = 200;

fn tokens(text: &[u8]) -> u64 {
    text.len() as u64 / 4
}

fn estimate(request: &Request) -> u64 {
    EXPECTED_ANSWER_TOKENS + request.body().and_then(|body| body.as_bytes()).map_or(0, tokens)
}

fn tenant(request: &Request) -> String {
    request.headers().get("x-tenant").and_then(|it| it.to_str().ok()).unwrap_or_default().into()
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = support::serve(Router::new().route("/", post("A short answer."))).await?;

    let bucket = LeakyBucketLayer::builder()
        .rate(30_000, MINUTE) // tokens
        .and_rate(Rate::requests(500, MINUTE))
        .cost(estimate)
        .key(tenant)
        .http() // Retry-After pauses that tenant's bucket
        .build()?;
    let limit = AdaptiveConcurrencyLimitLayer::builder()
        .initial_concurrency(8) // long streams teach the limit slowly
        .http()
        .hold(BodyHold::until_end().max_hold(5 * MINUTE))
        .build()?;
    let (quota, http) = (bucket.handle(), Client::builder().no_proxy().build()?);
    let client = ServiceBuilder::new().layer(bucket.and(limit)).service(http.clone());

    let start = tokio::time::Instant::now();
    for prompt in ["Hello", "Tell me more", "Thanks"] {
        let request = http.post(&url).header("x-tenant", "acme").body(prompt).build()?;
        let estimated = estimate(&request);
        let answer = client.clone().oneshot(request).await?.bytes().await?;
        let actual = tokens(prompt.as_bytes()) + tokens(&answer);
        quota.settle_for("acme", estimated, actual);
        println!("{:.0?}: estimated {estimated} tokens, used {actual}", start.elapsed());
    }
    Ok(())
}
