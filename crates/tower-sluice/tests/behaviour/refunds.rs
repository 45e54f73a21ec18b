//! Settling: what refunds give to those who wait, and the bound on a debt.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tower_sluice::{
    LeakyBucketLayer,
    leaky_bucket::source::{Schedule, Setup},
};

use crate::{
    bucket::bucket,
    bursts::{busiest, per_minute},
    support::*,
};

const QUOTA: u64 = 40_000;

/// Busy callers estimate 4,000 for half an hour. Returns when each left, and what it really cost.
async fn estimate_high(
    layer: LeakyBucketLayer,
    by_handle: bool,
    actual: fn(&mut fastrand::Rng) -> u64,
) -> Vec<(Duration, u64)> {
    let (start, sent) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let caller = |seed| {
        let (layer, sent, mut rng) = (layer.clone(), sent.clone(), fastrand::Rng::with_seed(seed));
        tokio::spawn(async move {
            loop {
                let Ok(mut permit) = layer.acquire().cost(4_000).await else {
                    sleep(SECOND).await;
                    continue;
                };
                let actual = actual(&mut rng);
                sent.lock().unwrap().push((start.elapsed(), actual));
                sleep(ms(rng.u64(2_000..6_000))).await;
                if by_handle { layer.handle().settle(4_000, actual) } else { permit.settle(actual) }
            }
        })
    };
    let callers: Vec<_> = (0..30).map(caller).collect();
    sleep(30 * MINUTE).await;
    callers.iter().for_each(|it| it.abort());
    sent.lock().unwrap().clone()
}

fn share_used(sent: &[(Duration, u64)]) -> f64 {
    sent.iter().map(|it| it.1).sum::<u64>() as f64 / (30 * QUOTA) as f64
}

#[tokio::test(start_paused = true)]
async fn late_refunds_go_evenly_to_those_who_wait_and_never_over_the_quota() {
    for (builder, by_handle) in [(per_minute(QUOTA), true), (per_minute(QUOTA), false)] {
        let sent = estimate_high(builder.build().unwrap(), by_handle, |_| 500).await;
        let (used, most) = (share_used(&sent), busiest(&sent, MINUTE));
        let closest = sent.windows(2).map(|pair| pair[1].0 - pair[0].0).min().unwrap();
        println!("used {used:.3}, at most {most} a minute, {closest:?} apart");
        assert!((0.95..=1.0).contains(&used) && most <= QUOTA + 500, "{used}, {most}");
        assert!(closest >= ms(740), "{closest:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn refunds_that_vary_are_used_too() {
    let varied = |rng: &mut fastrand::Rng| rng.u64(50..950);
    let sent = estimate_high(per_minute(QUOTA).build().unwrap(), true, varied).await;
    let (used, most) = (share_used(&sent), busiest(&sent, MINUTE));
    println!("even: used {used:.3}, at most {most} a minute");
    assert!((0.95..=1.0).contains(&used) && most <= QUOTA + 4_000, "{used}, {most}");

    // A strict window has to count the estimates that are in flight, here a third of the quota.
    for (by_handle, least) in [(false, 0.6), (true, 0.55)] {
        let layer = per_minute(QUOTA).strict_windows().build().unwrap();
        let sent = estimate_high(layer, by_handle, varied).await;
        let (used, most) = (share_used(&sent), busiest(&sent, MINUTE));
        println!("strict, by handle {by_handle}: used {used:.3}, at most {most} a minute");
        assert!(used >= least && most <= QUOTA, "{used}, {most}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refund_with_nobody_waiting_earns_no_more_than_the_burst() {
    let layer = bucket(10).burst(3).build().unwrap();
    layer.acquire().cost(3).now().unwrap();
    layer.handle().settle(1_000, 0);
    assert_eq!((0..9).filter(|_| layer.acquire().now().is_ok()).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_debt_is_bounded_and_a_handle_clears_it() {
    let sourced = |setup: Setup<'_>| Box::new(setup.pacer()) as Box<dyn Schedule>;
    for (builder, bound) in [
        (bucket(1_000), MINUTE),
        (bucket(1_000).max_debt(5 * SECOND), 5 * SECOND),
        (bucket(1_000).slot_source(sourced), MINUTE),
        (LeakyBucketLayer::builder().rate(1_000, HOUR).strict_windows(), 2 * HOUR),
    ] {
        let layer = builder.build().unwrap();
        let (handle, wait) =
            (layer.handle(), |key| layer.acquire().key(key).now().err()?.retry_after());
        for actual in [u32::MAX.into(), u64::MAX] {
            ["a", "b"].iter().for_each(|key| handle.settle_for(key, 1, actual));
        }
        assert_eq!([wait("a"), Some(handle.snapshot().max_debt)], [Some(bound); 2]);
        handle.clear_debt_for("a");
        assert_eq!([wait("a"), wait("b")], [None, Some(bound)]);
        handle.clear_debt();
        assert_eq!(wait("b"), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handles_settle_leaves_a_strict_rate_of_requests_alone() {
    let requests = tower_sluice::leaky_bucket::Rate::requests(1, MINUTE);
    let layer = per_minute(QUOTA).and_rate(requests).strict_windows().build().unwrap();
    layer.acquire().cost(100).now().unwrap();
    sleep(30 * SECOND).await;
    layer.handle().settle(100, 10);
    assert_eq!(layer.acquire().now().unwrap_err().retry_after(), Some(30 * SECOND));
}
