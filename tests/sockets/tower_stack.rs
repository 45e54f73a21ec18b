//! The documented order, with tower's own layers, against real servers.

use std::{
    future::{Ready, ready},
    time::Duration,
};

use axum::Router;
use futures_util::{TryStreamExt, stream};
use tower::{
    BoxError, ServiceBuilder, ServiceExt, balance::p2c::Balance, discover::ServiceList,
    retry::Policy,
};
use tower_sluice::LeakyBucketLayer;

use crate::support::*;

#[derive(Clone)]
struct RetryErrors;

impl<T> Policy<(), T, BoxError> for RetryErrors {
    type Future = Ready<()>;

    fn retry(&mut self, (): &mut (), result: &mut Result<T, BoxError>) -> Option<Ready<()>> {
        result.is_err().then(|| ready(()))
    }

    fn clone_request(&mut self, (): &()) -> Option<()> {
        Some(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_buffer_load_shed_balance_and_timeout_deliver_everything_within_each_limit() {
    let (meters, mut endpoints) = ([Meter::default(), Meter::default()], Vec::new());
    for meter in &meters {
        let server = serve(Router::new().route("/", meter.route())).await;
        let stack = ServiceBuilder::new().layer(fixed(2).http().build().unwrap()).timeout(HOUR);
        endpoints.push(stack.service(client().map_request(move |()| get(server, "/"))));
    }
    let bucket = LeakyBucketLayer::builder().rate(2_000, Duration::from_secs(1)).max_wait(HOUR);
    let stack = ServiceBuilder::new()
        .retry(RetryErrors)
        .layer(bucket.build().unwrap())
        .load_shed()
        .buffer(4);
    let client = stack.service(Balance::new(ServiceList::new(endpoints)));

    let responses: Vec<_> =
        client.call_all(stream::iter([(); 100])).unordered().try_collect().await.unwrap();
    assert_eq!((responses.len(), meters[0].total() + meters[1].total()), (100, 100));
    assert!(meters.iter().all(|meter| (1..=2).contains(&meter.peak())));
}
