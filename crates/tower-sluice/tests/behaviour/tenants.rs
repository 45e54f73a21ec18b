//! Costs, keys and deadlines in the limiters.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Outcome, RejectReason, concurrency::Aimd,
    leaky_bucket::Rate,
};

use crate::{bucket::bucket, concurrency::fixed, support::*};

fn itself(request: &u64) -> u64 {
    *request
}

#[tokio::test(start_paused = true)]
async fn a_cost_occupies_that_many_slots_and_an_idle_bucket_admits_up_to_a_periods_quota() {
    let backend = Backend::instant();
    let client = bucket(100).capacity(5).cost(itself).build().unwrap().layer(backend.clone());
    let answers = send_all(&client, [101, 100, 10, u64::MAX, 0, 1]).await;
    let too_high = Some(RejectReason::CostTooHigh);
    assert_eq!(reasons(&answers), [too_high, None, None, too_high, None, None]);
    assert_eq!(backend.millis(), [0, 1_000, 1_100, 1_100]);
}

#[tokio::test(start_paused = true)]
async fn several_rates_are_charged_together_and_the_slowest_decides() {
    let backend = Backend::instant();
    let builder =
        LeakyBucketLayer::builder().rate(6_000, MINUTE).and_rate(Rate::requests(60, MINUTE));
    send_all(&builder.cost(itself).build().unwrap().layer(backend.clone()), [10, 500, 10, 10])
        .await;
    assert_eq!(backend.millis(), [0, 1_000, 6_000, 7_000]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_behind_several_rates_is_known_in_advance() {
    let builder =
        LeakyBucketLayer::builder().rate(6_000, MINUTE).and_rate(Rate::requests(60, MINUTE));
    let client =
        builder.max_wait(10 * SECOND).cost(itself).build().unwrap().layer(Backend::instant());
    assert_eq!(
        reasons(&send_all(&client, [900, 900, 1]).await),
        [None, None, Some(RejectReason::WaitTooLong)]
    );
}

#[tokio::test(start_paused = true)]
async fn settling_moves_the_next_release_and_never_earns_a_burst() {
    for (actual, expected) in [(80, [0, 800, 900]), (20, [0, 200, 300]), (0, [0, 100, 200])] {
        let (layer, backend) =
            (bucket(100).cost(itself).key(|_: &u64| "a").build().unwrap(), Backend::instant());
        let tasks = spawn_all(&layer.layer(backend.clone()), [50, 10, 10]);
        sleep(ms(100)).await;
        layer.handle().settle_for("a", 50, actual);
        answers(tasks).await;
        assert_eq!(backend.millis(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_delay_pauses_the_bucket_up_to_a_cap_and_it_resumes_evenly() {
    for (asked, resumes) in [(2 * SECOND, 2_000), (365 * DAY, 5_000), (Duration::ZERO, 100)] {
        let backend = Backend::new(|call| (Duration::ZERO, call.request != 0));
        let classify = move |result: &std::io::Result<u64>| Outcome::Overload {
            retry_after: result.is_err().then_some(asked),
        };
        let layer = bucket(10).classifier(classify).max_pause(5 * SECOND).build().unwrap();
        send_all(&layer.layer(backend.clone()), 0..4).await;
        assert_eq!(backend.millis(), [0, resumes, resumes + 100, resumes + 200]);
    }
}

#[tokio::test(start_paused = true)]
async fn neither_a_refund_nor_a_higher_rate_ends_a_pause() {
    for refunds in [true, false] {
        let classify =
            |_: &std::io::Result<u64>| Outcome::Overload { retry_after: Some(2 * SECOND) };
        let backend = Backend::instant();
        let client = bucket(10).classifier(classify).build().unwrap().layer(backend.clone());
        send(&client, 0).await.unwrap();
        match refunds {
            true => client.handle().settle(10, 0),
            false => client.handle().set_rate(1_000, SECOND).unwrap(),
        }
        send(&client, 1).await.unwrap();
        assert_eq!(backend.millis(), [0, 2_000]);
    }
}

#[tokio::test(start_paused = true)]
async fn one_key_that_queues_fifty_thousand_does_not_delay_another() {
    let (layer, start) = (bucket(10).max_wait(DAY).key(itself).build().unwrap(), Instant::now());
    let client = layer.layer(Backend::instant());
    let _flood = spawn_all(&client, vec![0; 50_001]);
    send_all(&client, [1]).await;
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert_eq!(layer.handle().snapshot_for(0).unwrap().waiting, 50_000);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_always_refused_leaves_a_healthy_one_alone() {
    let builder =
        AdaptiveConcurrencyLimitLayer::builder().algorithm(Aimd::default()).initial_concurrency(10);
    let layer = builder.queue(100, MINUTE).key(itself).build().unwrap();
    let client = layer.layer(Backend::new(|call| (ms(10), call.request == 1)));
    for _ in 0..20 {
        send_all(&client, [0, 1].repeat(20)).await;
    }
    let limit = |key| layer.handle().snapshot_for(key).unwrap().limit;
    assert!(limit(0) == 1 && limit(1) >= 20);
}

#[tokio::test(start_paused = true)]
async fn a_million_keys_stay_bounded_and_keys_with_waiters_survive() {
    let layer = bucket(1_000).max_wait(DAY).cost(|key: &u64| if *key == 0 { 1_000 } else { 1 });
    let (layer, backend) = (layer.key(itself).max_keys(500).build().unwrap(), Backend::instant());
    let client = layer.layer(backend.clone());
    let waiters = spawn_all(&client, [0; 30]);
    for key in 1..=1_000_000 {
        send(&client, key).await.unwrap();
        if key % 200 == 0 {
            sleep(ms(1)).await;
            assert!(layer.handle().key_count() <= 500);
        }
    }
    assert_eq!(reasons(&answers(waiters).await), [None; 30]);
    let times: Vec<_> =
        backend.calls().iter().filter(|call| call.request == 0).map(|call| call.at).collect();
    assert_spaced(&times, 1.0, Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn past_the_most_keys_nobody_escapes_the_limit() {
    let backend = Backend::instant();
    let layer =
        bucket(10).max_wait(DAY).key(itself).max_keys(3).key_idle_timeout(ms(0)).build().unwrap();
    let (client, mut rng, mut tasks) =
        (layer.layer(backend.clone()), fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..5_000 {
        tasks.extend(spawn_all(&client, [rng.u64(..12)]));
        sleep(ms(rng.u64(..40))).await;
    }
    answers(tasks).await;
    for key in 0..12 {
        let times: Vec<_> =
            backend.calls().iter().filter(|call| call.request == key).map(|call| call.at).collect();
        assert_spaced(&times, 10.0, ms(3));
    }
    assert!(backend.count() == 5_000 && layer.handle().key_count() <= 3);
}

#[tokio::test(start_paused = true)]
async fn idle_keys_are_evicted_and_changes_reach_present_and_future_keys() {
    let backend = Backend::taking(SECOND);
    let layer = fixed(1).queue(10, HOUR).key(itself).key_idle_timeout(MINUTE).build().unwrap();
    let client = layer.layer(backend.clone());
    send_all(&client, 0..100).await;
    layer.handle().set_bounds(3, 3).unwrap();
    layer.handle().set_queue(0, HOUR).unwrap();
    assert_eq!(send_all(&client, [0, 500].repeat(5)).await.iter().flatten().count(), 6);
    sleep(2 * MINUTE).await;
    send_all(&client, 1_000..1_040).await;
    assert_eq!(layer.handle().key_count(), 40);
}

#[tokio::test(start_paused = true)]
async fn keys_are_labels_only_when_asked() {
    for label in [false, true] {
        let recorder = recorder();
        let _local = metrics::set_default_local_recorder(&recorder);
        let layer = fixed(2)
            .queue(9, HOUR)
            .key(|key: &u64| format!("tenant-{key}"))
            .label_keys(label)
            .build()
            .unwrap();
        send_all(&layer.layer(Backend::instant()), [1, 2]).await;
        let (labels, limit) = if label { (r#",key="tenant-2""#, 2.0) } else { ("", 4.0) };
        assert_eq!(
            metric(
                &recorder,
                &format!("adaptive_concurrency_current_limit{{name=\"default\"{labels}}}")
            ),
            limit
        );
        assert_eq!(recorder.handle().render().contains("tenant"), label);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_shortens_the_wait_and_an_expired_request_is_never_sent() {
    let (expired, start) = (Some(RejectReason::DeadlineExceeded), Instant::now());
    let deadline = move |millis: &u64| Some(start + ms(*millis));
    let backend = Backend::taking(SECOND);
    let client =
        fixed(1).queue(10, HOUR).deadline(deadline).build().unwrap().layer(backend.clone());
    let mut tasks = spawn_all(&client, [0, 9_000, 8_000, 300]);
    assert_eq!(reasons(&[tasks.pop().unwrap().await.unwrap()]), [expired]);
    assert_eq!(start.elapsed(), ms(300));
    assert_eq!(reasons(&answers(tasks).await), [expired, None, None]);

    let client = bucket(1).deadline(deadline).build().unwrap().layer(backend.clone());
    assert_eq!(
        reasons(&send_all(&client, [7_000, 2_500]).await),
        [None, Some(RejectReason::WaitTooLong)]
    );
    assert_eq!(backend.requests(), [9_000, 8_000, 7_000]);
}
