//! Several limits on one backend: joined with `and`, and nested.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, limit::ConcurrencyLimit};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Outcome, RejectReason, leaky_bucket::Rate,
};

use crate::{
    bucket::bucket,
    concurrency::{fixed, steered_by},
    support::*,
    warmup_routing::{eager, plan},
};

const ALLOWANCE: Duration = ms(3);

fn itself(request: &u64) -> u64 {
    *request
}

fn times_of(backend: &Backend, request: u64) -> Vec<Duration> {
    backend.calls().iter().filter(|call| call.request == request).map(|call| call.at).collect()
}

/// Takes 10 ms, except that nothing is answered between 1 s and 6 s.
fn stalling() -> Backend {
    let stall = SECOND..6 * SECOND;
    Backend::new(move |call| {
        (if stall.contains(&call.at) { stall.end - call.at } else { ms(10) }, true)
    })
}

#[tokio::test(start_paused = true)]
async fn a_rate_and_a_concurrency_limit_both_hold_after_a_stall_in_either_order() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = stalling();
        assert!(send_all(&layer.layer(backend.clone()), 0..100).await.iter().all(Result::is_ok));
        assert_spaced(&backend.times(), 10.0, ALLOWANCE);
        assert_eq!((backend.peak(), backend.requests()), (4, Vec::from_iter(0..100)));
        // 14 leave until the stall has taken every slot, and the rest without a gap after it.
        assert_eq!(backend.times().pop(), Some(6 * SECOND + 85 * ms(100)));
    }
    let rate = || bucket(10).max_wait(MINUTE).build().unwrap();
    let queue = || fixed(4).queue(1_000, MINUTE).build().unwrap();
    test(rate().and(queue())).await;
    test(queue().and(rate())).await;
    test(rate().and(fixed(4).build().unwrap())).await;
}

