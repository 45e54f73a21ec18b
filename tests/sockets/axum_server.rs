//! The layers in front of axum's handlers.

use std::time::Duration;

use axum::{Router, extract::Request, routing};
use futures_util::future::join_all;
use tower::{BoxError, timeout::TimeoutLayer, util::MapResultLayer};
use tower_sluice::{
    LeakyBucketLayer,
    http::{BodyHold, RejectionResponseLayer},
};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn two_routes_and_fifty_connections_share_one_limit() {
    let meter = Meter::default();
    let routes = Router::new().route("/a", meter.route()).route("/b", meter.route());
    let server = serve(routes.layer(fixed(3).http().build().unwrap())).await;
    let calls = (0..50).map(|index| client().request(get(server, ["/a", "/b"][index % 2])));
    assert!(join_all(calls).await.into_iter().all(|response| response.unwrap().status() == 200));
    assert_eq!(meter.total(), 50);
    assert!(meter.peak() <= 3);
}

async fn answer(server: std::net::SocketAddr, path: &str) -> (u16, Option<u64>) {
    let response = client().request(get(server, path)).await.unwrap();
    let retry_after =
        response.headers().get("retry-after").map(|it| it.to_str().unwrap().parse().unwrap());
    (response.status().as_u16(), retry_after)
}

#[tokio::test]
async fn a_buckets_refusal_is_429_with_retry_after_for_that_tenant_only() {
    let bucket = LeakyBucketLayer::builder().rate(1, HOUR).capacity(1);
    let bucket = bucket.key(|request: &Request| request.uri().path().to_owned()).build().unwrap();
    let routes = Router::new().route("/{tenant}", routing::get("hello"));
    let server = serve(routes.layer((RejectionResponseLayer::new(), bucket))).await;

    assert_eq!(answer(server, "/a").await, (200, None));
    let (status, retry_after) = answer(server, "/a").await;
    assert!(status == 429 && (1..=3_600).contains(&retry_after.unwrap()));
    assert_eq!(answer(server, "/b").await, (200, None));
}

#[tokio::test]
async fn a_limits_refusal_is_503_while_a_body_streams() {
    let endless = async || {
        axum::body::Body::from_stream(futures_util::stream::pending::<Result<String, BoxError>>())
    };
    let limit = fixed(1).queue(0, HOUR).http().hold(BodyHold::until_end()).build().unwrap();
    let server = serve(
        Router::new()
            .route("/", routing::get(endless))
            .layer((RejectionResponseLayer::new(), limit)),
    )
    .await;
    let streaming = client().request(get(server, "/")).await.unwrap();
    assert_eq!((streaming.status().as_u16(), answer(server, "/").await), (200, (503, Some(1))));
}

#[tokio::test]
async fn a_timeout_is_503_and_any_other_error_500() {
    let timeout = (RejectionResponseLayer::new(), TimeoutLayer::new(Duration::from_millis(10)));
    let broken = (
        RejectionResponseLayer::new(),
        MapResultLayer::new(|_| Err::<axum::response::Response, BoxError>("no".into())),
    );
    let routes = Router::new()
        .route("/slow", routing::get(std::future::pending::<()>).layer(timeout))
        .route("/broken", routing::get("hello").layer(broken));
    let server = serve(routes).await;
    assert_eq!(
        [answer(server, "/slow").await, answer(server, "/broken").await],
        [(503, None), (500, None)]
    );
}
