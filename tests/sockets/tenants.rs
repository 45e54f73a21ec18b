//! Costs, keys, deadlines and live changes, against a real server.

use std::time::Duration;

use axum::Router;
use http::Request;
use tokio::time::Instant;
use tower::{Layer, ServiceExt};
use tower_sluice::{LeakyBucketLayer, RejectReason, Rejected, http::BodyHold, leaky_bucket::Rate};

use crate::support::*;

#[tokio::test]
async fn each_tenant_has_its_own_bytes_and_requests_and_a_handle_changes_them() {
    let meter = Meter::default();
    let server = serve(Router::new().route("/{tenant}", meter.route())).await;
    let bucket = LeakyBucketLayer::builder()
        .rate(100, HOUR)
        .and_rate(Rate::requests(1_000, Duration::from_secs(1)))
        .capacity(10)
        .max_wait(HOUR / 60)
        .cost(|request: &Request<String>| request.body().len() as u64)
        .key(|request: &Request<String>| request.uri().path().to_owned())
        .build()
        .unwrap();
    let limited = bucket.layer(client());
    let refusal = async |tenant, bytes| {
        let result = limited.clone().oneshot(get(server, tenant).map(|_| "x".repeat(bytes))).await;
        result.err().map(|error| Rejected::find(&*error).unwrap().reason())
    };

    assert_eq!(refusal("/a", 101).await, Some(RejectReason::CostTooHigh));
    assert_eq!([refusal("/a", 100).await, refusal("/b", 100).await], [None, None]);
    assert_eq!(refusal("/a", 1).await, Some(RejectReason::WaitTooLong));
    bucket.handle().settle_for("/a", 100, 0);
    assert_eq!(
        [refusal("/a", 1).await, refusal("/b", 1).await],
        [None, Some(RejectReason::WaitTooLong)]
    );
    bucket.handle().set_rate(100_000, Duration::from_secs(1)).unwrap();
    assert_eq!((refusal("/b", 1).await, meter.total()), (None, 4));
}

#[tokio::test]
async fn a_request_whose_deadline_passes_in_the_queue_never_reaches_the_server() {
    let server = serve(Router::new().route("/", axum::routing::get("body"))).await;
    let builder = fixed(1).queue(9, HOUR).hold(BodyHold::until_end());
    let limit = builder
        .deadline(|request: &Request<String>| request.extensions().get().copied())
        .build()
        .unwrap();
    let limited = limit.layer(client());
    let _unread = limited.clone().oneshot(get(server, "/")).await.unwrap();

    let mut hasty = get(server, "/");
    hasty.extensions_mut().insert(Instant::now() + Duration::from_millis(20));
    let error = limited.clone().oneshot(hasty).await.unwrap_err();
    assert_eq!(Rejected::find(&*error).unwrap().reason(), RejectReason::DeadlineExceeded);

    limit.handle().set_bounds(2, 2).unwrap();
    limited.oneshot(get(server, "/")).await.unwrap();
}
