//! The leaky bucket's schedule and bounds.

use std::time::Duration;

use tokio::time::{Instant, advance, sleep};
use tower::{Layer, Service, ServiceExt};
use tower_sluice::{
    LeakyBucketLayer, RejectReason,
    leaky_bucket::{
        Builder,
        source::{Demand, NextSlot, Schedule, Setup},
    },
};

use crate::support::*;

const ALLOWANCE: Duration = ms(3);
const FULL: Option<RejectReason> = Some(RejectReason::QueueFull);

pub fn bucket(per_second: u64) -> Builder {
    LeakyBucketLayer::builder().rate(per_second, SECOND)
}

pub fn serve(builder: Builder) -> (impl Client, Backend) {
    let backend = Backend::instant();
    (builder.build().unwrap().layer(backend.clone()), backend)
}

#[tokio::test(start_paused = true)]
async fn four_and_four_a_second_later_refuses_the_eighth() {
    let (client, backend) = serve(bucket(2).capacity(5));
    let mut tasks = spawn_all(&client, 0..4);
    sleep(SECOND).await;
    tasks.extend(spawn_all(&client, 4..8));
    assert_eq!(reasons(&answers(tasks).await), [None, None, None, None, None, None, None, FULL]);
    assert_eq!(backend.millis(), [0, 500, 1_000, 1_500, 2_000, 2_500, 3_000]);
}

#[tokio::test(start_paused = true)]
async fn twenty_five_at_once_refuses_five() {
    let (client, backend) = serve(bucket(5).capacity(20));
    let answers = send_all(&client, 0..25).await;
    assert_eq!(reasons(&answers[20..]), [FULL; 5]);
    assert_eq!(backend.requests(), Vec::from_iter(0..20));
    send(&client, 25).await.unwrap();
    assert_eq!(backend.millis()[19..], [3_800, 4_000]);
}

#[tokio::test(start_paused = true)]
async fn the_sixth_is_refused_at_once_with_the_time_to_retry() {
    let (client, backend) = serve(bucket(2).capacity(5));
    let (tasks, start) = (spawn_all(&client, 0..5), Instant::now());
    let sixth = send_all(&client, [5]).await;
    assert_eq!((start.elapsed(), rejection(&sixth[0]).retry_after()), (ms(0), Some(ms(500))));
    answers(tasks).await;
    send(&client, 6).await.unwrap();
    assert_eq!(backend.millis()[4..], [2_000, 2_500]);
}

#[tokio::test(start_paused = true)]
async fn one_a_second_never_waits() {
    let (client, backend) = serve(bucket(2).capacity(5));
    trickle(&client, 0, SECOND, 6 * SECOND).await;
    assert_eq!(backend.millis(), [0, 1_000, 2_000, 3_000, 4_000, 5_000]);
}

