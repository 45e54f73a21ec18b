//! The adaptive limit's shell: slots, modes and the algorithm trait.

use std::{
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};
use tokio_test::{assert_pending, assert_ready_ok, task};
use tower::{Layer, Service, ServiceExt, load::Load, service_fn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Outcome, RejectReason,
    concurrency::{Aimd, Algorithm, Builder, Control, Fixed, Reason, Sample},
};

use crate::support::*;

pub fn fixed(limit: usize) -> Builder {
    AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(limit))
}

/// An algorithm made of a closure.
#[derive(Clone)]
pub struct OnFinish<F>(pub F);

impl<F: FnMut(&Sample, &mut Control) + Send + 'static> Algorithm for OnFinish<F> {
    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        self.0(sample, control);
    }
}

pub fn steered_by(
    on_finish: impl FnMut(&Sample, &mut Control) + Clone + Send + 'static,
) -> Builder {
    AdaptiveConcurrencyLimitLayer::builder().algorithm(OnFinish(on_finish))
}

#[tokio::test(start_paused = true)]
async fn a_finished_request_wakes_the_next_and_services_of_one_layer_share_the_limit() {
    let layer = fixed(1).build().unwrap();
    let (mut first, mut second) =
        (layer.layer(Backend::instant()), layer.clone().layer(Backend::instant()));
    let response = first.ready().await.unwrap().call(1);
    let mut ready = task::spawn(second.ready());
    assert_pending!(ready.poll());
    response.await.unwrap();
    assert!(ready.is_woken());
    assert_ready_ok!(ready.poll());
}

#[tokio::test(start_paused = true)]
async fn back_pressure_takes_a_service_that_is_not_clone_and_keeps_its_error_type() {
    let inner = Backend::new(|_| (ms(1), false)).boxed();
    let error: io::Error = fixed(1).build().unwrap().layer(inner).oneshot(1).await.unwrap_err();
    assert_eq!(error.to_string(), "overloaded");
}

#[tokio::test(start_paused = true)]
async fn the_limit_grows_and_shrinks_while_requests_are_in_flight_and_waiting() {
    let backend = Backend::taking(ms(100));
    let layer = fixed(2).build().unwrap();
    let tasks = spawn_all(&layer.layer(backend.clone()), 0..7);
    sleep(ms(10)).await;
    layer.handle().set_bounds(4, 4).unwrap();
    sleep(ms(10)).await;
    layer.handle().set_bounds(1, 1).unwrap();
    answers(tasks).await;
    assert_eq!(backend.millis(), [0, 0, 10, 10, 110, 210, 310]);
    assert_eq!(backend.requests(), [0, 1, 2, 3, 4, 5, 6]);
    assert_eq!(layer.handle().snapshot().reason, Reason::Bounds);
}

