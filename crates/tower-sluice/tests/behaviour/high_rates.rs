//! Floods, and very long queues.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::{
    runtime,
    time::{advance, sleep, timeout},
};
use tower::{Layer, Service, ServiceExt};
use tower_sluice::{
    WarmupRoutingLayer,
    leaky_bucket::Rate,
    warmup::{Controller, Gains, Stage},
};

use crate::{
    bucket::bucket,
    concurrency::fixed,
    support::*,
    warmup_routing::{Rig, eager, plan},
};

const MICRO: Duration = Duration::from_micros(1);
const FLOOD: u64 = 30_000;

/// Returns how many of `count` requests at one instant were answered.
fn burst(client: &impl Client, count: u64) -> usize {
    (0..count).filter_map(|request| send(client, request).now_or_never()?.ok()).count()
}

#[tokio::test(start_paused = true)]
async fn after_idling_only_one_request_leaves_at_once_at_any_rate() {
    let client = bucket(1_000_000).build().unwrap().layer(Backend::instant());
    assert_eq!(burst(&client, 1), 1);
    advance(ms(2)).await;
    assert_eq!(burst(&client, 1), 1);
    advance(SECOND).await;
    assert_eq!(burst(&client, 5_000), 1);
    advance(50 * MICRO).await;
    assert_eq!(burst(&client, 5_000), 50);
}

#[tokio::test(start_paused = true)]
async fn a_lower_rate_applies_to_slots_that_are_within_the_allowance() {
    let client = bucket(1_000_000).build().unwrap().layer(Backend::instant());
    burst(&client, 1);
    advance(ms(2)).await;
    burst(&client, 10);
    client.handle().set_rate(1, SECOND).unwrap();
    assert_eq!(burst(&client, 100), 1);
}

#[tokio::test(start_paused = true)]
async fn lateness_lets_nothing_through_unless_every_rate_has_a_slot() {
    let layer = bucket(1_000_000).and_rate(Rate::new(10, SECOND)).build().unwrap();
    let client = layer.layer(Backend::instant());
    assert_eq!(burst(&client, 1), 1);
    advance(ms(1)).await;
    assert_eq!(burst(&client, 100), 0);
}

#[tokio::test(start_paused = true)]
async fn a_slot_of_a_nanosecond_and_a_fraction_is_not_rounded() {
    let layer = bucket(700_000_000).cost(|cost: &u64| *cost).build().unwrap();
    let backend = Backend::instant();
    send_all(&layer.layer(backend.clone()), [700_000_000; 3]).await;
    assert_eq!(backend.millis(), [0, 1_000, 2_000]);
}

