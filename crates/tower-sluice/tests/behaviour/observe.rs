//! Limits that only observe, and turning them on and off.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Observation, Outcome, concurrency::Fixed,
};

use crate::support::*;

fn counts(observed: Option<Observation>) -> [u64; 3] {
    let observed = observed.expect("it is enforced");
    [observed.sent, observed.delayed, observed.refused]
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_observes_foretells_what_an_enforced_one_does() {
    let cost = |request: &u64| *request;
    let builder =
        LeakyBucketLayer::builder().rate(100, SECOND).capacity(8).max_wait(ms(300)).cost(cost);
    let (enforced, observing) =
        (builder.clone().build().unwrap(), builder.observe_only().build().unwrap());
    let (backend, start, mut rng) =
        (Backend::instant(), Instant::now(), fastrand::Rng::with_seed(1));
    let (real, dry) = (enforced.layer(Backend::instant()), observing.layer(backend.clone()));
    let (mut calls, mut times) = (Vec::new(), Vec::new());
    for _ in 0..2_000 {
        let cost = if rng.u8(..50) == 0 { 101 } else { rng.u64(1..8) };
        let (call, sent_at) = (send(&real, cost), Instant::now());
        calls.push(tokio::spawn(
            async move { call.await.map(|_| sent_at.elapsed().as_nanos() as u64) },
        ));
        times.push(start.elapsed());
        send(&dry, cost).await.unwrap();
        sleep(ms(rng.u64(1..80))).await;
    }
    assert_eq!(backend.times(), times);
    let mut real = [0u64; 3];
    for answer in answers(calls).await {
        real[answer.map_or(2, |waited| usize::from(waited > 0))] += 1;
    }
    let foretold = counts(observing.handle().snapshot().observed);
    assert!(real.iter().all(|&count| count > 50), "{real:?}");
    // A request that comes just as another leaves may see the queue before or after that.
    assert!(
        real.iter().zip(foretold).all(|(real, dry)| real.abs_diff(dry) <= 20),
        "{real:?} {foretold:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_observes_passes_everything_and_reports_what_it_would_have_done() {
    let recorder = recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let builder =
        AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(2)).queue(3, SECOND);
    let past = |request: &u64| (*request == 9).then(Instant::now);
    let layer = builder.deadline(past).observe_only().build().unwrap();
    let backend = Backend::taking(MINUTE);
    assert_eq!(reasons(&send_all(&layer.layer(backend.clone()), 0..10).await), [None; 10]);
    assert_eq!(backend.millis(), [0; 10]);
    assert_eq!(counts(layer.handle().snapshot().observed), [2, 3, 5]);
    let value = |verdict: &str, reason: &str| {
        let labels = format!(r#"name="default",sluice_verdict="{verdict}",reason="{reason}""#);
        metric(&recorder, &format!("adaptive_concurrency_observe_only_total{{{labels}}}"))
    };
    assert_eq!([value("sent", "none"), value("delayed", "none")], [2.0, 3.0]);
    assert_eq!([value("refused", "queue_full"), value("refused", "deadline_exceeded")], [4.0, 1.0]);
    let refused = r#"adaptive_concurrency_rejected_total{name="default",reason="queue_full"}"#;
    assert_eq!(metric(&recorder, refused), 0.0);
}

#[tokio::test(start_paused = true)]
async fn neither_a_pause_nor_a_slow_inner_service_makes_an_observer_refuse() {
    let layer =
        LeakyBucketLayer::builder().rate(1, SECOND).capacity(1).observe_only().build().unwrap();
    layer.acquire().await.unwrap().finish(Outcome::Overload { retry_after: Some(MINUTE) });
    assert!(layer.acquire().cost(1_000).now().is_ok());
    let backend = Backend::instant();
    backend.set_ready(false);
    let calls = spawn_all(&layer.layer(backend.clone()), 0..5);
    sleep(30 * SECOND).await;
    backend.set_ready(true);
    assert_eq!(reasons(&answers(calls).await), [None; 5]);
    assert_eq!(backend.millis(), [30_000; 5]);
    layer.handle().set_observe_only(false);
    assert_eq!(layer.handle().snapshot().paused_for, 30 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn enforcement_starts_with_no_debt_and_its_end_frees_all_who_wait_under_any_key() {
    let builder = LeakyBucketLayer::builder().rate(1, SECOND).max_wait(HOUR).observe_only();
    let (layer, backend) = (builder.key(|it: &u64| it % 2).build().unwrap(), Backend::instant());
    let (client, handle) = (layer.layer(backend.clone()), layer.handle());
    send_all(&client, 0..100).await;
    assert_eq!(counts(handle.snapshot_for(1).unwrap().observed), [1, 49, 0]);
    handle.set_observe_only(false);
    let calls = spawn_all(&client, 0..8);
    sleep(ms(1_500)).await;
    assert_eq!(handle.snapshot_for(1).unwrap().observed, None);
    handle.set_observe_only(true);
    answers(calls).await;
    assert_eq!(backend.millis()[100..], [0, 0, 1_000, 1_000, 1_500, 1_500, 1_500, 1_500]);
}

#[tokio::test(start_paused = true)]
async fn back_pressure_that_observes_slows_nobody_and_keeps_no_backlog() {
    let builder = LeakyBucketLayer::builder().rate(10, SECOND).backpressure().observe_only();
    let (layer, backend) = (builder.build().unwrap(), Backend::instant());
    trickle(&layer.layer(backend.clone()), 0, ms(25), 10 * SECOND).await;
    assert_eq!(counts(layer.handle().snapshot().observed), [100, 300, 0]);
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_that_was_ignored_through_an_outage_does_not_start_strangled() {
    let layer = AdaptiveConcurrencyLimitLayer::builder().queue(1_000, 2 * SECOND).observe_only();
    let layer = layer.build().unwrap();
    let backend = Backend::new(|call| (ms(100), !(MINUTE..2 * MINUTE).contains(&call.at)));
    let client = layer.layer(backend.clone());
    let run = async |span: Duration| {
        let mut calls = Vec::new();
        for _ in 0..span.as_millis() / 5 {
            calls.extend(spawn_all(&client, [0]));
            sleep(ms(5)).await;
        }
        calls
    };
    run(30 * SECOND).await;
    let [_, delayed, refused] = counts(layer.handle().snapshot().observed);
    assert!(delayed < 300 && refused == 0, "a healthy backend: {delayed} and {refused}");
    run(90 * SECOND).await;
    assert!(layer.handle().snapshot().limit < 20);
    layer.handle().set_observe_only(false);
    let calls = run(10 * SECOND).await;
    assert!(answers(calls).await.iter().all(Result::is_ok));
    assert_eq!(layer.handle().snapshot().in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn a_permit_is_settled_only_with_the_schedule_that_it_was_charged_to() {
    let bucket = LeakyBucketLayer::builder().rate(100, SECOND).capacity(1).observe_only();
    let bucket = bucket.build().unwrap();
    let [mut sent, mut refused] = [(); 2].map(|()| bucket.acquire().cost(100).now().unwrap());
    refused.settle(0);
    bucket.acquire().now().unwrap();
    assert_eq!(counts(bucket.handle().snapshot().observed), [1, 0, 2]);

    bucket.handle().set_observe_only(false);
    sent.settle(5_000);
    bucket.acquire().now().unwrap();
}
