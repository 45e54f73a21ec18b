//! A bulk API that reports overload inside a 200, as Elasticsearch does. The body is parsed
//! beneath the limiter, so that the classifier can see it. The settings are a Vector block.

mod support;

use std::{sync::Arc, time::Duration};

use axum::{Router, routing::post};
use futures_util::{TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_sluice::{Outcome, config::VectorRequestConfig, http::HttpClassifier};

const SETTINGS: &str = r#"
    concurrency = "adaptive"
    rate_limit_num = 5000
    timeout_secs = 30
"#;

fn was_refused(reply: &Value) -> bool {
    reply["items"].as_array().into_iter().flatten().any(|item| item["index"]["status"] == 429)
}

fn classify(result: &Result<Value, BoxError>) -> Outcome {
    match result {
        Ok(reply) if was_refused(reply) => Outcome::OVERLOAD,
        Ok(_) => Outcome::Success,
        Err(error) => HttpClassifier::default().classify_error(&**error),
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (url, http) = (
        support::serve(index_with_eight_writers()).await?,
        reqwest::Client::builder().no_proxy().build()?,
    );

    let limits = toml::from_str::<VectorRequestConfig>(SETTINGS)?.build("bulk", classify)?;
    let handle = limits.limit_handle();
    let client = ServiceBuilder::new().layer(limits).service_fn(async |batch: String| {
        let response = http.post(&url).body(batch).send().await?.error_for_status()?;
        Ok::<Value, BoxError>(serde_json::from_slice(&response.bytes().await?)?)
    });

    let batches = stream::iter((0..1_000).map(|id| json!({ "id": id }).to_string()));
    let replies: Vec<_> = client.call_all(batches).unordered().try_collect().await?;
    let to_retry = replies.iter().filter(|reply| was_refused(reply)).count();
    println!(
        "{to_retry} of {} batches to retry; the limit is {}",
        replies.len(),
        handle.snapshot().limit
    );
    Ok(())
}

fn index_with_eight_writers() -> Router {
    let writers = Arc::new(Semaphore::new(8));
    let index = async move || {
        let writer = writers.try_acquire();
        tokio::time::sleep(Duration::from_millis(10)).await;
        json!({ "items": [{ "index": { "status": if writer.is_ok() { 201 } else { 429 } } }] })
            .to_string()
    };
    Router::new().route(
        "/",
        post(move || {
            let index = index.clone();
            async move { index().await }
        }),
    )
}