#[tokio::test(start_paused = true)]
async fn capacity_and_max_wait_are_derived_from_each_other() {
    let limits = |builder: Builder| {
        let snapshot = builder.build().unwrap().handle().snapshot();
        (snapshot.capacity.unwrap(), snapshot.max_wait.unwrap())
    };
    assert_eq!(limits(bucket(5).max_wait(2 * SECOND)), (10, 2 * SECOND));
    assert_eq!(limits(bucket(5).capacity(20)), (20, 4 * SECOND));
    assert_eq!(limits(bucket(5)), (50, 10 * SECOND));
    assert_eq!(limits(bucket(5).max_wait(ms(1))), (1, ms(1)));
    let (client, _) = serve(bucket(5).max_wait(2 * SECOND));
    assert_eq!(send_all(&client, 0..12).await.iter().flatten().count(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_wait_of_exactly_max_wait_is_served_and_a_longer_one_refused_at_once() {
    let (client, backend) = serve(bucket(5).capacity(100).max_wait(ms(400)));
    let answers = send_all(&client, 0..4).await;
    assert_eq!(reasons(&answers), [None, None, None, Some(RejectReason::WaitTooLong)]);
    assert_eq!(rejection(&answers[3]).retry_after(), Some(ms(200)));
    assert_eq!(backend.millis(), [0, 200, 400]);
}

#[tokio::test(start_paused = true)]
async fn spacing_holds_from_one_a_day_to_a_million_a_second_with_no_drift() {
    for (quota, period, count) in [
        (1, DAY, 5),
        (7, SECOND, 7_001),
        (1_000, SECOND, 3_001),
        (80_000, SECOND, 40_001),
        (1_000_000, SECOND, 20_001),
    ] {
        let builder = LeakyBucketLayer::builder().rate(quota, period);
        let (client, backend) = serve(builder.max_wait(Duration::MAX));
        send_all(&client, 0..count).await;
        assert_eq!(backend.requests(), Vec::from_iter(0..count));
        assert_spaced(&backend.times(), quota as f64 / period.as_secs_f64(), ALLOWANCE);
        assert_eq!(backend.times().pop().unwrap(), period * (count - 1) as u32 / quota as u32);
    }
}

#[tokio::test(start_paused = true)]
async fn one_task_in_a_loop_reaches_fifty_thousand_a_second_in_both_modes() {
    async fn test(layer: impl Layer<Backend, Service: Client>) {
        let backend = Backend::instant();
        let mut client = layer.layer(backend.clone());
        for request in 0..=50_000 {
            assert!(client.ready().await.ok().unwrap().call(request).await.is_ok());
        }
        assert_eq!(backend.times().pop(), Some(SECOND));
        assert_spaced(&backend.times(), 50_000.0, ALLOWANCE);
    }
    test(bucket(50_000).build().unwrap()).await;
    test(bucket(50_000).backpressure().build().unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn idle_time_earns_no_burst() {
    let (client, backend) = serve(bucket(100));
    send(&client, 0).await.unwrap();
    sleep(ms(995)).await;
    send_all(&client, 0..300).await;
    assert_spaced(&backend.times(), 100.0, Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_little_lateness_continues_the_schedule_and_more_restarts_it() {
    for (allowance, late, third) in [(3, 2, 200), (3, 3, 203), (0, 1, 201)] {
        let (client, backend) = serve(bucket(10).allowance(ms(allowance)));
        send(&client, 0).await.unwrap();
        sleep(ms(100 + late)).await;
        send_all(&client, 1..3).await;
        assert_eq!(backend.millis()[2], third);
    }
}

#[tokio::test(start_paused = true)]
async fn no_clump_leaves_after_the_runtime_stalls() {
    let (client, backend) = serve(bucket(100));
    let tasks = spawn_all(&client, 0..100);
    sleep(ms(55)).await;
    advance(ms(500)).await;
    assert!(answers(tasks).await.iter().all(Result::is_ok));
    assert_spaced(&backend.times(), 100.0, Duration::ZERO);
    assert_eq!(backend.requests(), Vec::from_iter(0..100));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_waiter_frees_its_place_at_once_and_the_rest_move_up() {
    for cancelled in [1, 2, 3] {
        let (client, backend) = serve(bucket(10).capacity(4));
        let tasks = spawn_all(&client, 0..4);
        sleep(ms(10)).await;
        tasks[cancelled as usize].abort();
        sleep(ms(1)).await;
        send(&client, 4).await.unwrap();
        assert_eq!(backend.requests(), Vec::from_iter((0..5).filter(|&it| it != cancelled)));
        assert_eq!(backend.millis(), [0, 100, 200, 300]);
    }
}

#[tokio::test(start_paused = true)]
async fn back_pressure_refuses_nothing() {
    let backend = Backend::instant();
    let client = bucket(1).backpressure().build().unwrap().layer(backend.clone());
    assert!(send_all(&client, 0..500).await.iter().all(Result::is_ok));
    assert_eq!(backend.requests(), Vec::from_iter(0..500));
    assert_eq!(backend.times().pop(), Some(499 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn slots_can_come_from_another_source() {
    use std::sync::{Arc, Mutex, atomic::AtomicU64, atomic::Ordering::SeqCst};

    struct Tickets(Arc<AtomicU64>);

    impl Schedule for Tickets {
        fn next_slot(&mut self, _: Duration, ahead: Demand) -> NextSlot {
            if ahead.cost < self.0.load(SeqCst) { NextSlot::Now } else { NextSlot::Unknown }
        }
        fn charge(&mut self, _: Duration, cost: u64) {
            self.0.fetch_sub(cost, SeqCst);
        }
        fn settle(&mut self, _: Duration, _: u64, _: u64) {}
        fn set_rates(&mut self, _: Duration, _: &[tower_sluice::leaky_bucket::Rate]) {}
        fn pause(&mut self, _: Duration) {}
    }

    let (tickets, waker) = (Arc::new(AtomicU64::new(1)), Arc::new(Mutex::new(None)));
    let shared = (tickets.clone(), waker.clone());
    let (client, backend) = serve(bucket(1).slot_source(move |setup: Setup<'_>| {
        *shared.1.lock().unwrap() = Some(setup.waker);
        Box::new(Tickets(shared.0.clone())) as Box<dyn Schedule>
    }));
    let tasks = spawn_all(&client, 0..4);
    sleep(ms(30)).await;
    tickets.store(2, SeqCst);
    waker.lock().unwrap().take().unwrap().wake();
    assert_eq!(reasons(&answers(tasks).await), [None, None, None, Some(RejectReason::TimedOut)]);
    assert_eq!(backend.millis(), [0, 30, 30]);
}
