//! Snapshots as JSON.

use serde_json::{json, to_value};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, WarmupRoutingLayer,
    warmup::{Health, Plan, Stage},
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_snapshots_of_all_three_layers_serialize() {
    let limit = AdaptiveConcurrencyLimitLayer::builder().initial_concurrency(4).build().unwrap();
    let _permit = limit.acquire().await.unwrap();
    let limit = to_value(limit.handle().snapshot()).unwrap();
    assert_eq!([&limit["in_flight"], &limit["reason"]], [&json!(1), &json!("initial")]);
    assert_eq!(
        limit["waiting_by_priority"],
        json!({"low": 0, "normal": 0, "high": 0, "critical": 0})
    );

    let bucket = LeakyBucketLayer::builder().rate(20, MINUTE).build().unwrap();
    let rate = &to_value(bucket.handle().snapshot()).unwrap()["rates"][0];
    assert_eq!([&rate["quota"], &rate["period"]["secs"]], [20, 60]);

    let plan = Plan::new([Stage::percent(5.0).and_per_hour(350)]).unwrap();
    let warmup = WarmupRoutingLayer::builder().plan(plan).dedicated(()).build().unwrap();
    let warmup = to_value(warmup.handle().snapshot()).unwrap();
    assert_eq!(
        [&warmup["percent"], &warmup["status"]],
        [&json!(5.0), &json!({"needs_successes": 100})]
    );
    assert_eq!(warmup["windows"][0]["remaining"], 350);
}

#[tokio::test(start_paused = true)]
async fn a_warm_up_and_its_keys_show_whether_they_are_sticky_and_watched_after_the_end() {
    let builder = WarmupRoutingLayer::builder().key(|key: &u64| *key).dedicated(());
    let plain = builder.clone().build().unwrap().handle();
    let builder = builder.sticky_by(|user: &u64| *user).health(Health::default().watch_after_end());
    for (handle, is_set) in [(plain, false), (builder.build().unwrap().handle(), true)] {
        let key = handle.for_key(7).unwrap();
        for it in [handle.snapshot(), key.snapshot(), handle.peek(7).await.unwrap().unwrap()] {
            assert_eq!((it.sticky, it.watch_after_end), (is_set, is_set));
        }
    }
}
