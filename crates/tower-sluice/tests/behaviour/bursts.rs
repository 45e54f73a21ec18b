//! Bursts, strict windows and several costs.

use std::{num::NonZeroU32, time::Duration};

use governor::{Quota, RateLimiter, clock::FakeRelativeClock};
use proptest::{collection::vec, prelude::*};
use tokio::time::{advance, sleep};
use tower::Layer;
use tower_sluice::{
    Cost, LeakyBucketLayer, Outcome, RejectReason,
    leaky_bucket::{
        Builder, Rate,
        source::{Demand, Feature, NextSlot, Pacer, Schedule, Setup, SlotSource},
    },
};

use crate::{bucket::bucket, support::*};

pub fn per_minute(quota: u64) -> Builder {
    LeakyBucketLayer::builder().rate(quota, MINUTE)
}

/// The most cost in any span of `period`, of releases in the order of their times.
pub fn busiest(sent: &[(Duration, u64)], period: Duration) -> u64 {
    let from = |first: usize| {
        let within = sent[first..].iter().take_while(|it| it.0 < sent[first].0 + period);
        within.map(|it| it.1).sum()
    };
    (0..sent.len()).map(from).max().unwrap_or(0)
}

fn costs_sent(backend: &Backend) -> Vec<(Duration, u64)> {
    backend.calls().iter().map(|call| (call.at, call.request)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_burst_leaves_at_once_and_then_the_even_pace_takes_over() {
    let backend = Backend::instant();
    let client = per_minute(20).burst(4).build().unwrap().layer(backend.clone());
    send_all(&client, 0..6).await;
    // That earns back two of the four.
    sleep(6 * SECOND).await;
    send_all(&client, 0..3).await;
    sleep(HOUR).await;
    send_all(&client, 0..5).await;
    let seconds: Vec<_> = backend.times().iter().map(Duration::as_secs).collect();
    assert_eq!(seconds, [0, 0, 0, 0, 3, 6, 12, 12, 15, 3_615, 3_615, 3_615, 3_615, 3_618]);
}

#[tokio::test(start_paused = true)]
async fn each_rate_can_have_its_own_burst() {
    let backend = Backend::instant();
    let layer = bucket(10).burst(2).and_rate(Rate::new(60, MINUTE).with_burst(4)).build().unwrap();
    send_all(&layer.layer(backend.clone()), 0..6).await;
    assert_eq!(backend.millis(), [0, 0, 100, 200, 1_000, 2_000]);
}

#[tokio::test(start_paused = true)]
async fn a_burst_holds_in_back_pressure_and_keeps_a_high_rate() {
    for (per_second, burst) in [(10, 5), (50_000, 2)] {
        let backend = Backend::instant();
        let layer = bucket(per_second).burst(burst).backpressure().build().unwrap();
        saturate(&layer.layer(backend.clone()), SECOND).await;
        let surplus = backend.count() as i64 - per_second as i64;
        assert!(
            (-50..=burst as i64).contains(&surplus) && backend.times()[1].is_zero(),
            "{surplus}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_uses_up_the_burst() {
    let (layer, backend) = (bucket(10).burst(5).build().unwrap(), Backend::instant());
    layer.acquire().now().unwrap().finish(Outcome::Overload { retry_after: Some(SECOND) });
    send_all(&layer.layer(backend.clone()), 0..3).await;
    assert_eq!(backend.millis(), [1_000, 1_100, 1_200]);
}

#[tokio::test(start_paused = true)]
async fn neither_eviction_nor_the_overflow_refills_a_burst_early() {
    let layer = per_minute(1).burst(5).max_keys(1).key_idle_timeout(ms(1)).build().unwrap();
    let take =
        |key: &str, most| (0..most).filter(|_| layer.acquire().key(key).now().is_ok()).count();
    assert_eq!(take("own", 1), 1);
    sleep(SECOND).await;
    assert_eq!([take("overflow", 3), take("own", 0)], [3, 0]);
    sleep(MINUTE).await;
    // The first is full again and makes way. The other has earned one.
    assert_eq!([take("overflow", 9), take("own", 0)], [3, 0]);
    assert_eq!(layer.handle().key_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_strict_window_holds_the_quota_where_the_even_pace_exceeds_it() {
    for (builder, most) in [
        (per_minute(15), 21),
        (per_minute(15).burst(15), 28),
        (per_minute(15).strict_windows(), 14),
    ] {
        let backend = Backend::instant();
        let client =
            builder.max_wait(HOUR).cost(|&cost: &u64| cost).build().unwrap().layer(backend.clone());
        assert!(send_all(&client, [7; 4]).await.iter().all(Result::is_ok));
        assert_eq!(busiest(&costs_sent(&backend), MINUTE), most);
    }
}

#[tokio::test(start_paused = true)]
async fn strict_windows_use_most_of_the_quota() {
    const QUOTA: u64 = 3_000;
    for (costs, burst, least) in [
        (1..=1, 1, 0.98),
        (1..=1_000, 1, 0.8),
        (1..=1_000, QUOTA, 0.8),
        (1_000..=1_000, 1, 0.99),
        (500..=1_000, 1, 0.8),
    ] {
        let layer = per_minute(QUOTA).burst(burst).strict_windows().backpressure().build().unwrap();
        let (mut rng, start, mut sent) =
            (fastrand::Rng::with_seed(1), tokio::time::Instant::now(), vec![]);
        let minutes = if *costs.end() == 1 { 3 } else { 300 };
        while start.elapsed() < minutes * MINUTE {
            let cost = rng.u64(costs.clone());
            layer.acquire().cost(cost).await.unwrap();
            sent.push((start.elapsed(), cost));
        }
        let used =
            sent.iter().map(|it| it.1).sum::<u64>() as f64 / f64::from(minutes) / QUOTA as f64;
        println!("costs {costs:?}, burst {burst}: {used:.3}");
        assert!(used >= least && busiest(&sent, MINUTE) <= QUOTA, "{costs:?}, {burst}: {used}");
    }
}

#[tokio::test(start_paused = true)]
async fn input_and_output_are_metered_and_settled_apart() {
    let rates = LeakyBucketLayer::builder().and_rate(Rate::input(1_000, SECOND));
    let layer = rates.and_rate(Rate::output(100, SECOND)).and_rate(Rate::new(10_000, SECOND));
    let layer = layer.costs(|&it: &u64| Cost::new(it / 1_000, it % 1_000)).build().unwrap();
    let backend = Backend::instant();
    let answers =
        send_all(&layer.layer(backend.clone()), [500_010, 100_080, 1_101, 1_001_001, 1_000]).await;
    let too_high = Some(RejectReason::CostTooHigh);
    assert_eq!(reasons(&answers), [None, None, too_high, too_high, None]);
    assert_eq!(backend.millis(), [0, 500, 1_300]);

    sleep(MINUTE).await;
    let wait = || layer.acquire().now().unwrap_err().retry_after();
    let mut permit = layer.acquire().costs(Cost::new(100, 90)).now().unwrap();
    assert_eq!(wait(), Some(ms(900)));
    permit.settle_costs(Cost::new(300, 10));
    assert_eq!(wait(), Some(ms(300)));
}

#[test]
fn a_source_is_given_only_what_it_supports() {
    struct Bursts;

    impl SlotSource for Bursts {
        fn open(&self, setup: Setup<'_>) -> Box<dyn Schedule> {
            Box::new(setup.pacer())
        }

        fn supports(&self, feature: Feature) -> bool {
            feature == Feature::Burst
        }
    }

    let plain =
        || bucket(1).slot_source(|setup: Setup<'_>| Box::new(setup.pacer()) as Box<dyn Schedule>);
    for (builder, setting) in [
        (plain().burst(2), "burst"),
        (plain().and_rate(Rate::new(1, HOUR).with_burst(2)), "burst"),
        (plain().strict_windows(), "strict_windows"),
        (plain().and_rate(Rate::output(1, HOUR)), "rate"),
        (plain().rates_for(|_| None), "rates_for"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(error.setting() == setting && error.to_string().contains("slot_source"), "{error}");
    }
    let handle = plain().burst(1).build().unwrap().handle();
    assert!(
        handle.set_burst(2).is_err() && handle.set_rates_for("a", [Rate::new(1, HOUR)]).is_err()
    );

    let layer = per_minute(1).slot_source(Bursts).burst(3).build().unwrap();
    assert_eq!((0..9).filter(|_| layer.acquire().now().is_ok()).count(), 3);
    assert_eq!(bucket(1).burst(0).build().unwrap_err().setting(), "burst");
    assert_eq!(bucket(1).burst(u64::MAX).build().unwrap_err().setting(), "burst");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn with_no_waiting_a_burst_gives_governors_verdicts(
        slot in 1..40_u64,
        burst in 1..12_u32,
        arrivals in vec((0..60_000_u64, 1..4_u32), 1..200),
    ) {
        let quota = Quota::with_period(ms(slot)).unwrap().allow_burst(NonZeroU32::new(burst).unwrap());
        let clock = FakeRelativeClock::default();
        let peer = RateLimiter::direct_with_clock(quota, clock.clone());
        on_paused_time(async {
            let builder = LeakyBucketLayer::builder().rate(1, ms(slot)).burst(burst.into());
            let layer = builder.max_wait(Duration::ZERO).cost(|&cost: &u64| cost).build().unwrap();
            let client = layer.layer(Backend::instant());
            for (micros, cost) in arrivals {
                let gap = Duration::from_micros(micros.saturating_sub(15_000));
                clock.advance(gap);
                advance(gap).await;
                let theirs = matches!(peer.check_n(NonZeroU32::new(cost).unwrap()), Ok(Ok(())));
                assert_eq!(send(&client, cost.into()).await.is_ok(), theirs);
            }
        });
    }

    #[test]
    fn no_span_holds_more_than_the_bound_of_its_mode(
        quota in 1..60_u64,
        burst in 1..80_u64,
        is_strict: bool,
        requests in vec((0..3_000_u64, 0..60_u64, 0..=100_u64), 1..120),
    ) {
        let sent = on_paused_time(async {
            let builder = bucket(quota).burst(burst).allowance(Duration::ZERO).backpressure();
            let layer = if is_strict { builder.strict_windows() } else { builder }.build().unwrap();
            let (start, mut sent, mut unsettled) = (tokio::time::Instant::now(), vec![], None);
            for (gap, cost, percent) in requests {
                sleep(ms(gap.saturating_sub(2_000))).await;
                let (cost, actual) = (cost % (quota + 1), cost % (quota + 1) * percent / 100);
                let permit = layer.acquire().cost(cost).await.unwrap();
                sent.push((start.elapsed(), if is_strict { actual } else { cost }));
                if is_strict && let Some((mut earlier, actual)) = unsettled.replace((permit, actual)) {
                    earlier.settle(actual);
                }
            }
            sent
        });
        let largest = sent.iter().map(|it| it.1).max().unwrap();
        let bound = if is_strict { quota } else { quota + burst.max(largest) };
        prop_assert!(busiest(&sent, SECOND) <= bound);
    }

    #[test]
    fn a_pacer_takes_any_numbers(
        (quota, burst) in (1..=1_000_000_000_u64, 1..1_000_u64),
        steps in vec((0..5_u8, any::<u64>(), any::<u64>(), 0..64_u32), 1..40),
    ) {
        let mut pacer = Pacer::new(&[Rate::new(quota, SECOND).with_burst(burst)], ms(3)).unwrap();
        let mut now = Duration::ZERO;
        for (step, first, second, shift) in steps {
            let (first, second) = (first >> shift, second >> shift);
            match step {
                0 => pacer.charge(now, first),
                1 => pacer.settle(now, first, second),
                2 => pacer.observe(now, Demand::new(first % 2, second)),
                3 => pacer.pause(now + Duration::from_nanos(first)),
                _ => now += ms(first % 1_000),
            }
            let slot = pacer.next_slot(now, Demand::new(1, second));
            prop_assert!(slot == NextSlot::Now || matches!(slot, NextSlot::At(time) if time > now));
        }
    }
}
