//! The default controller, in the cases that the simulator's scoreboard doesn't have.

use std::{
    io,
    sync::Mutex,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until};
use tower::{Layer, timeout::Timeout};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, Outcome,
    concurrency::{Auto, Builder, Evidence, Reason},
};

use crate::support::*;

pub fn auto(initial: usize) -> Builder {
    AdaptiveConcurrencyLimitLayer::builder()
        .initial_concurrency(initial)
        .wall_time(SystemTime::UNIX_EPOCH)
}

#[tokio::test(start_paused = true)]
async fn it_doubles_to_the_maximum_on_a_healthy_backend() {
    let layer = auto(1).build().unwrap();
    saturate(&layer.layer(Backend::taking(ms(20))), ms(600)).await;
    let snapshot = layer.handle().snapshot();
    assert_eq!((snapshot.limit, snapshot.reason), (1_000, Reason::Growth));
}

#[tokio::test(start_paused = true)]
async fn ignored_results_get_the_room_that_they_ask_for_and_no_more() {
    let layer = auto(1).classifier(|_: &Result<u64, io::Error>| Outcome::Ignore).build().unwrap();
    let client = layer.layer(Backend::taking(ms(20)));
    for _ in 0..100 {
        send_all(&client, [0; 50]).await;
    }
    assert_eq!(layer.handle().snapshot().limit, 64);
    saturate(&client, SECOND).await;
    assert_eq!(layer.handle().snapshot().limit, 1_000);
}

#[tokio::test(start_paused = true)]
async fn with_demand_below_the_limit_it_neither_grows_nor_decays() {
    let layer = auto(50).build().unwrap();
    let client = layer.layer(Backend::new(|call| (ms(18 + call.at.as_millis() as u64 % 5), true)));
    for _ in 0..2_000 {
        send_all(&client, [0; 5]).await;
        assert_eq!(layer.handle().snapshot().limit, 50);
    }
}

#[tokio::test(start_paused = true)]
async fn when_every_call_times_out_from_the_first_it_falls_to_the_minimum_and_later_recovers() {
    let backend =
        Backend::new(|call| if call.at < 20 * SECOND { (SECOND, false) } else { (ms(20), true) });
    let layer = auto(200).build().unwrap();
    saturate(&layer.layer(backend.clone()), 10 * SECOND).await;
    assert_eq!(
        (layer.handle().snapshot().limit, layer.handle().snapshot().reason),
        (1, Reason::Overload)
    );
    saturate(&layer.layer(backend), 15 * SECOND).await;
    assert!(layer.handle().snapshot().limit > 200);
}

#[tokio::test(start_paused = true)]
async fn it_backs_off_when_a_timeout_outside_drops_slow_calls() {
    let backend = Backend::new(|call| (if call.at < SECOND { ms(20) } else { HOUR }, true));
    let layer = auto(1).max_concurrency_limit(100).build().unwrap();
    saturate(&Timeout::new(layer.layer(backend), ms(500)), 10 * SECOND).await;
    let snapshot = layer.handle().snapshot();
    assert_eq!((snapshot.limit, snapshot.reason), (1, Reason::Cancellations));
}

#[tokio::test(start_paused = true)]
async fn fast_resets_lower_the_limit_and_leave_the_baseline_alone() {
    let (logs, recorder) = (Logs::capture(), recorder());
    let _local = metrics::set_default_local_recorder(&recorder);
    let backend =
        Backend::new(|call| if call.in_flight > 10 { (ms(1), false) } else { (ms(50), true) });
    let layer = auto(50).build().unwrap();
    saturate(&layer.layer(backend.clone()), MINUTE).await;

    let late: Vec<_> = backend.calls().into_iter().filter(|call| call.at > 30 * SECOND).collect();
    let resets = late.iter().filter(|call| call.in_flight > 10).count();
    assert!(late.len() - resets > 5_400 && resets < late.len() / 25, "{resets} of {}", late.len());
    let series = |part| {
        metric(&recorder, &format!("adaptive_concurrency_past_rtt_mean_{part}{{name=\"default\"}}"))
    };
    assert!((series("sum") / series("count") - 0.05).abs() < 1e-4);

    let cuts = metric(
        &recorder,
        r#"adaptive_concurrency_limit_changes_total{name="default",reason="overload"}"#,
    );
    assert!(cuts > 0.0 && cuts == logs.lines_with("reason=\"overload\"").len() as f64);
}

