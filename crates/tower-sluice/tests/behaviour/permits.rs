//! Both limiters without tower.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use tokio::time::{Instant, sleep, timeout};
use tower::Layer;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, Outcome, Permit, RejectReason};

use crate::{
    bucket::bucket,
    concurrency::{fixed, steered_by},
    support::*,
};

#[tokio::test(start_paused = true)]
async fn permits_and_services_share_one_limit_and_one_order_in_both_modes() {
    macro_rules! test {
        ($layer:expr) => {
            let (layer, backend, start) = ($layer, Backend::taking(SECOND), Instant::now());
            let client = layer.layer(backend.clone());
            let first = spawn_all(&client, [0]);
            let permit = tokio::spawn(layer.acquire());
            let second = spawn_all(&client, [1]);
            let permit: Permit = permit.await.unwrap().unwrap();
            assert_eq!(start.elapsed(), SECOND);
            sleep(SECOND).await;
            drop(permit);
            answers(first.into_iter().chain(second).collect()).await;
            assert_eq!(backend.millis(), [0, 2_000]);
        };
    }
    test!(fixed(1).build().unwrap());
    test!(fixed(1).queue(9, HOUR).build().unwrap());
    test!(bucket(1).build().unwrap());
    test!(bucket(1).backpressure().build().unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_permit_is_not_taken_back_by_time_or_by_a_cut() {
    let (limit, start) = (fixed(2).build().unwrap(), Instant::now());
    let held = [limit.acquire().await.unwrap(), limit.acquire().await.unwrap()];
    limit.handle().set_bounds(1, 1).unwrap();
    tokio::spawn(async move {
        for permit in held {
            sleep(HOUR).await;
            permit.finish(Outcome::Success);
        }
    });
    limit.acquire().await.unwrap();
    assert_eq!(start.elapsed(), 2 * HOUR);
}

#[tokio::test(start_paused = true)]
async fn a_key_and_a_cost_reach_the_same_bucket_as_a_requests() {
    let (layer, backend) = (bucket(10).key(|key: &u64| *key).build().unwrap(), Backend::instant());
    layer.acquire().key("7").cost(5).await.unwrap();
    send_all(&layer.layer(backend.clone()), [7, 8]).await;
    assert_eq!((backend.requests(), backend.millis()), (vec![8, 7], vec![0, 500]));
    let refused = layer.acquire().cost(11).await.unwrap_err();
    assert_eq!(refused.reason(), RejectReason::CostTooHigh);
}

#[tokio::test(start_paused = true)]
async fn a_queue_refuses_permits_as_it_does_requests() {
    let limit = fixed(1).queue(1, SECOND).build().unwrap();
    let results = join_all([(); 3].map(|()| limit.acquire())).await;
    let reasons: Vec<_> =
        results.iter().map(|it| it.as_ref().err().map(|it| it.reason())).collect();
    assert_eq!(reasons, [None, Some(RejectReason::TimedOut), Some(RejectReason::QueueFull)]);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_holds_in_back_pressure_mode_too() {
    let (limit, start) = (fixed(1).build().unwrap(), Instant::now());
    let late = limit.acquire().deadline(start).await.unwrap_err();
    let _held = limit.acquire().await.unwrap();
    let expired = limit.acquire().deadline(start + SECOND).await.unwrap_err();
    assert_eq!([late.reason(), expired.reason()], [RejectReason::DeadlineExceeded; 2]);

    let rate = bucket(1).backpressure().build().unwrap();
    rate.acquire().await.unwrap();
    let hopeless = rate.acquire().deadline(Instant::now() + ms(400)).await.unwrap_err();
    assert_eq!(
        (hopeless.reason(), hopeless.retry_after()),
        (RejectReason::WaitTooLong, Some(ms(600)))
    );
    assert_eq!(start.elapsed(), SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_acquire_costs_nothing_even_when_its_turn_has_come() {
    let (rate, start) = (bucket(1).build().unwrap(), Instant::now());
    rate.acquire().await.unwrap();
    timeout(ms(10), rate.acquire()).await.unwrap_err();
    let mut woken = rate.acquire();
    assert!((&mut woken).now_or_never().is_none());
    let next = tokio::spawn(rate.acquire());
    sleep(SECOND).await;
    drop(woken);
    next.await.unwrap().unwrap();
    assert_eq!((start.elapsed(), rate.handle().snapshot().waiting), (ms(1_010), 0));
}

#[tokio::test(start_paused = true)]
async fn now_never_waits_and_never_passes_a_waiter() {
    let rate = bucket(2).build().unwrap();
    rate.acquire().now().unwrap();
    let waiter = tokio::spawn(rate.acquire());
    sleep(ms(100)).await;
    let refused = rate.acquire().now().unwrap_err();
    assert!(refused.is_rate_limit() && refused.retry_after() == Some(ms(900)));
    waiter.await.unwrap().unwrap();

    let limit = fixed(1).build().unwrap();
    let held = limit.acquire().now().unwrap();
    let mut waiter = limit.acquire();
    assert!((&mut waiter).now_or_never().is_none());
    drop(held);
    assert_eq!(limit.acquire().now().unwrap_err().reason(), RejectReason::WaitTooLong);
    waiter.await.unwrap();
}

#[test]
fn now_works_outside_a_runtime() {
    let limit = fixed(1).build().unwrap();
    let held = limit.acquire().key("a").now();
    assert!(held.is_ok() && limit.acquire().key("a").now().is_err());
}

#[tokio::test(start_paused = true)]
async fn settling_corrects_the_cost_and_a_retry_delay_pauses_only_that_key() {
    let (rate, start) = (bucket(100).build().unwrap(), Instant::now());
    let mut permit = rate.acquire().key("a").cost(50).await.unwrap();
    permit.settle(90);
    permit.settle(20);
    let permit = rate.acquire().key("a").await.unwrap();
    assert_eq!(start.elapsed(), ms(200));
    permit.finish(Outcome::Overload { retry_after: Some(SECOND) });
    rate.acquire().key("b").now().unwrap();
    assert_eq!(rate.handle().snapshot_for("a").unwrap().paused_for, SECOND);
}

#[tokio::test(start_paused = true)]
async fn the_algorithm_hears_how_each_permit_ended() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let limit = steered_by(move |it, _| log.lock().unwrap().push((it.rtt, it.outcome)));
    let limit = limit.build().unwrap();
    let work = async |result: io::Result<u8>| {
        sleep(ms(30)).await;
        result
    };
    assert_eq!(limit.acquire().run(work(Ok(1))).await.unwrap().unwrap(), 1);
    limit.acquire().run(work(Err(io::Error::other("busy")))).await.unwrap().unwrap_err();
    let lenient = |_: &io::Result<u8>| Outcome::Ignore;
    limit.acquire().classifier(lenient).run(work(Ok(1))).await.unwrap().unwrap();
    timeout(ms(5), limit.acquire().run(work(Ok(1)))).await.unwrap_err();
    limit.acquire().await.unwrap().finish(Outcome::OVERLOAD);
    drop(limit.acquire().await);
    assert_eq!(
        *seen.lock().unwrap(),
        [
            (ms(30), Some(Outcome::Success)),
            (ms(30), Some(Outcome::OVERLOAD)),
            (ms(30), Some(Outcome::Ignore)),
            (ms(5), None),
            (Duration::ZERO, Some(Outcome::OVERLOAD)),
            (Duration::ZERO, Some(Outcome::Success)),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn permits_that_are_only_held_as_guards_do_not_starve_a_healthy_backend() {
    let (limit, start) =
        (AdaptiveConcurrencyLimitLayer::builder().build().unwrap(), Instant::now());
    let worker = async |_| {
        for _ in 0..100 {
            let _permit = limit.acquire().await.unwrap();
            sleep(ms(100)).await;
        }
    };
    join_all((0..20).map(worker)).await;
    assert!(start.elapsed() <= 12 * SECOND, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_ready_and_idle_does_not_refuse_permits_for_good() {
    use tower::ServiceExt;

    let limit = fixed(1).build().unwrap();
    let mut idle = limit.layer(Backend::instant());
    idle.ready().await.unwrap();
    assert!(limit.acquire().now().is_err());
    sleep(SECOND).await;
    limit.acquire().now().unwrap();
}
