//! Heap use, measured with a counting allocator.

use std::{
    convert::Infallible,
    future::{Future, Ready, ready},
    pin::pin,
    task::{Context, Waker},
    time::Duration,
};

use allocation_counter::measure;
use tower::{Layer, Service, service_fn, util::ServiceFn};
use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, WarmupRoutingLayer};

const SECOND: Duration = Duration::from_secs(1);

type Echo = ServiceFn<fn(u64) -> Ready<Result<u64, Infallible>>>;

fn echo() -> Echo {
    service_fn(|request| ready(Ok(request)))
}

/// A whole call on a fresh clone, which must not wait.
fn call(service: &(impl Service<u64> + Clone), request: u64) {
    let (mut service, cx) = (service.clone(), &mut Context::from_waker(Waker::noop()));
    assert!(service.poll_ready(cx).is_ready());
    assert!(pin!(service.call(request)).poll(cx).map(|result| result.is_ok()) == true.into());
}

#[track_caller]
fn assert_allocates_nothing(layer: impl Layer<Echo, Service: Service<u64> + Clone>) {
    let service = layer.layer(echo());
    let calls = |count| {
        for request in 0..count {
            // On a coarse clock, two calls in one tick would have to wait for the bucket.
            let start = tokio::time::Instant::now();
            while start.elapsed().is_zero() {}
            call(&service, request % 4);
        }
    };
    // The first requests register metrics and keys.
    calls(4);
    assert_eq!(measure(|| calls(20_000)).count_total, 0);
}

#[test]
fn a_call_that_does_not_wait_allocates_nothing() {
    let limit = AdaptiveConcurrencyLimitLayer::builder;
    assert_allocates_nothing(limit().build().unwrap());
    assert_allocates_nothing(limit().queue(10, SECOND).build().unwrap());
    assert_allocates_nothing(limit().queue(10, SECOND).key(|key: &u64| *key).build().unwrap());

    let bucket = || LeakyBucketLayer::builder().rate(1_000_000_000, SECOND);
    assert_allocates_nothing(bucket().build().unwrap());
    assert_allocates_nothing(bucket().backpressure().build().unwrap());

    let warmup = || WarmupRoutingLayer::builder().dedicated(echo()).build().unwrap();
    assert_allocates_nothing(warmup());
    let finished = warmup();
    finished.handle().finish();
    assert_allocates_nothing(finished);
}