#[tokio::test(start_paused = true)]
async fn a_rate_per_key_holds_behind_a_long_queue_for_the_overall_rate() {
    let backend = Backend::instant();
    let per_key = LeakyBucketLayer::builder().rate(20, MINUTE).max_wait(HOUR).key(itself);
    let stack = per_key.build().unwrap().and(bucket(30).max_wait(HOUR).build().unwrap());
    let answers = send_all(&stack.layer(backend.clone()), (1..=600).chain([0; 60])).await;
    assert!(answers.iter().all(Result::is_ok));
    assert_spaced(&backend.times(), 30.0, ALLOWANCE);
    assert_spaced(&times_of(&backend, 0), 20.0 / 60.0, ALLOWANCE);
    assert!(backend.times().pop().unwrap() <= (20 + 59 * 3 + 1) * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_waits_for_its_own_rate_delays_no_other() {
    let backend = Backend::taking(ms(1));
    let per_key = bucket(1).max_wait(HOUR).key(itself).build().unwrap();
    let stack = fixed(1).build().unwrap().and(bucket(100).build().unwrap()).and(per_key);
    let client = stack.layer(backend.clone());
    let _flood = spawn_all(&client, [0; 500]);
    sleep(ms(500)).await;
    send_all(&client, [1, 2]).await;
    assert_eq!(backend.millis(), [0, 500, 510]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_paused_while_it_waits_for_a_slot_lets_others_by() {
    let backend = Backend::new(|call| (ms(300), call.at > Duration::ZERO));
    let classify = |result: &io::Result<u64>| match result {
        Ok(_) => Outcome::Success,
        Err(_) => Outcome::Overload { retry_after: Some(5 * SECOND) },
    };
    let per_key = bucket(10).key(itself).classifier(classify).build().unwrap();
    let client = per_key.and(fixed(1).build().unwrap()).layer(backend.clone());
    let tasks = spawn_all(&client, [0, 0]);
    sleep(ms(200)).await;
    send(&client, 1).await.unwrap();
    answers(tasks).await;
    assert_eq!((backend.requests(), backend.millis()), (vec![0, 1, 0], vec![0, 300, 5_300]));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_backend_does_not_hold_up_another_that_shares_its_rate() {
    let (rate, stalled, healthy) =
        (bucket(100).max_wait(HOUR).build().unwrap(), Backend::taking(DAY), Backend::instant());
    let client =
        |backend: &Backend| rate.clone().and(fixed(2).build().unwrap()).layer(backend.clone());
    let _stuck = spawn_all(&client(&stalled), 0..50);
    send_all(&client(&healthy), 0..100).await;
    assert_eq!((stalled.count(), healthy.times().pop()), (2, Some(ms(1_010))));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_any_limit_refuses_or_that_is_cancelled_is_charged_nowhere() {
    let backend = Backend::taking(SECOND);
    let tokens = LeakyBucketLayer::builder().rate(1_000, MINUTE).cost(itself).build().unwrap();
    let limit = fixed(1).queue(1, ms(100)).build().unwrap();
    let client = tokens.and(limit.clone()).layer(backend.clone());
    let _first = spawn_all(&client, [1]);
    sleep(ms(100)).await;
    assert_eq!(rejection(&send(&client, 900).await).reason(), RejectReason::TimedOut);
    timeout(ms(50), send(&client, 900)).await.unwrap_err();
    sleep(ms(750)).await;
    send(&client, 900).await.unwrap();
    assert_eq!(backend.millis(), [0, 1_000]);
    assert_eq!((limit.handle().snapshot().in_flight, limit.handle().snapshot().waiting), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn the_first_limits_max_wait_and_the_earliest_deadline_cover_the_whole_wait() {
    let (start, backend) = (Instant::now(), Backend::taking(HOUR));
    let deadline = move |seconds: &u64| Some(start + SECOND * *seconds as u32);
    let limit = fixed(1).queue(9, HOUR).deadline(deadline).build().unwrap();
    let client = bucket(10).max_wait(5 * SECOND).build().unwrap().and(limit).layer(backend);
    let mut tasks = spawn_all(&client, [99, 99, 2]);
    for (reason, seconds) in [(RejectReason::DeadlineExceeded, 2), (RejectReason::TimedOut, 5)] {
        assert_eq!(rejection(&tasks.pop().unwrap().await.unwrap()).reason(), reason);
        assert_eq!(start.elapsed(), seconds * SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_rate_is_not_part_of_the_round_trip() {
    let rtts = Arc::new(Mutex::new(Vec::new()));
    let seen = rtts.clone();
    let limit = steered_by(move |sample, _| seen.lock().unwrap().push(sample.rtt)).build().unwrap();
    send_all(&limit.and(bucket(1).build().unwrap()).layer(Backend::taking(ms(7))), 0..5).await;
    assert_eq!(*rtts.lock().unwrap(), [ms(7); 5]);
}

#[tokio::test(start_paused = true)]
async fn an_algorithm_sees_the_backlog_that_stands_in_an_earlier_queue() {
    for (per_second, expected) in [(1_000, [9, 8, 7]), (1, [0; 3])] {
        let waiting = Arc::new(Mutex::new(Vec::new()));
        let seen = waiting.clone();
        let limit = steered_by(move |_, control| seen.lock().unwrap().push(control.waiting()));
        let stack = bucket(per_second).max_wait(HOUR).build().unwrap().and(limit.build().unwrap());
        send_all(&stack.layer(Backend::taking(ms(100))), 0..11).await;
        // Those whom only the rate holds back are not waiting for a slot.
        assert_eq!(waiting.lock().unwrap()[1..4], expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stack_waits_for_its_inner_service_and_passes_on_its_failure() {
    let backend = Backend::taking(ms(30));
    let stack = bucket(100).key(itself).build().unwrap().and(fixed(5).build().unwrap());
    let client = stack.layer(ConcurrencyLimit::new(backend.clone(), 1));
    assert!(send_all(&client, [0, 1, 0, 1]).await.iter().all(Result::is_ok));
    assert_eq!(backend.millis(), [0, 30, 60, 90]);

    let tasks = spawn_all(&client, [0, 0]);
    sleep(ms(1)).await;
    backend.set_broken(true);
    assert!(answers(tasks).await[1].as_ref().unwrap_err().is::<io::Error>());
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_no_longer_polled_gives_up_its_keys_turn() {
    let backend = Backend::taking(SECOND);
    let per_key = bucket(100).max_wait(HOUR).key(|_: &u64| "a").build().unwrap();
    let client = per_key.and(fixed(1).build().unwrap()).layer(backend.clone());
    let _first = spawn_all(&client, [0]);
    sleep(ms(20)).await;
    let mut abandoned = tokio_test::task::spawn(send(&client, 9));
    assert!(abandoned.poll().is_pending());
    send(&client, 1).await.unwrap();
    assert!(backend.requests() == [0, 1] && backend.times()[1] <= 2 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn the_default_controller_ramps_up_in_a_stack() {
    let limit = AdaptiveConcurrencyLimitLayer::builder().build().unwrap();
    let (stack, backend) =
        (bucket(500).max_wait(HOUR).build().unwrap().and(limit), Backend::taking(ms(100)));
    send_all(&stack.layer(backend.clone()), 0..10_000).await;
    assert!(backend.times().pop().unwrap() <= 22 * SECOND, "{:?}", backend.times().pop());
}

#[test]
#[should_panic(expected = "only once")]
fn a_layer_cannot_be_in_a_stack_twice() {
    let rate = bucket(1).build().unwrap();
    let _ = rate.clone().and(fixed(1).build().unwrap()).and(rate);
}

#[tokio::test(start_paused = true)]
async fn an_outer_bucket_refunds_what_an_inner_layer_refuses() {
    let (backend, limit) = (Backend::instant(), fixed(1).queue(0, HOUR).build().unwrap());
    let tokens =
        LeakyBucketLayer::builder().rate(1_000, MINUTE).and_rate(Rate::requests(6, MINUTE));
    let tokens = tokens.cost(itself).key(|_: &u64| "tenant").build().unwrap();
    let client = tokens.layer(limit.layer(backend.clone()));
    let other = spawn_all(&limit.layer(Backend::taking(ms(10))), [0]);
    sleep(ms(1)).await;
    assert_eq!(rejection(&send(&client, 900).await).reason(), RejectReason::QueueFull);
    answers(other).await;
    send(&client, 900).await.unwrap();
    assert_eq!(backend.millis(), [10]);
}

#[tokio::test(start_paused = true)]
async fn a_late_refusal_does_not_shorten_the_slot_of_a_request_that_was_sent() {
    let (rate, backend) = (bucket(1).build().unwrap(), Backend::instant());
    let never_ready = Backend::instant();
    never_ready.set_ready(false);
    let refusing = fixed(1).queue(9, ms(1_500)).build().unwrap().layer(never_ready);
    let _refused = spawn_all(&rate.layer(refusing), [0]);
    send_all(&rate.layer(backend.clone()), 0..2).await;
    assert_eq!(backend.millis(), [1_000, 2_000]);
}

#[tokio::test(start_paused = true)]
async fn a_dedicated_side_that_refuses_costs_no_more_requests_than_the_cap() {
    let dedicated = bucket(1).capacity(1).build().unwrap().layer(Backend::instant());
    let warmup =
        eager().plan(plan([tower_sluice::warmup::Stage::per_hour(9)])).dedicated(dedicated);
    let client = warmup.build().unwrap().layer(Backend::instant());
    let answers = send_all(&client, 0..100).await;
    assert_eq!(answers.iter().filter(|answer| answer.is_err()).count(), 8);
}
