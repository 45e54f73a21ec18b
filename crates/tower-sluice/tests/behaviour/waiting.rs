//! The wait queue, in both modes: turns that nobody takes, and inner services that aren't ready.

use std::{io, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};
use tokio_test::{assert_pending, task};
use tower::{Layer, Service, ServiceExt, limit::ConcurrencyLimit};
use tower_sluice::{LeakyBucketLayer, RejectReason};

use crate::{bucket::bucket, concurrency::fixed, support::*};

const GRACE: Duration = ms(50);

/// Runs `$test` with a limiter of each kind that admits about one request per 10 ms.
macro_rules! with_each_limiter {
    (backpressure, $test:expr) => {
        $test(fixed(1).build().unwrap()).await;
        $test(bucket(100).backpressure().build().unwrap()).await;
    };
    (queue, $test:expr) => {
        $test(fixed(1).queue(5_000, MINUTE).build().unwrap()).await;
        $test(bucket(100).max_wait(MINUTE).build().unwrap()).await;
    };
    (both, $test:expr) => {
        with_each_limiter!(backpressure, $test);
        with_each_limiter!(queue, $test);
    };
}

#[tokio::test(start_paused = true)]
async fn a_ready_clone_that_sits_idle_delays_others_by_the_grace_at_most() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = Backend::taking(ms(10));
        let mut idle = layer.layer(backend.clone());
        assert!(idle.ready().await.is_ok());
        send_all(&idle, 0..3).await;
        assert!(backend.times()[0] <= GRACE, "{:?}", backend.times());
        assert_eq!(backend.requests(), [0, 1, 2]);
    }
    with_each_limiter!(backpressure, test);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_cancelled_readies_are_passed_in_a_few_graces() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = Backend::taking(ms(10));
        let client = layer.layer(backend.clone());
        let _first = spawn_all(&client, [0]);
        sleep(ms(1)).await;
        let mut abandoned = vec![client.clone(); 1_000];
        abandoned.iter_mut().for_each(|it| assert!(it.ready().now_or_never().is_none()));
        send_all(&client, 1..4).await;
        assert!(backend.times()[1] <= 4 * GRACE, "{:?}", backend.times());
        assert_eq!(backend.requests(), [0, 1, 2, 3]);
    }
    with_each_limiter!(backpressure, test);
}

#[tokio::test(start_paused = true)]
async fn a_future_that_nobody_polls_is_passed_and_rejoins_when_it_is() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = Backend::taking(ms(10));
        let mut client = layer.layer(backend.clone());
        let _first = spawn_all(&client, [0]);
        sleep(ms(1)).await;
        let unpolled = client.ready().await.ok().unwrap().call(9);
        send_all(&client, 1..3).await;
        assert!(unpolled.await.is_ok());
        assert_eq!(backend.requests(), [0, 1, 2, 9]);
        assert!(backend.times()[1] <= ms(10) + GRACE);
    }
    with_each_limiter!(queue, test);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_abandoned_while_its_inner_service_is_unready_is_passed() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = Backend::taking(ms(10));
        backend.set_ready(false);
        let client = layer.layer(backend.clone());
        let mut abandoned = task::spawn(send(&client, 9));
        assert_pending!(abandoned.poll());
        let others = spawn_all(&client, 0..2);
        sleep(SECOND).await;
        backend.set_ready(true);
        answers(others).await;
        assert_eq!(backend.requests(), [0, 1]);
        assert!(backend.times()[0] <= SECOND + GRACE);
    }
    with_each_limiter!(both, test);
}

#[tokio::test(start_paused = true)]
async fn a_lapsed_holder_that_polls_again_rejoins_the_queue() {
    let backend = Backend::taking(SECOND);
    let mut idle = fixed(1).build().unwrap().layer(backend.clone());
    idle.ready().await.unwrap();
    let _others = spawn_all(&idle, 0..2);
    sleep(2 * GRACE).await;
    idle.ready().await.unwrap().call(9).await.unwrap();
    assert_eq!((backend.requests(), backend.peak()), (vec![0, 1, 9], 1));
}

#[tokio::test(start_paused = true)]
async fn a_lapsed_holder_that_calls_goes_at_once_as_a_debt() {
    let backend = Backend::instant();
    let mut idle = bucket(1).backpressure().build().unwrap().layer(backend.clone());
    idle.ready().await.unwrap();
    let others = spawn_all(&idle, 0..2);
    sleep(ms(100)).await;
    idle.call(9).await.unwrap();
    answers(others).await;
    assert_eq!(backend.requests(), [0, 9, 1]);
    assert_eq!(backend.times()[1], ms(100));
    assert_eq!(backend.times()[2] - backend.times()[0], 2 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn dropping_a_ready_service_passes_its_turn_on_at_once() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = Backend::instant();
        let mut holder = layer.layer(backend.clone());
        assert!(holder.ready().await.is_ok());
        let next = spawn_all(&holder, [0]);
        sleep(ms(5)).await;
        drop(holder);
        answers(next).await;
        assert_eq!(backend.millis(), [5]);
    }
    with_each_limiter!(backpressure, test);
}

#[tokio::test(start_paused = true)]
async fn after_an_unready_spell_the_order_holds_and_no_clump_leaves() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = Backend::taking(ms(10));
        backend.set_ready(false);
        let tasks = spawn_all(&layer.layer(backend.clone()), 0..4);
        sleep(SECOND).await;
        backend.set_ready(true);
        answers(tasks).await;
        assert_eq!(backend.millis(), [1_000, 1_010, 1_020, 1_030]);
        assert_eq!(backend.requests(), [0, 1, 2, 3]);
    }
    with_each_limiter!(both, test);
}