#[tokio::test(start_paused = true)]
async fn a_costly_request_takes_as_many_late_slots_as_it_costs() {
    let layer = bucket(1_000_000).cost(|cost: &u64| *cost).build().unwrap();
    let client = layer.layer(Backend::instant());
    send(&client, 1).await.unwrap();
    advance(ms(1)).await;
    assert_eq!((0..100).filter_map(|_| send(&client, 400).now_or_never()).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn services_that_get_ready_together_and_then_call_keep_the_rate() {
    let backend = Backend::instant();
    let client = bucket(10_000).backpressure().build().unwrap().layer(backend.clone());
    let ready = || client.clone().ready_oneshot().now_or_never();
    for _ in 0..1_000 {
        advance(200 * MICRO).await;
        for count in [2, 1] {
            let services: Vec<_> = (0..count).filter_map(|_| ready()).collect();
            services.into_iter().for_each(|service| drop(service.unwrap().call(0)));
        }
    }
    assert_spaced(&backend.times(), 10_000.0, ms(3));
    assert!(backend.count() >= 1_990);
}

#[tokio::test(start_paused = true)]
async fn those_who_leave_a_very_long_queue_free_their_places_and_the_rest_keep_their_order() {
    let backend = Backend::taking(SECOND);
    let client = fixed(1).queue(10_000, DAY).build().unwrap().layer(backend.clone());
    let tasks = spawn_all(&client, 0..=10_000);
    sleep(ms(1)).await;
    tasks[1..].iter().step_by(100).for_each(|task| task.abort());
    sleep(ms(1)).await;
    let late = send_all(&client, 20_000..20_101).await;
    assert_eq!(late.iter().filter(|answer| answer.is_ok()).count(), 100);
    let stayed = (0..=10_000).filter(|request| request % 100 != 1);
    assert_eq!(backend.requests(), Vec::from_iter(stayed.chain(20_000..20_100)));
}

#[tokio::test(start_paused = true)]
async fn a_woken_waiter_that_leaves_a_very_long_queue_passes_its_turn_on_at_once() {
    let backend = Backend::taking(SECOND);
    let mut client = fixed(2).queue(10_000, DAY).grace(DAY).build().unwrap().layer(backend.clone());
    let mut calls = Vec::new();
    for request in 0..4 {
        calls.push(client.ready().await.unwrap().call(request));
    }
    let _waiters = spawn_all(&client, 4..6_000);
    sleep(ms(1)).await;
    calls.drain(..2);
    calls.pop();
    sleep(ms(1)).await;
    assert_eq!(backend.requests(), [0, 1, 4]);
}

#[test]
fn a_very_long_queue_gets_its_timer_back_from_a_runtime_that_is_no_longer_driven() {
    let new_runtime = || runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (home, idle, backend) = (new_runtime(), new_runtime(), Backend::instant());
    let client = bucket(2).max_wait(DAY).build().unwrap().layer(backend.clone());
    home.block_on(async {
        let (_waiters, handle) = (spawn_all(&client, 0..5_000), client.handle());
        while handle.snapshot().waiting < 4_500 {
            tokio::task::yield_now().await;
        }
        sleep(ms(20)).await;
    });
    idle.block_on(async { send(&client, 0).now_or_never() });
    let before = backend.count();
    let progress = async {
        while backend.count() < before + 2 {
            sleep(ms(10)).await;
        }
    };
    home.block_on(async { timeout(MINUTE, progress).await }).expect("the queue stalled");
}

#[tokio::test(start_paused = true)]
async fn in_a_flood_the_coin_keeps_its_bias_and_the_cap_holds() {
    let two_percent = Controller::classic(Gains::new(0.0, 0.0, 0.0, 2.0), HOUR);
    let rig = Rig::new(eager().controller(two_percent).plan(plan([Stage::per_hour(3_000)])));
    assert_eq!(burst(&rig.client, 100_000), 100_000);
    assert!((1_850..2_150).contains(&rig.dedicated.count()), "{}", rig.dedicated.count());
    burst(&rig.client, 100_000);
    assert_eq!((rig.dedicated.count(), rig.shared.count()), (3_000, 197_000));
}

#[tokio::test(start_paused = true)]
async fn after_a_flood_every_request_has_its_toss() {
    let rig = Rig::new(WarmupRoutingLayer::builder().plan(plan([Stage::per_day(1_000)])).seed(1));
    burst(&rig.client, FLOOD);
    let before = rig.shared.count();
    sleep(HOUR).await;
    trickle(&rig.client, 0, 10 * MINUTE, 10 * HOUR).await;
    assert_eq!(rig.shared.count(), before);
}

#[tokio::test(start_paused = true)]
async fn a_flood_after_the_end_stops_at_a_pause_and_at_a_cap_that_idling_brings_back() {
    let rig = Rig::new(eager().plan(plan([Stage::per_hour(3)])));
    rig.handle.finish();
    burst(&rig.client, FLOOD);
    rig.handle.pause();
    assert_eq!(rig.offer(20).await, 0);
    rig.handle.resume();
    burst(&rig.client, FLOOD);
    assert_eq!(rig.dedicated.count() as u64, 2 * FLOOD);
    sleep(31 * DAY).await;
    assert_eq!(rig.offer(20).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_flood_never_carries_off_a_request_that_must_stay_on_shared() {
    let (dedicated, shared) = (Backend::instant(), Backend::instant());
    let builder = eager().keep_shared(|request: &u64| request.is_multiple_of(10));
    let client = builder.dedicated(dedicated.clone()).build().unwrap().layer(shared.clone());
    client.handle().finish();
    burst(&client, FLOOD);
    assert_eq!((dedicated.count(), shared.count()), (27_000, 3_000));
}