#[tokio::test(start_paused = true)]
async fn queue_mode_refuses_past_its_capacity_and_times_out() {
    let backend = Backend::taking(ms(100));
    let client = fixed(1).queue(3, ms(250)).build().unwrap().layer(backend.clone());
    let (full, late) = (Some(RejectReason::QueueFull), Some(RejectReason::TimedOut));
    assert_eq!(reasons(&send_all(&client, 0..5).await), [None, None, None, late, full]);
    assert_eq!(backend.millis(), [0, 100, 200]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_of_no_capacity_sheds_load() {
    let client = fixed(2).queue(0, SECOND).build().unwrap().layer(Backend::taking(ms(5)));
    assert_eq!(
        reasons(&send_all(&client, 0..3).await),
        [None, None, Some(RejectReason::QueueFull)]
    );
}

#[tokio::test(start_paused = true)]
async fn the_limit_stays_at_min_concurrency() {
    let builder =
        AdaptiveConcurrencyLimitLayer::builder().min_concurrency(3).initial_concurrency(20);
    let layer = builder.build().unwrap();
    saturate(&layer.layer(Backend::new(|_| (ms(100), false))), 10 * SECOND).await;
    assert_eq!(layer.handle().snapshot().limit, 3);
}

#[tokio::test(start_paused = true)]
async fn a_future_that_finished_or_panicked_frees_its_slot_while_it_is_kept() {
    let layer = fixed(1).build().unwrap();
    let mut client = layer.layer(service_fn(|panics: bool| async move {
        assert!(!panics, "as asked");
        Ok::<_, io::Error>(())
    }));
    for panics in [false, true] {
        let mut kept = Box::pin(client.ready().await.unwrap().call(panics));
        assert_eq!(layer.handle().snapshot().in_flight, 1);
        assert_eq!(AssertUnwindSafe(kept.as_mut()).catch_unwind().await.is_err(), panics);
        assert_eq!(layer.handle().snapshot().in_flight, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_inner_call_or_the_algorithm_stops_nobody_else() {
    let backend = Backend::new(|call| (ms(10), call.request != 0 || panic!("as asked")));
    let layer = steered_by(|sample, _| assert_ne!(sample.sequence, 1, "as asked")).build().unwrap();
    let tasks = spawn_all(&layer.layer(backend), 0..4);
    let ended = futures_util::future::join_all(tasks).await;
    assert_eq!(ended.iter().map(Result::is_ok).collect::<Vec<_>>(), [false, false, true, true]);
    assert_eq!(layer.handle().snapshot().in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn an_algorithm_sees_start_times_outcomes_and_cancellations() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let layer = steered_by(move |it, _| {
        log.lock().unwrap().push((it.sequence, it.started_at, it.rtt, it.outcome))
    });
    let client = layer.build().unwrap().layer(Backend::new(|call| (ms(30), call.request == 0)));
    send(&client, 0).await.unwrap();
    send(&client, 1).await.unwrap_err();
    timeout(ms(5), send(&client, 0)).await.unwrap_err();
    assert_eq!(
        *seen.lock().unwrap(),
        [
            (0, ms(0), ms(30), Some(Outcome::Success)),
            (1, ms(30), ms(30), Some(Outcome::OVERLOAD)),
            (2, ms(60), ms(5), None)
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn an_algorithm_can_pause_and_space_requests() {
    let backend = Backend::taking(ms(1));
    let layer = steered_by(|sample, control| {
        if sample.sequence == 0 {
            control.pause(ms(99), Reason::RetryAfter);
            control.set_spacing(ms(20), Reason::Other("gentle"));
            control.set_limit(10, Reason::Other("gentle"));
        }
    });
    send_all(&layer.build().unwrap().layer(backend.clone()), 0..4).await;
    assert_eq!(backend.millis(), [0, 100, 120, 140]);
}

#[tokio::test(start_paused = true)]
async fn an_algorithm_can_decline_to_time_requests() {
    let starts = Arc::new(Mutex::new(Vec::new()));
    let log = starts.clone();
    let layer = steered_by(move |sample, control| {
        log.lock().unwrap().push(sample.started_at);
        control.skip(3);
    });
    send_all(&layer.build().unwrap().layer(Backend::taking(ms(1))), 0..10).await;
    assert_eq!(*starts.lock().unwrap(), [ms(0), ms(4), ms(8)]);
}

#[tokio::test(start_paused = true)]
async fn load_is_the_share_of_the_limit_in_use() {
    let client = fixed(4).build().unwrap().layer(Backend::taking(SECOND));
    assert_eq!(client.load(), 0.0);
    let _tasks = spawn_all(&client, 0..6);
    sleep(ms(1)).await;
    assert_eq!(client.load(), 1.5);
}

#[tokio::test(start_paused = true)]
async fn our_own_refusal_is_never_overload() {
    let bucket =
        LeakyBucketLayer::builder().rate(1, HOUR).max_wait(Duration::ZERO).build().unwrap();
    let builder = AdaptiveConcurrencyLimitLayer::builder().algorithm(Aimd::default());
    let limit = builder.initial_concurrency(50).build().unwrap();
    let client = limit.layer(bucket.layer(Backend::instant()));
    trickle(&client, 0, ms(10), SECOND).await;
    assert_eq!(rejection(&send(&client, 0).await).reason(), RejectReason::QueueFull);
    assert_eq!(limit.handle().snapshot().limit, 50);
}
