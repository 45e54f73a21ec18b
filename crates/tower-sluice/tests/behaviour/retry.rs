//! The policy for tower's `Retry`.

use std::{io, time::Duration};

use tokio::time::sleep;
use tower::{Layer, retry::RetryLayer};
use tower_sluice::{DefaultClassifier, Outcome, RejectReason, retry::RetryPolicy};

use crate::{bucket::bucket, support::*};

/// Even requests are safe to repeat.
fn policy<C>(classifier: C) -> RetryPolicy<C, fn(&u64) -> Option<u64>> {
    RetryPolicy::new(classifier, |&request| (request % 2 == 0).then_some(request))
}

fn failing() -> Backend {
    Backend::new(|_| (Duration::ZERO, false))
}

#[tokio::test(start_paused = true)]
async fn it_backs_off_with_jitter_for_a_bounded_number_of_attempts() {
    let mut firsts = Vec::new();
    for _ in 0..20 {
        let policy =
            policy(DefaultClassifier::default()).max_attempts(5).backoff(SECOND, 4 * SECOND);
        let backend = failing();
        send(&RetryLayer::new(policy).layer(backend.clone()), 0).await.unwrap_err();
        let gaps: Vec<_> = backend.millis().windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(gaps.len(), 4);
        for (gap, most) in gaps.iter().zip([1_000, 2_000, 4_000, 4_000]) {
            assert!((most / 2..=most).contains(gap), "{gaps:?}");
        }
        firsts.push(gaps[0]);
    }
    assert!(firsts.iter().any(|&gap| gap != firsts[0]));
}

#[tokio::test(start_paused = true)]
async fn it_waits_as_long_as_the_backend_asks_or_gives_up() {
    for (asked, calls) in [(30 * SECOND, 2), (HOUR, 1), (Duration::MAX, 1)] {
        let classify = move |_: &io::Result<u64>| Outcome::Overload { retry_after: Some(asked) };
        let backend = failing();
        send(&RetryLayer::new(policy(classify).max_attempts(2)).layer(backend.clone()), 0)
            .await
            .unwrap_err();
        assert_eq!(backend.count(), calls);
        assert!(backend.times()[1..].iter().all(|at| (30 * SECOND..=33 * SECOND).contains(at)));
    }
}

#[tokio::test(start_paused = true)]
async fn it_repeats_nothing_that_is_unsafe_or_ignored_or_our_own_refusal() {
    let (retry, backend) = (RetryLayer::new(policy(DefaultClassifier::default())), failing());
    send(&retry.layer(backend.clone()), 1).await.unwrap_err();
    let ignoring = RetryLayer::new(policy(|_: &io::Result<u64>| Outcome::Ignore));
    send(&ignoring.layer(backend.clone()), 0).await.unwrap_err();
    assert_eq!(backend.count(), 2);

    // A retry would find the bucket free.
    let client = retry.layer(bucket(100).capacity(1).build().unwrap().layer(Backend::instant()));
    assert_eq!(reasons(&send_all(&client, [0, 2]).await), [None, Some(RejectReason::QueueFull)]);
}

#[tokio::test(start_paused = true)]
async fn a_ten_minute_outage_adds_at_most_a_fifth_to_the_load() {
    for gap in [ms(10), SECOND, 10 * SECOND] {
        let backend = Backend::new(|call| (ms(5), call.at < MINUTE));
        let client = RetryLayer::new(policy(DefaultClassifier::default()).max_attempts(10))
            .layer(backend.clone());
        let runtime = tokio::runtime::Handle::current().metrics();
        let in_outage = (10 * MINUTE).div_duration_f64(gap) as usize;
        for _ in 0..in_outage + in_outage / 10 {
            spawn_all(&client, [0]);
            sleep(gap).await;
            assert!(runtime.num_alive_tasks() < 200);
        }
        let retries = backend.times().iter().filter(|&&at| at >= MINUTE).count() - in_outage;
        println!("one each {gap:?}: {retries} retries for {in_outage}");
        assert!((10..=in_outage / 5).contains(&retries), "{retries} for {in_outage}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_client_can_always_retry_a_rare_failure() {
    // Each eleventh minute, the first attempt fails.
    let backend = Backend::new(|call| (Duration::ZERO, call.at.as_millis() % 660_000 != 0));
    let client = RetryLayer::new(policy(DefaultClassifier::default())).layer(backend.clone());
    let mut minutes = tokio::time::interval(MINUTE);
    for _ in 0..330 {
        minutes.tick().await;
        send(&client, 0).await.unwrap();
    }
    assert_eq!(backend.count(), 360);
}