#[tokio::test(start_paused = true)]
async fn it_honours_a_retry_delay_up_to_a_cap() {
    for (asked, expected) in [(2 * SECOND, 2 * SECOND), (365 * DAY, 5 * SECOND)] {
        let classify = move |result: &io::Result<u64>| match result {
            Ok(_) => Outcome::Success,
            Err(_) => Outcome::Overload { retry_after: Some(asked) },
        };
        let layer = auto(10)
            .algorithm(Auto::default().max_pause(5 * SECOND))
            .classifier(classify)
            .build()
            .unwrap();
        let backend = Backend::new(|call| (Duration::ZERO, call.request != 0));
        let client = layer.layer(backend.clone());
        send(&client, 0).await.unwrap_err();
        let snapshot = layer.handle().snapshot();
        assert_eq!((snapshot.paused_for, snapshot.reason), (expected, Reason::RetryAfter));
        send(&client, 1).await.unwrap();
        assert_eq!(backend.times()[1], expected);
    }
}

#[tokio::test(start_paused = true)]
async fn it_spaces_requests_while_a_backend_refuses_all_and_stops_when_that_heals() {
    let backend =
        Backend::new(|call| if call.at < MINUTE { (ms(1), false) } else { (ms(10), true) });
    let layer = auto(1).max_concurrency_limit(20).build().unwrap();
    saturate(&layer.layer(backend.clone()), MINUTE).await;
    let snapshot = layer.handle().snapshot();
    assert!(backend.count() < 100 && snapshot.spacing == 8 * SECOND);
    assert!(
        matches!(snapshot.evidence, Some(Evidence::NoSuccess { span, .. }) if span > 50 * SECOND)
    );
    saturate(&layer.layer(backend), 12 * SECOND).await;
    assert!(layer.handle().snapshot().limit > 1 && layer.handle().snapshot().spacing.is_zero());
}

#[tokio::test(start_paused = true)]
async fn it_carries_on_inside_bounds_that_change() {
    let (layer, backend) = (auto(1).build().unwrap(), Backend::taking(ms(20)));
    let change = async {
        sleep(SECOND).await;
        layer.handle().set_bounds(2, 5).unwrap();
        sleep(SECOND).await;
        let held = layer.handle().snapshot();
        layer.handle().set_bounds(2, 40).unwrap();
        held
    };
    let client = layer.layer(backend.clone());
    let ((), held) = tokio::join!(saturate(&client, 3 * SECOND), change);
    assert!((2..=5).contains(&held.in_flight));
    assert_eq!(
        backend.calls().iter().filter(|call| call.at > 2 * SECOND).map(|call| call.in_flight).max(),
        Some(40)
    );
}