#[tokio::test(start_paused = true)]
async fn with_an_inner_service_that_is_never_ready_waiters_fail_at_max_wait() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let (backend, start) = (Backend::instant(), Instant::now());
        backend.set_ready(false);
        let answers = send_all(&layer.layer(backend), 0..3).await;
        assert_eq!(reasons(&answers), [Some(RejectReason::TimedOut); 3]);
        assert_eq!(start.elapsed(), MINUTE);
    }
    with_each_limiter!(queue, test);
}

#[tokio::test(start_paused = true)]
async fn an_error_from_the_inner_poll_ready_reaches_every_waiter_and_stays_downcastable() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = Backend::taking(ms(10));
        let client = layer.layer(backend.clone());
        let tasks = spawn_all(&client, 0..3);
        sleep(ms(1)).await;
        backend.set_broken(true);
        let answers = answers(tasks).await;
        assert!(answers[1..].iter().all(|it| it.as_ref().unwrap_err().is::<io::Error>()));
        backend.set_broken(false);
        assert_eq!(send(&client, 7).await.unwrap(), 7);
    }
    with_each_limiter!(both, test);
}

#[tokio::test(start_paused = true)]
async fn a_later_waiter_that_holds_the_inner_permit_does_not_deadlock_the_head() {
    async fn test(layer: impl Layer<ConcurrencyLimit<Backend>, Service: Client>) {
        let backend = Backend::taking(ms(10));
        let mut holder = layer.layer(ConcurrencyLimit::new(backend.clone(), 1));
        assert!(holder.ready().await.is_ok());
        let _head = spawn_all(&holder, [0]);
        sleep(SECOND).await;
        let done = timeout(SECOND, holder.oneshot(9)).await;
        assert!(done.is_ok_and(|answer| answer.is_ok()));
        sleep(SECOND).await;
        assert_eq!(backend.count(), 2);
    }
    with_each_limiter!(both, test);
}

#[tokio::test(start_paused = true)]
async fn two_limiters_in_a_stack_lose_no_time_to_each_other() {
    async fn test(
        outer: impl Layer<tower_sluice::AdaptiveConcurrencyLimit<Backend>, Service: Client>,
    ) {
        let backend = Backend::taking(ms(200));
        send_all(&outer.layer(fixed(1).build().unwrap().layer(backend.clone())), 0..5).await;
        assert_eq!(backend.millis(), [0, 200, 400, 600, 800]);
        assert_eq!(backend.requests(), [0, 1, 2, 3, 4]);
    }
    with_each_limiter!(both, test);
}

#[tokio::test(start_paused = true)]
async fn an_idle_layer_leaves_no_task_and_wakes_nobody() {
    let client = bucket(100).build().unwrap().layer(Backend::instant());
    send_all(&client, 0..10).await;
    sleep(MINUTE).await;
    let runtime = tokio::runtime::Handle::current().metrics();
    let parks = runtime.worker_park_count(0);
    sleep(ms(50)).await;
    let parks_per_sleep = runtime.worker_park_count(0) - parks;
    sleep(HOUR).await;
    // The timer wheel itself parks once for each of its levels.
    assert!(runtime.worker_park_count(0) - parks <= parks_per_sleep + 6);
    assert_eq!(runtime.num_alive_tasks(), 0);
}

#[test]
fn a_layer_outlives_the_runtime_on_which_it_first_waited() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let layer: LeakyBucketLayer = bucket(200).build().unwrap();
    let client = layer.layer(Backend::instant());
    let (dropped, stopped, last) = (runtime(), runtime(), runtime());
    for runtime in [&dropped, &stopped] {
        assert!(runtime.block_on(send_all(&client, 0..3)).iter().all(Result::is_ok));
    }
    dropped.block_on(async {
        let _left_waiting = spawn_all(&client, 0..5);
        tokio::task::yield_now().await;
    });
    drop(dropped);
    assert!(last.block_on(send_all(&client, 0..3)).iter().all(Result::is_ok));
    assert_eq!(layer.handle().snapshot().waiting, 0);
}

#[test]
fn waiters_on_one_runtime_survive_the_shutdown_of_the_one_that_has_the_timer() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let client = bucket(10).build().unwrap().layer(Backend::instant());
    let (survivor, doomed) = (runtime(), runtime());
    let start = async |requests| {
        let tasks = spawn_all(&client, requests);
        tokio::task::yield_now().await;
        tasks
    };
    let tasks = survivor.block_on(start(0..3));
    doomed.block_on(start(3..4));
    drop(doomed);
    assert!(survivor.block_on(answers(tasks)).iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_ready_service_keeps_its_turn_after_those_who_wanted_it_have_left() {
    let backend = Backend::taking(ms(10));
    let mut first = fixed(1).build().unwrap().layer(backend.clone());
    first.ready().await.unwrap();
    for _ in 0..3 {
        assert!(first.clone().ready_oneshot().now_or_never().is_none());
    }
    sleep(ms(10)).await;
    let next = spawn_all(&first, [1]);
    sleep(ms(10)).await;
    let response = first.call(0);
    tokio::join!(answers(next), response).1.unwrap();
    assert_eq!((backend.requests(), backend.peak()), (vec![0, 1], 1));
}

#[test]
fn a_runtime_that_blocks_delays_no_waiter_on_another() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let client = bucket(5).max_wait(HOUR).build().unwrap().layer(Backend::instant());
    let (healthy, blocked) = (runtime(), runtime());
    let start = async |requests| {
        let tasks = spawn_all(&client, requests);
        tokio::task::yield_now().await;
        tasks
    };
    let tasks = healthy.block_on(start(0..3));
    // This one parks a waiter, and is never driven again.
    let _parked = blocked.block_on(start(3..4));
    healthy.block_on(async { timeout(MINUTE, answers(tasks)).await }).expect("the queue stalled");
}
