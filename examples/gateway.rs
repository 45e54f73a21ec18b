//! A gateway that shares one upstream quota: fairly between tenants, and interactive calls first.

mod support;

use std::time::Duration;

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Request, State},
    http::{HeaderMap, Method, StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::{any, get},
};
use futures_util::future::try_join_all;
use tokio::time::Instant;
use tower::BoxError;
use tower_sluice::{LeakyBucketLayer, Priority, http::RejectionResponseLayer};

const SECOND: Duration = Duration::from_secs(1);

/// Stands for your authentication. A caller that can pick its own name can take many shares.
fn tenant(request: &Request) -> String {
    request.headers().get("x-tenant").and_then(|it| it.to_str().ok()).unwrap_or_default().into()
}

/// Priority is strict, so enough interactive calls would shut out the rest.
fn priority(request: &Request) -> Priority {
    if request.uri().path() == "/chat" { Priority::High } else { Priority::Normal }
}

/// Forwards to `upstream`, which allows `per_second` requests from all tenants together.
pub fn gateway(upstream: reqwest::Url, per_second: u64) -> Result<Router, BoxError> {
    let quota = LeakyBucketLayer::builder()
        .rate(per_second, SECOND)
        .max_wait(2 * SECOND)
        .fair_by(tenant)
        .priority(priority)
        .tenant_weight("premium", 3.0)
        .build()?;
    let client = reqwest::Client::builder().no_proxy().timeout(30 * SECOND).build()?;
    let routes = Router::new().route("/chat", any(forward)).route("/batch", any(forward));
    // With `route_layer`, a request for an unknown path takes nothing from the quota.
    let routes = routes.route_layer((RejectionResponseLayer::new(), quota));
    Ok(routes.route("/health", get("ok")).with_state((client, upstream)))
}

async fn forward(
    State((client, mut url)): State<(reqwest::Client, reqwest::Url)>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    url.set_path(uri.path());
    url.set_query(uri.query());
    let mut request = client.request(method, url).body(body);
    if let Some(content_type) = headers.get(CONTENT_TYPE) {
        request = request.header(CONTENT_TYPE, content_type);
    }
    match request.send().await {
        Ok(response) => http::Response::from(response).map(Body::new),
        Err(_) => StatusCode::BAD_GATEWAY.into_response(),
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let upstream = support::serve(Router::new().fallback("done")).await?;
    let url = support::serve(gateway(upstream.parse()?, 50)?).await?;
    let client = reqwest::Client::builder().no_proxy().build()?;

    // Three tenants flood the gateway. Half a second later, two others send one request each.
    let callers = [
        ("bulk-1", "batch", 100, Duration::ZERO),
        ("bulk-2", "batch", 100, Duration::ZERO),
        ("premium", "batch", 100, Duration::ZERO),
        ("quiet", "batch", 1, SECOND / 2),
        ("person", "chat", 1, SECOND / 2),
    ];
    let callers = callers.map(async |(tenant, path, count, delay)| {
        tokio::time::sleep(delay).await;
        let start = Instant::now();
        let send = |_| client.post(format!("{url}{path}")).header("x-tenant", tenant).send();
        let responses = try_join_all((0..count).map(send)).await?;
        let served = responses.iter().filter(|it| it.status() == 200).count();
        println!("{tenant:>8} /{path}: {served} of {count} served in {:.0?}", start.elapsed());
        Ok::<_, BoxError>(())
    });
    try_join_all(callers).await?;
    Ok(())
}