/// Four workers behind a queue, each taking 20 ms.
fn four_workers() -> Backend {
    Backend::new(|call| (ms(5 * call.in_flight.max(4) as u64), true))
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_gives_the_evidence_while_it_holds_requests_back_and_none_after() {
    let layer = auto(1).build().unwrap();
    let client = layer.layer(four_workers());
    saturate(&client, 10 * SECOND).await;
    let snapshot = layer.handle().snapshot();
    let Some(evidence @ Evidence::Queueing { fewer, more, .. }) = snapshot.evidence else {
        panic!("{snapshot:?}");
    };
    assert!(snapshot.reason == Reason::Latency && (3..=6).contains(&snapshot.limit));
    assert!(fewer.in_flight < more.in_flight && fewer.rtt < more.rtt, "{evidence}");
    assert!(evidence.to_string().starts_with("requests took 2"), "{evidence}");

    trickle(&client, 0, ms(50), 2 * SECOND).await;
    assert_eq!(layer.handle().snapshot().evidence, None);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_only_gets_slower_keeps_its_callers() {
    let backend = Backend::new(|call| (ms(if call.at < 5 * SECOND { 20 } else { 200 }), true));
    let layer = auto(1).build().unwrap();
    let client = layer.layer(backend.clone());
    join_all((0..50).map(|_| trickle(&client, 0, Duration::ZERO, 25 * SECOND))).await;
    let late = backend.times().into_iter().filter(|&at| at >= 5 * SECOND).count();
    assert!(late > 4_900, "{late} of 5,000");
    assert_eq!(layer.handle().snapshot().evidence, None);
}

#[tokio::test(start_paused = true)]
async fn after_a_burst_that_fails_wholly_the_next_drain_as_fast_as_before() {
    let failing = 100 * SECOND..110 * SECOND;
    let backend = Backend::new(move |call| (ms(50), !failing.contains(&call.at)));
    let (client, start) = (auto(1).build().unwrap().layer(backend), Instant::now());
    let mut drains = Vec::new();
    for burst in 1..=12 {
        send_all(&client, 0..100).await;
        drains.push(start.elapsed() - (burst - 1) * 10 * SECOND);
        sleep_until(start + burst * 10 * SECOND).await;
    }
    assert_eq!((drains[9], drains[11]), (ms(50), ms(50)), "{drains:?}");
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_is_measured_and_named_and_forgotten_once_it_is_lifted() {
    let accepted_at = Mutex::new(None::<Duration>);
    let backend = Backend::new(move |call| {
        let last = &mut *accepted_at.lock().unwrap();
        let is_accepted = call.at > MINUTE || last.is_none_or(|last| call.at >= last + ms(50));
        *last = if is_accepted { Some(call.at) } else { *last };
        (ms(5), is_accepted)
    });
    let layer = auto(1).max_concurrency_limit(5).build().unwrap();
    saturate(&layer.layer(backend.clone()), MINUTE).await;
    let snapshot = layer.handle().snapshot();
    let Some(Evidence::RateLimited { per_second, .. }) = snapshot.evidence else {
        panic!("{snapshot:?}");
    };
    assert!(snapshot.reason == Reason::RateLimit && (16.0..=20.0).contains(&per_second));

    saturate(&layer.layer(backend), MINUTE).await;
    let snapshot = layer.handle().snapshot();
    assert_eq!((snapshot.limit, snapshot.spacing, snapshot.evidence), (5, Duration::ZERO, None));
}

#[tokio::test(start_paused = true)]
async fn a_target_rtt_trades_goodput_for_latency_and_one_out_of_reach_starves_nothing() {
    async fn settle(algorithm: Auto, rtt: fn(u64) -> u64) -> (u64, Reason) {
        let backend = Backend::new(move |call| (ms(rtt(call.in_flight as u64)), true));
        let layer = auto(1).algorithm(algorithm).build().unwrap();
        saturate(&layer.layer(backend.clone()), 2 * MINUTE).await;
        let late: Vec<_> = backend.calls().into_iter().filter(|call| call.at > MINUTE).collect();
        let in_flight = late.iter().map(|call| call.in_flight).sum::<usize>() / late.len();
        (in_flight as u64, layer.handle().snapshot().reason)
    }
    let aiming_at = |millis| Auto::default().target_rtt(ms(millis));

    let batching = |in_flight| 100 + in_flight;
    assert!(batching(settle(Auto::default(), batching).await.0) > 250);
    let (in_flight, reason) = settle(aiming_at(150), batching).await;
    assert!(
        (135..=155).contains(&batching(in_flight)) && reason == Reason::TargetRtt,
        "{in_flight}"
    );

    let (in_flight, _) = settle(aiming_at(10), |in_flight| 2 * in_flight.max(50)).await;
    assert!((42..=55).contains(&in_flight), "{in_flight}");

    let error = auto(1).algorithm(aiming_at(0)).build().unwrap_err();
    assert_eq!(error.setting(), "target_rtt");
}

#[tokio::test(start_paused = true)]
async fn whatever_a_backend_does_it_is_served_at_full_speed_after_it_heals() {
    for seed in 0..40 {
        let (rng, start) = (Mutex::new(fastrand::Rng::with_seed(seed)), Instant::now());
        let backend = Backend::new(move |call| {
            // A new latency and share of failures every few seconds.
            let mut spell =
                fastrand::Rng::with_seed(seed << 32 | (call.at.as_secs() / (1 + seed % 7)));
            let (scale, failing) = (1 << spell.u32(..12), [0.0, 0.05, 0.4, 1.0][spell.usize(..4)]);
            let rng = &mut *rng.lock().unwrap();
            if call.at > MINUTE {
                (ms(100), true)
            } else {
                (ms(rng.u64(..=scale)), rng.f64() >= failing)
            }
        });
        let layer = auto(1).max_concurrency_limit(16).build().unwrap();
        saturate(&layer.layer(backend.clone()), 370 * SECOND).await;
        let late = backend.times().into_iter().filter(|&at| at > 6 * MINUTE).count();
        assert!(
            late > 1_400,
            "seed {seed}: {late} by {:?}, {:?}",
            start.elapsed(),
            layer.handle().snapshot()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_leaves_the_limit_where_it_was() {
    let classify = |result: &io::Result<u64>| match result {
        Ok(1) => Outcome::Overload { retry_after: Some(5 * SECOND) },
        _ => Outcome::Success,
    };
    let (layer, backend) = (auto(1).classifier(classify).build().unwrap(), four_workers());
    let client = layer.layer(backend.clone());
    let refusal = async {
        sleep(5 * SECOND).await;
        send(&client, 1).await.unwrap();
    };
    tokio::join!(saturate(&client, 12 * SECOND), refusal);
    let late = backend.calls().into_iter().filter(|call| call.at > 9 * SECOND);
    assert!(late.map(|call| call.in_flight).max().is_some_and(|peak| peak <= 8));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_keeps_crashing_is_not_taken_for_a_slow_rate_limit() {
    let has_come_up = Mutex::new(false);
    let backend = Backend::new(move |call| {
        let is_up_once =
            call.at > MINUTE && !std::mem::replace(&mut *has_come_up.lock().unwrap(), true);
        (ms(10), is_up_once || call.at > 2 * MINUTE)
    });
    let layer = auto(1).max_concurrency_limit(10).build().unwrap();
    saturate(&layer.layer(backend), 135 * SECOND).await;
    let snapshot = layer.handle().snapshot();
    assert_eq!((snapshot.limit, snapshot.spacing), (10, Duration::ZERO));
}
