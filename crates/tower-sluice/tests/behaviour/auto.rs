//! The default controller, in the cases that the simulator's scoreboard doesn't have.

use std::{
    io,
    time::{Duration, SystemTime},
};

use tokio::time::sleep;
use tower::{Layer, timeout::Timeout};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, Outcome,
    concurrency::{Auto, Builder, Reason},
};

use crate::support::*;

fn auto(initial: usize) -> Builder {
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
    assert!(backend.count() < 100 && layer.handle().snapshot().spacing == SECOND);
    saturate(&layer.layer(backend), 10 * SECOND).await;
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
