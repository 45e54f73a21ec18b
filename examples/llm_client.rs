//! A reqwest client for an LLM API that gives each API key so many requests and tokens a minute.

mod support;

use std::time::Duration;

use axum::{Router, routing::post};
use reqwest::{Client, Request, Response, header::AUTHORIZATION};
use serde_json::{Value, json};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer,
    http::BodyHold,
    leaky_bucket::{Handle, Rate},
    retry::RetryPolicy,
};

const MINUTE: Duration = Duration::from_secs(60);
const MAX_ANSWER_TOKENS: u64 = 1_000;

/// The most that a request can use: its prompt, at some 4 bytes a token, and its longest answer.
fn estimate(request: &Request) -> u64 {
    let bytes = request.body().and_then(|body| body.as_bytes()).unwrap_or_default();
    bytes.len() as u64 / 4 + MAX_ANSWER_TOKENS
}

/// Keys stay in memory, and are not logged. Never turn on `label_keys` for these.
fn api_key(request: &Request) -> String {
    request.headers().get(AUTHORIZATION).and_then(|it| it.to_str().ok()).unwrap_or_default().into()
}

/// Its clones share the limits.
#[derive(Clone, Debug)]
pub struct Llm {
    url: String,
    http: Client,
    limited: BoxCloneSyncService<Request, Response, BoxError>,
    quota: Handle,
}

impl Llm {
    /// A client for the API at `url`.
    pub fn new(url: String, http: Client) -> Result<Self, BoxError> {
        let bucket = LeakyBucketLayer::builder()
            .and_rate(Rate::new(30_000, MINUTE).with_burst(10_000)) // tokens
            .and_rate(Rate::requests(500, MINUTE).with_burst(10))
            .cost(estimate)
            .key(api_key)
            .http() // a 429 pauses that key
            .follow_quota_headers() // slows down if the key has less, or others use it too
            .build()?;
        let limit = AdaptiveConcurrencyLimitLayer::builder()
            .initial_concurrency(16) // long answers teach the limit slowly
            .queue(1_000, MINUTE)
            .key(api_key) // or one key's 429 would pause them all
            .http()
            .hold(BodyHold::until_end().max_hold(5 * MINUTE))
            .build()?;
        let quota = bucket.handle();
        let limited = ServiceBuilder::new()
            .retry(RetryPolicy::http().any_method()) // a completion changes nothing at the server
            .layer(bucket.and(limit))
            .service(http.clone());
        Ok(Self { url, http, limited: BoxCloneSyncService::new(limited), quota })
    }

    /// The API's answer to `prompt`.
    pub async fn complete(&self, key: &str, prompt: &str) -> Result<Value, BoxError> {
        let body = json!({ "prompt": prompt, "max_tokens": MAX_ANSWER_TOKENS });
        let request = self.http.post(&self.url).bearer_auth(key).timeout(5 * MINUTE);
        let request =
            request.header("content-type", "application/json").body(body.to_string()).build()?;
        let (key, estimated) = (api_key(&request), estimate(&request));

        let response = self.limited.clone().oneshot(request).await?.error_for_status()?;
        let answer: Value = serde_json::from_slice(&response.bytes().await?)?;
        // What was not used goes to those who wait. An attempt that failed keeps its estimate.
        let used = answer["usage"]["total_tokens"].as_u64().unwrap_or(estimated);
        self.quota.settle_for(key, estimated, used);
        Ok(answer)
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let answer = json!({ "text": "A short answer.", "usage": { "total_tokens": 60 } }).to_string();
    let url = support::serve(Router::new().route("/", post(answer))).await?;
    let llm = Llm::new(url, Client::builder().no_proxy().build()?)?;

    // By their estimates, these 30 would take 40 s.
    let start = tokio::time::Instant::now();
    let calls = (0..30).map(|_| llm.complete("key-of-acme", "Hello"));
    let answers = futures_util::future::try_join_all(calls).await?;
    println!("{} answers in {:.1?}", answers.len(), start.elapsed());
    Ok(())
}
