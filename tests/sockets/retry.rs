//! The retry policy, over hyper and reqwest.

use std::time::Duration;

use axum::{Router, routing};
use http::{Method, StatusCode};
use tower::{Layer, ServiceExt, retry::RetryLayer};
use tower_sluice::retry::RetryPolicy;

use crate::support::*;

#[tokio::test]
async fn only_requests_that_are_safe_to_repeat_are_retried_unless_it_is_told_otherwise() {
    let policy = || RetryPolicy::http().backoff(Duration::ZERO, Duration::ZERO);
    for (policy, method, header, attempts) in [
        (policy(), Method::GET, "x-other", 3),
        (policy(), Method::PUT, "x-other", 3),
        (policy(), Method::POST, "x-other", 1),
        (policy(), Method::POST, "idempotency-key", 3),
        (policy().any_method(), Method::POST, "x-other", 3),
    ] {
        let meter = Meter::default();
        let counted = meter.clone();
        let unavailable = async move || (StatusCode::SERVICE_UNAVAILABLE, counted.work().await);
        let server = serve(Router::new().route("/", routing::any(unavailable))).await;
        let mut request = get(server, "/");
        *request.method_mut() = method;
        request.headers_mut().insert(header, 1.into());

        let retry = RetryLayer::new(policy);
        assert_eq!(retry.layer(client()).oneshot(request.clone()).await.unwrap().status(), 503);
        let reqwest = reqwest::Client::builder().no_proxy().build().unwrap();
        assert_eq!(
            retry.layer(reqwest).oneshot(request.try_into().unwrap()).await.unwrap().status(),
            503
        );
        assert_eq!(meter.total(), 2 * attempts);
    }
}
