//! Rates and bounds per key, and pauses by hand.

use std::time::Duration;

use tokio::time::sleep;
use tower::Layer;
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, RejectReason, leaky_bucket::Rate,
};

use crate::{bucket::bucket, concurrency::fixed, support::*};

fn per_second(quota: u64) -> Vec<Rate> {
    vec![Rate::new(quota, SECOND)]
}

/// The time between two requests of an idle key.
async fn gap(layer: &LeakyBucketLayer, key: &str) -> Duration {
    sleep(HOUR).await;
    layer.acquire().key(key).now().unwrap();
    layer.acquire().key(key).now().unwrap_err().retry_after().unwrap()
}

#[tokio::test(start_paused = true)]
async fn overrides_survive_eviction_and_a_change_of_the_defaults() {
    let builder = bucket(1).max_keys(1).rates_for(|key| (key == "chosen").then(|| per_second(10)));
    let layer = builder.build().unwrap();
    let handle = layer.handle();
    // With room for one key, each evicts the one before.
    let gaps = async || {
        [gap(&layer, "chosen").await, gap(&layer, "set").await, gap(&layer, "other").await]
    };
    handle.set_rates_for("set", per_second(4)).unwrap();
    assert_eq!(gaps().await, [100, 250, 1_000].map(ms));
    handle.set_rate(2, SECOND).unwrap();
    assert_eq!(gaps().await, [100, 250, 500].map(ms));
    handle.set_rates_for("chosen", per_second(5)).unwrap();
    handle.clear_rates_for("set");
    assert_eq!(gaps().await, [200, 500, 500].map(ms));
    gap(&layer, "chosen").await;
    handle.clear_rates_for("chosen");
    assert_eq!(handle.snapshot_for("chosen").unwrap().rates, per_second(10));
}

#[tokio::test(start_paused = true)]
async fn those_who_wait_drain_at_their_keys_new_rate() {
    let (layer, backend) = (bucket(1).key(|_: &u64| "a").build().unwrap(), Backend::instant());
    let tasks = spawn_all(&layer.layer(backend.clone()), 0..3);
    sleep(ms(500)).await;
    layer.handle().set_rates_for("a", per_second(10)).unwrap();
    answers(tasks).await;
    assert_eq!(backend.millis(), [0, 550, 650]);
    assert_eq!(layer.handle().snapshot_for("a").unwrap().capacity, Some(100));
}

#[tokio::test(start_paused = true)]
async fn keys_in_the_overflow_keep_their_own_rates() {
    let is_slow = |key: &str| key.starts_with("slow");
    let builder = bucket(10).max_keys(1).rates_for(move |key| is_slow(key).then(|| per_second(1)));
    let layer = builder.build().unwrap();
    let _fills_the_table = layer.acquire().key("first").now().unwrap();
    for key in (0..100).flat_map(|number| [format!("slow {number}"), format!("fast {number}")]) {
        _ = layer.acquire().key(&key).now();
        let wait = layer.acquire().key(&key).now().unwrap_err().retry_after();
        assert_eq!(wait, Some(if is_slow(&key) { SECOND } else { ms(100) }));
    }
}

#[tokio::test(start_paused = true)]
async fn invalid_rates_are_an_error_from_the_handle_and_a_warning_from_the_closure() {
    let logs = Logs::capture();
    let layer = bucket(2).rates_for(|_| Some(per_second(0))).build().unwrap();
    assert_eq!(layer.handle().set_rates_for("secret", []).unwrap_err().setting(), "rate");
    assert_eq!([gap(&layer, "secret").await, gap(&layer, "b").await], [ms(500); 2]);
    assert_eq!([logs.lines_with("is invalid").len(), logs.lines_with("secret").len()], [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_key_has_its_own_concurrency_bounds_until_they_are_cleared() {
    let layer = fixed(4).bounds_for(|key| (key == "wide").then_some(8..=8)).build().unwrap();
    let slots = |key| {
        let permits: Vec<_> = (0..20).filter_map(|_| layer.acquire().key(key).now().ok()).collect();
        permits.len()
    };
    layer.handle().set_bounds_for("narrow", 1, 2).unwrap();
    assert_eq!(["wide", "narrow", "other"].map(slots), [8, 2, 4]);
    layer.handle().clear_bounds_for("narrow");
    assert_eq!(slots("narrow"), 4);
    layer.handle().set_bounds(6, 6).unwrap();
    assert_eq!(["wide", "narrow"].map(slots), [8, 6]);
    assert!(layer.handle().set_bounds_for("narrow", 3, 2).is_err());

    let adaptive = AdaptiveConcurrencyLimitLayer::builder().queue(500, HOUR).key(|&it: &u64| it);
    let adaptive = adaptive.bounds_for(|_| Some(2..=5)).build().unwrap();
    let backend = Backend::taking(ms(10));
    send_all(&adaptive.layer(backend.clone()), [7; 500]).await;
    assert_eq!((backend.peak(), adaptive.handle().snapshot_for(7).unwrap().bounds), (5, 2..=5));
}

#[tokio::test(start_paused = true)]
async fn a_pause_by_hand_holds_every_key_until_it_ends_or_is_lifted() {
    let layer = bucket(10).key(|request: &u64| request / 10).build().unwrap();
    let (handle, backend) = (layer.handle(), Backend::instant());
    let client = layer.layer(backend.clone());
    handle.pause(2 * SECOND);
    send_all(&client, [0, 1, 10]).await;
    assert_eq!(backend.millis(), [2_000, 2_000, 2_100]);

    let tasks = spawn_all(&client, [2]);
    sleep(ms(1)).await;
    handle.pause(Duration::MAX);
    assert_eq!(reasons(&send_all(&client, [20]).await), [Some(RejectReason::WaitTooLong)]);
    sleep(ms(899)).await;
    handle.resume();
    answers(tasks).await;
    assert_eq!(backend.millis()[3..], [3_000]);
}

#[tokio::test(start_paused = true)]
async fn a_paused_key_holds_up_no_other_and_is_not_evicted() {
    let layer = bucket(10).max_keys(2).key_idle_timeout(ms(1)).build().unwrap();
    layer.handle().pause_for("a", HOUR);
    for key in 0..10 {
        sleep(MINUTE).await;
        layer.acquire().key(key).now().unwrap();
    }
    layer.handle().resume();
    assert_eq!(layer.handle().snapshot_for("a").unwrap().paused_for, 50 * MINUTE);
    layer.handle().resume_for("a");
    layer.acquire().key("a").now().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_paused_when_the_table_is_full_pauses_no_other() {
    let layer = bucket(1_000).max_keys(1).build().unwrap();
    let _fills_the_table = layer.acquire().key("first").now().unwrap();
    layer.handle().pause_for("a", HOUR);
    for key in 0..200 {
        layer.acquire().key(key).await.unwrap();
    }
    assert!(layer.acquire().key("a").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_slow_key_keeps_its_rate_under_a_burst_that_it_could_never_earn() {
    let layer = bucket(1_000).build().unwrap();
    layer.handle().set_rates_for("a", [Rate::new(1, DAY)]).unwrap();
    layer.handle().set_burst(40_000).unwrap();
    layer.acquire().key("a").now().unwrap();
    assert_eq!(layer.handle().snapshot_for("a").unwrap().rates, [Rate::new(1, DAY)]);
}
