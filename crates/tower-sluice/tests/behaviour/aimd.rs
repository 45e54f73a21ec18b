//! The AIMD rule, through the layer.

use std::{sync::Mutex, time::Duration};

use tower::Layer;
use tower_sluice::{
    AdaptiveConcurrencyLimit, AdaptiveConcurrencyLimitLayer,
    concurrency::{Aimd, Handle, Reason},
};

use crate::support::*;

fn limited(
    aimd: Aimd,
    initial: usize,
    backend: &Backend,
) -> (AdaptiveConcurrencyLimit<Backend>, Handle) {
    let builder = AdaptiveConcurrencyLimitLayer::builder().algorithm(aimd);
    let layer = builder.initial_concurrency(initial).build().unwrap();
    (layer.layer(backend.clone()), layer.handle())
}

/// Request 0 succeeds and any other fails, each in a second.
fn obedient() -> Backend {
    Backend::new(|call| (SECOND, call.request == 0))
}

#[tokio::test(start_paused = true)]
async fn two_equal_rtts_at_the_limit_give_two_and_an_overload_gives_one() {
    let (client, handle) = limited(Aimd::default(), 1, &obedient());
    let mut limits = Vec::new();
    for request in [0, 0, 1] {
        let _ = send(&client, request).await;
        limits.push((handle.snapshot().limit, handle.snapshot().reason));
    }
    assert_eq!(limits, [(1, Reason::Initial), (2, Reason::Growth), (1, Reason::Overload)]);
}

#[tokio::test(start_paused = true)]
async fn one_overload_takes_four_to_two_at_ratio_half() {
    let (client, handle) = limited(Aimd::default().decrease_ratio(0.5), 4, &obedient());
    send(&client, 0).await.unwrap();
    send(&client, 1).await.unwrap_err();
    assert_eq!(handle.snapshot().limit, 2);
}

#[tokio::test(start_paused = true)]
async fn a_wave_of_failures_in_one_window_is_one_cut() {
    let (client, handle) = limited(Aimd::default(), 100, &obedient());
    send(&client, 0).await.unwrap();
    send_all(&client, [1; 50]).await;
    assert_eq!(handle.snapshot().limit, 90);
}

#[tokio::test(start_paused = true)]
async fn it_climbs_to_the_maximum_on_a_healthy_backend() {
    let backend = Backend::taking(ms(10));
    let (client, handle) = limited(Aimd::default(), 1, &backend);
    saturate(&client, ms(2_100)).await;
    assert_eq!((handle.snapshot().limit, backend.peak()), (200, 200));
}

#[tokio::test(start_paused = true)]
async fn it_does_not_grow_while_the_limit_is_unused() {
    let (client, handle) = limited(Aimd::default(), 10, &Backend::taking(ms(10)));
    trickle(&client, 0, ms(1), SECOND).await;
    assert_eq!(handle.snapshot().limit, 10);
}

#[tokio::test(start_paused = true)]
async fn it_falls_to_one_when_everything_times_out() {
    for healthy_for in [Duration::ZERO, SECOND] {
        let backend = Backend::new(move |call| (ms(100), call.at < healthy_for));
        let (client, handle) = limited(Aimd::default(), 100, &backend);
        saturate(&client, 10 * SECOND).await;
        assert_eq!(handle.snapshot().limit, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn it_falls_when_rtt_jumps() {
    let backend = Backend::new(|call| (if call.at < SECOND { ms(10) } else { ms(50) }, true));
    let (client, handle) = limited(Aimd::default(), 1, &backend);
    saturate(&client, SECOND).await;
    let before = handle.snapshot().limit;
    saturate(&client, ms(100)).await;
    assert!(
        handle.snapshot().limit <= before * 9 / 10 + 1,
        "{before} became {:?}",
        handle.snapshot()
    );
    assert_eq!(handle.snapshot().reason, Reason::Latency);
}

#[tokio::test(start_paused = true)]
async fn it_hovers_near_rate_times_rtt_against_a_hard_rate_limit() {
    // 400 a second at 100 ms is 40 in flight.
    let bucket = Mutex::new((40.0, Duration::ZERO));
    let backend = Backend::new(move |call| {
        let (tokens, filled_at) = &mut *bucket.lock().unwrap();
        *tokens = (*tokens + (call.at - *filled_at).as_secs_f64() * 400.0).min(45.0);
        *filled_at = call.at;
        let admitted = *tokens >= 1.0;
        *tokens -= f64::from(admitted);
        (ms(100), admitted)
    });
    let (client, handle) = limited(Aimd::default(), 1, &backend);
    saturate(&client, 10 * SECOND).await;
    for _ in 0..50 {
        saturate(&client, ms(300)).await;
        assert!((32..=48).contains(&handle.snapshot().limit), "{:?}", handle.snapshot());
    }
}

#[tokio::test(start_paused = true)]
async fn it_meets_a_burst_with_at_most_one_more_than_it_had_used() {
    let backend = Backend::taking(ms(100));
    let (client, _) = limited(Aimd::default(), 1, &backend);
    for _ in 0..100 {
        send_all(&client, [0; 5]).await;
    }
    assert_eq!(backend.peak(), 5);
    saturate(&client, ms(99)).await;
    assert!((5..=6).contains(&backend.peak()));
}

#[tokio::test(start_paused = true)]
async fn a_low_ratio_never_reaches_zero_and_traffic_resumes() {
    let backend = Backend::new(|call| (ms(10), call.at > SECOND));
    let (client, handle) = limited(Aimd::default().decrease_ratio(0.3), 10, &backend);
    saturate(&client, SECOND).await;
    assert_eq!(handle.snapshot().limit, 1);
    saturate(&client, SECOND).await;
    assert!(handle.snapshot().limit > 50);
}

#[tokio::test(start_paused = true)]
async fn fast_resets_lower_the_limit_and_leave_the_rtt_alone() {
    let recorder = recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let backend =
        Backend::new(|call| if call.in_flight > 10 { (ms(1), false) } else { (ms(50), true) });
    let (client, handle) = limited(Aimd::default(), 50, &backend);
    saturate(&client, 5 * SECOND).await;
    assert!(handle.snapshot().limit <= 12);
    let series = |part| {
        metric(&recorder, &format!("adaptive_concurrency_past_rtt_mean_{part}{{name=\"default\"}}"))
    };
    assert!((series("sum") / series("count") - 0.05).abs() < 1e-6);
}
