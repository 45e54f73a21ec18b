//! Bodies that matter: held slots, and overload that is reported inside one.

use axum::{Router, routing};
use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tower::{BoxError, Layer, ServiceExt};
use tower_sluice::{Outcome, http::BodyHold};

use crate::support::*;

#[tokio::test]
async fn a_body_that_is_cut_off_is_overload() {
    let server =
        raw_server(b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\nonly this", false).await;
    let outcomes = Outcomes::default();
    let layer = outcomes.builder().http().hold(BodyHold::until_end()).build().unwrap();
    let response = layer.layer(client()).oneshot(get(server, "/")).await.unwrap();
    assert_eq!((layer.handle().snapshot().in_flight, outcomes.take()), (1, vec![]));
    response.into_body().collect().await.unwrap_err();
    assert_eq!(
        (layer.handle().snapshot().in_flight, outcomes.take()),
        (0, vec![Some(Outcome::OVERLOAD)])
    );
}

#[tokio::test]
async fn overload_inside_a_200_counts_when_the_body_is_parsed_beneath_the_limiter() {
    let server = serve(Router::new().route("/", routing::get(r#"{"status":429}"#))).await;
    let parse = async |response: Response<Incoming>| {
        Ok::<serde_json::Value, BoxError>(serde_json::from_slice(
            &response.collect().await?.to_bytes(),
        )?)
    };
    let classify = |result: &Result<serde_json::Value, BoxError>| match result {
        Ok(reply) if reply["status"] == 200 => Outcome::Success,
        _ => Outcome::OVERLOAD,
    };
    let (outcomes, parsing) =
        (Outcomes::default(), client().map_err(BoxError::from).and_then(parse));
    outcomes
        .builder()
        .classifier(classify)
        .build()
        .unwrap()
        .layer(parsing)
        .oneshot(get(server, "/"))
        .await
        .unwrap();
    assert_eq!(outcomes.take(), [Some(Outcome::OVERLOAD)]);
}
