//! The layers over hyper-util's client.

use std::time::Duration;

use axum::{Router, extract::Path, routing};
use futures_util::future::join_all;
use http::{Request, StatusCode};
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_sluice::{
    LeakyBucketLayer, Outcome, WarmupRoutingLayer,
    warmup::{Controller, Gains, Plan, Stage},
};

use crate::support::*;

#[tokio::test]
async fn real_responses_and_connection_failures_are_classified() {
    let status = async |Path(code): Path<u16>| StatusCode::from_u16(code).unwrap();
    let server = serve(Router::new().route("/{code}", routing::get(status))).await;
    let (_socket, refusing) = refusing_port();
    let outcomes = Outcomes::default();
    let limited = outcomes.builder().http().build().unwrap().layer(client());

    for (what, request, expected) in [
        ("200", get(server, "/200"), Outcome::Success),
        ("404", get(server, "/404"), Outcome::Ignore),
        ("503", get(server, "/503"), Outcome::OVERLOAD),
        ("refused", get(refusing, "/"), Outcome::OVERLOAD),
        ("reset", get(raw_server(b"", true).await, "/"), Outcome::OVERLOAD),
        ("closed", get(raw_server(b"", false).await, "/"), Outcome::OVERLOAD),
        ("not HTTP", get(raw_server(b"SSH-2.0\r\n\r\n", false).await, "/"), Outcome::Ignore),
        ("no host", Request::new(String::new()), Outcome::Ignore),
    ] {
        let _ = limited.clone().oneshot(request).await;
        assert_eq!(outcomes.take(), [Some(expected)], "{what}");
    }
}

#[tokio::test]
async fn a_timeout_beneath_the_limit_is_overload() {
    let server = serve(Router::new().route("/", routing::get(std::future::pending::<()>))).await;
    let outcomes = Outcomes::default();
    let stack = ServiceBuilder::new().layer(outcomes.builder().http().build().unwrap());
    let limited = stack.timeout(Duration::from_millis(20)).service(client());
    limited.oneshot(get(server, "/")).await.unwrap_err();
    assert_eq!(outcomes.take(), [Some(Outcome::OVERLOAD)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn all_three_layers_steer_real_traffic() {
    let (shared, dedicated) = (Meter::default(), Meter::default());
    let shared_address = serve(Router::new().route("/", shared.route())).await;
    let dedicated_address = serve(Router::new().route("/", dedicated.route())).await;
    let warmup = WarmupRoutingLayer::builder()
        .plan(Plan::new([Stage::per_hour(25)]).unwrap())
        .controller(Controller::classic(Gains::new(0.0, 0.0, 0.0, 100.0), HOUR))
        .dedicated(client().map_request(move |_| get(dedicated_address, "/")))
        .http();
    let bucket = LeakyBucketLayer::builder().rate(2_000, Duration::from_secs(1)).max_wait(HOUR);
    let stack = ServiceBuilder::new()
        .layer(warmup.build().unwrap())
        .layer(bucket.http().build().unwrap())
        .layer(fixed(3).http().build().unwrap())
        .service(client());

    let calls = (0..200).map(|_| tokio::spawn(stack.clone().oneshot(get(shared_address, "/"))));
    assert!(join_all(calls).await.into_iter().all(|it| it.unwrap().unwrap().status() == 200));
    assert_eq!((dedicated.total(), shared.total()), (25, 175));
    assert!(shared.peak() <= 3);
}
