//! The layers among tower's own.

use std::{
    future::{Ready, ready},
    time::Duration,
};

use futures_util::{TryStreamExt, stream};
use tokio::time::sleep;
use tower::{
    BoxError, Layer, Service, ServiceBuilder, ServiceExt,
    balance::p2c::Balance,
    discover::ServiceList,
    load::{Constant, Load},
    load_shed::error::Overloaded,
    retry::Policy,
    timeout::error::Elapsed,
};
use tower_sluice::RejectReason;

use crate::{bucket::bucket, concurrency::fixed, support::*};

#[derive(Clone)]
struct RetryErrors;

impl Policy<u64, u64, BoxError> for RetryErrors {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut u64, result: &mut Answer) -> Option<Ready<()>> {
        result.is_err().then(|| ready(()))
    }

    fn clone_request(&mut self, request: &u64) -> Option<u64> {
        Some(*request)
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_of_a_retry_is_paced_and_limited() {
    let backend = Backend::new(|call| (ms(1), call.at >= ms(300)));
    let stack = ServiceBuilder::new().retry(RetryErrors).layer(bucket(10).build().unwrap());
    send(&stack.layer(fixed(1).build().unwrap()).service(backend.clone()), 7).await.unwrap();
    assert_eq!(backend.millis(), [0, 100, 200, 300]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_outside_frees_the_place_and_one_inside_stays_downcastable() {
    let (limit, backend) = (fixed(1).queue(5, HOUR).build().unwrap(), Backend::taking(HOUR));
    let outside =
        ServiceBuilder::new().timeout(SECOND).layer(limit.clone()).service(backend.clone());
    let inside = ServiceBuilder::new().layer(limit.clone()).timeout(SECOND).service(backend);
    for answers in [send_all(&outside, 0..3).await, send_all(&inside, 0..3).await] {
        assert!(answers.iter().all(|answer| answer.as_ref().unwrap_err().is::<Elapsed>()));
        assert_eq!(
            (limit.handle().snapshot().in_flight, limit.handle().snapshot().waiting),
            (0, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_does_not_kill_a_buffer_and_limiters_work_on_both_sides_of_one() {
    let backend = Backend::taking(ms(1));
    let stack =
        ServiceBuilder::new().buffer(8).layer(bucket(10).capacity(2).build().unwrap()).buffer(1);
    let client = stack.layer(fixed(1).build().unwrap()).service(backend.boxed());
    assert_eq!(
        reasons(&send_all(&client, 0..3).await),
        [None, None, Some(RejectReason::QueueFull)]
    );
    sleep(SECOND).await;
    assert_eq!(send(&client, 3).await.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn load_shed_sees_back_pressure_and_a_shed_request_leaves_nothing_behind() {
    let limit = fixed(2).build().unwrap();
    let client =
        ServiceBuilder::new().load_shed().layer(limit.clone()).service(Backend::taking(ms(10)));
    for _ in 0..3 {
        let answers = send_all(&client, 0..5).await;
        assert_eq!(
            answers
                .iter()
                .filter(|it| it.as_ref().is_err_and(|error| error.is::<Overloaded>()))
                .count(),
            3
        );
        assert_eq!(answers.iter().flatten().count(), 2);
        let snapshot = limit.handle().snapshot();
        assert_eq!((snapshot.in_flight, snapshot.waiting), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn balance_fills_each_endpoint_to_its_own_limit() {
    let (small, large) = (Backend::taking(ms(100)), Backend::taking(ms(100)));
    let endpoints = [(1, &small), (9, &large)]
        .map(|(limit, backend)| fixed(limit).build().unwrap().layer(backend.clone()));
    let balance = Balance::new(ServiceList::new(endpoints));
    let responses: Vec<_> =
        balance.call_all(stream::iter(0..1_000)).unordered().try_collect().await.unwrap();
    assert_eq!((responses.len(), small.peak(), large.peak(), small.count()), (1_000, 1, 9, 100));
}

#[tokio::test(start_paused = true)]
async fn balance_shares_requests_between_buckets_by_their_load() {
    let (slow, fast) = (Backend::instant(), Backend::instant());
    let endpoints = [(10, &slow), (90, &fast)]
        .map(|(rate, backend)| bucket(rate).max_wait(HOUR).build().unwrap().layer(backend.clone()));
    assert_eq!(endpoints[0].load(), Duration::ZERO);
    // In queue mode both are always ready, so only the load tells them apart.
    let balance = Balance::new(ServiceList::new(endpoints.clone()));
    let _: Vec<_> =
        balance.call_all(stream::iter(0..1_000)).unordered().try_collect().await.unwrap();
    assert!((99..=101).contains(&slow.count()), "{}", slow.count());
    sleep(SECOND).await;
    let _waiters = spawn_all(&endpoints[0], 0..3);
    sleep(ms(10)).await;
    assert_eq!(endpoints[0].load(), ms(290));
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_is_never_ready_does_not_stall_others_under_one_layer() {
    let (layer, dead, alive) =
        (bucket(10).backpressure().build().unwrap(), Backend::instant(), Backend::instant());
    dead.set_ready(false);
    let endpoints = [&dead, &alive].map(|backend| Constant::new(layer.layer(backend.clone()), 0));
    let mut balance = Balance::new(ServiceList::new(endpoints));
    for request in 0..10 {
        balance.ready().await.unwrap().call(request).await.unwrap();
    }
    assert!(alive.count() == 10 && alive.times()[9] <= SECOND);
}

#[tokio::test(start_paused = true)]
async fn call_all_is_slowed_and_loses_nothing() {
    let backend = Backend::taking(ms(35));
    let stack = ServiceBuilder::new().layer(bucket(100).backpressure().build().unwrap());
    let client = stack.layer(fixed(3).build().unwrap()).service(backend.clone());
    let responses: Vec<_> = client.call_all(stream::iter(0..200)).try_collect().await.unwrap();
    assert_eq!((responses, backend.peak()), (Vec::from_iter(0..200), 3));
    assert_spaced(&backend.times(), 100.0, ms(3));
}
