//! Protects an axum server: a rate for each client, and one limit for the whole service.

mod support;

use std::time::Duration;

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    response::IntoResponse,
    routing::{get, post},
};
use futures_util::future::try_join_all;
use tower::BoxError;
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Rejected,
    http::{ClientAddress, RejectionResponseLayer},
};

const SECOND: Duration = Duration::from_secs(1);

fn is_health_check(request: &Request) -> bool {
    request.uri().path() == "/health"
}

/// Puts the limits in front of `routes`.
pub fn protect(routes: Router) -> Result<Router, BoxError> {
    // Behind a load balancer, add `.trust_proxies("x-forwarded-for", [its network])?`.
    let client = ClientAddress::new();
    let per_client = LeakyBucketLayer::builder()
        .name("client")
        .rate(50, SECOND)
        .max_wait(SECOND)
        .key(move |request: &Request| client.of(request))
        .exempt(is_health_check)
        .build()?;
    let overall = AdaptiveConcurrencyLimitLayer::builder()
        .name("server")
        .http_server()
        .exempt(is_health_check)
        .build()?;
    let refusals = RejectionResponseLayer::new()
        .rate_limit_headers(&per_client)
        .body(|rejected: &Rejected| format!("try later: {}", rejected.reason()).into_response());
    Ok(routes.layer((refusals, per_client.and(overall))))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let locked_out = (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "30")]);
    let routes = Router::new()
        .route("/", get("hello"))
        .route("/health", get("ok"))
        .route("/login", post(locked_out));
    let url = support::serve(protect(routes)?).await?;
    let client = reqwest::Client::builder().no_proxy().build()?;

    // A handler's own 429 holds up nobody else.
    println!("/login: {}", client.post(format!("{url}login")).send().await?.status());
    let hello = client.get(&url).send().await?;
    println!("/: {}, RateLimit: {:?}", hello.status(), hello.headers()["ratelimit"]);

    for path in ["", "health"] {
        let flood = (0..100).map(|_| client.get(format!("{url}{path}")).send());
        let served = try_join_all(flood).await?.iter().filter(|it| it.status() == 200).count();
        println!("100 at once to /{path}: {served} served");
    }
    Ok(())
}
