//! Changing a bucket while traffic flows.

use tokio::time::sleep;
use tower::Layer;
use tower_sluice::RejectReason;

use crate::{bucket::bucket, support::*};

#[tokio::test(start_paused = true)]
async fn waiters_drain_at_a_rate_that_is_raised_lowered_or_the_same() {
    for (rate, expected) in [
        (100, [0, 100, 155, 165, 175]),
        (1, [0, 100, 650, 1_650, 2_650]),
        (10, [0, 100, 200, 300, 400]),
    ] {
        let (layer, backend) = (bucket(10).capacity(5).build().unwrap(), Backend::instant());
        let tasks = spawn_all(&layer.layer(backend.clone()), 0..5);
        sleep(ms(150)).await;
        layer.handle().set_rate(rate, SECOND).unwrap();
        answers(tasks).await;
        assert_eq!(backend.millis(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_smaller_capacity_evicts_nobody_and_applies_to_newcomers() {
    let layer = bucket(10).capacity(5).build().unwrap();
    let client = layer.layer(Backend::instant());
    let tasks = spawn_all(&client, 0..5);
    sleep(ms(10)).await;
    layer.handle().set_capacity(2).unwrap();
    let refused = send(&client, 5).await;
    assert_eq!(rejection(&refused).retry_after(), Some(ms(390)));
    assert_eq!(reasons(&answers(tasks).await), [None; 5]);
}

#[tokio::test(start_paused = true)]
async fn a_shorter_max_wait_times_newcomers_out_ahead_of_those_before_them() {
    let (layer, backend) = (bucket(100).max_wait(MINUTE).build().unwrap(), Backend::instant());
    backend.set_ready(false);
    let client = layer.layer(backend.clone());
    let patient = spawn_all(&client, 0..2);
    sleep(ms(10)).await;
    layer.handle().set_max_wait(SECOND).unwrap();
    assert_eq!(rejection(&send(&client, 2).await).reason(), RejectReason::TimedOut);
    backend.set_ready(true);
    answers(patient).await;
    assert_eq!(backend.millis(), [1_010, 1_020]);
}

#[test]
fn a_bad_change_is_an_error_and_changes_nothing() {
    let handle = bucket(10).build().unwrap().handle();
    let before = handle.snapshot();
    assert_eq!(handle.set_rate(0, SECOND).unwrap_err().setting(), "rate");
    assert_eq!(handle.set_rates([]).unwrap_err().setting(), "rate");
    assert_eq!(handle.set_capacity(0).unwrap_err().setting(), "capacity");
    assert_eq!(handle.snapshot(), before);

    let backpressure = bucket(10).backpressure().build().unwrap().handle();
    assert_eq!(backpressure.set_max_wait(SECOND).unwrap_err().setting(), "max_wait");
}

#[tokio::test(start_paused = true)]
async fn a_rate_keeps_its_own_count_when_others_come_and_go() {
    use tower_sluice::{LeakyBucketLayer, leaky_bucket::Rate};

    let (fast, hourly) = (Rate::new(1_000, SECOND), |quota| Rate::new(quota, HOUR));
    for (before, after) in
        [(vec![hourly(100)], vec![fast, hourly(100)]), (vec![fast, hourly(100)], vec![hourly(90)])]
    {
        let layer = LeakyBucketLayer::builder()
            .rate(1, SECOND)
            .burst(100)
            .strict_windows()
            .build()
            .unwrap();
        layer.handle().set_rates(before).unwrap();
        layer.acquire().cost(100).now().unwrap();
        sleep(10 * SECOND).await;
        layer.handle().set_rates(after).unwrap();
        sleep(MINUTE).await;
        assert_eq!(layer.acquire().now().unwrap_err().retry_after(), Some(HOUR - 70 * SECOND));
    }
}
