//! Real threads and real time. These assert counts and order, never speed.

use std::{future::poll_fn, pin::pin, time::Duration};

use tokio::time::{sleep, timeout};
use tower::{Layer, Service, ServiceExt};
use tower_sluice::{
    LeakyBucketLayer, WarmupRoutingLayer,
    concurrency::Handle,
    warmup::{Controller, Gains, Plan, Stage},
};

use crate::{bucket::bucket, concurrency::fixed, support::*};

/// So long that a thread which the system suspends doesn't lose its turn.
const PATIENCE: Duration = HOUR;

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_thousand_clones_with_cancellations_and_a_shrinking_limit_keep_the_bound() {
    async fn test(client: impl Client, backend: Backend, handle: Handle) {
        let storm = async || {
            let tasks = (0..1_000).map(|seed| {
                let (client, mut rng) = (client.clone(), fastrand::Rng::with_seed(seed));
                tokio::spawn(async move {
                    for _ in 0..3 {
                        let _ = timeout(ms(rng.u64(0..20)), send(&client, rng.u64(0..3))).await;
                    }
                    let (mut last, mut polls) = (pin!(send(&client, 0)), 0);
                    let counted = poll_fn(|cx| {
                        polls += 1;
                        last.as_mut().poll(cx)
                    });
                    let answer = counted.await;
                    assert!(polls < 100, "it spins");
                    answer
                })
            });
            assert!(answers(tasks.collect()).await.iter().all(Result::is_ok));
        };
        let shrink = async {
            for limit in (4..32).rev() {
                sleep(ms(1)).await;
                handle.set_bounds(limit, limit).unwrap();
            }
        };
        tokio::join!(storm(), shrink);
        let before = backend.count();
        storm().await;
        assert!(backend.peak() <= 32);
        assert!(backend.calls()[before..].iter().all(|call| call.in_flight <= 4));
        assert_eq!((handle.snapshot().in_flight, handle.snapshot().waiting), (0, 0));
    }

    let backend = || Backend::new(|call| (ms(call.request), true));
    let (layer, inner) = (fixed(32).grace(PATIENCE).build().unwrap(), backend());
    test(layer.layer(inner.clone()), inner, layer.handle()).await;
    let (layer, inner) = (fixed(32).queue(2_000, PATIENCE).build().unwrap(), backend());
    test(layer.layer(inner.clone()), inner, layer.handle()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racing_threads_get_no_extra_credit() {
    // No slot ends during the test, so however slow the machine, each key has exactly one.
    let builder = LeakyBucketLayer::builder().rate(1, DAY).capacity(1).key(|key: &u64| *key);
    let backend = Backend::instant();
    let client = builder.build().unwrap().layer(backend.clone());
    let racers = (0..8).map(|_| {
        let client = client.clone();
        tokio::spawn(async move {
            for key in 0..5_000 {
                let _ = send(&client, key).await;
            }
        })
    });
    futures_util::future::try_join_all(racers).await.unwrap();
    let mut sent = backend.requests();
    sent.sort_unstable();
    assert_eq!(sent, Vec::from_iter(0..5_000));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn stacks_and_permits_on_many_threads_keep_a_shared_limit_and_end_empty() {
    let (limit, backend) =
        (fixed(3).build().unwrap(), Backend::new(|call| (ms(call.request % 2), true)));
    let overall = bucket(50_000).max_wait(PATIENCE).build().unwrap();
    let per_key = bucket(20_000).max_wait(PATIENCE).key(|key: &u64| *key % 5).build().unwrap();
    let one_way = per_key.clone().and(overall.clone()).and(limit.clone()).layer(backend.clone());
    let other_way = limit.clone().and(overall.clone()).and(per_key).layer(backend.clone());
    let tasks = (0..200).map(|seed| {
        let (mut rng, limit, backend) =
            (fastrand::Rng::with_seed(seed), limit.clone(), backend.clone());
        let (one_way, other_way) = (one_way.clone(), other_way.clone());
        tokio::spawn(async move {
            for _ in 0..5 {
                let _ = timeout(ms(rng.u64(0..5)), send(&one_way, rng.u64(..))).await;
                send(&other_way, rng.u64(..)).await?;
            }
            Ok(limit.acquire().run(backend.oneshot(1)).await??)
        })
    });
    assert!(answers(tasks.collect()).await.iter().all(Result::is_ok));
    assert!(backend.peak() <= 3 && backend.count() >= 1_200);
    let snapshot = limit.handle().snapshot();
    assert_eq!(
        (snapshot.in_flight, snapshot.waiting, overall.handle().snapshot().waiting),
        (0, 0, 0)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn waiters_on_many_threads_leave_in_strict_order() {
    let backend = Backend::instant();
    backend.set_ready(false);
    let layer = bucket(200_000).max_wait(PATIENCE).grace(PATIENCE).build().unwrap();
    let mut client = layer.layer(backend.clone());
    let mut tasks = Vec::new();
    for request in 0..5_000 {
        tasks.push(tokio::spawn(client.ready().await.unwrap().call(request)));
    }
    backend.set_ready(true);
    answers(tasks).await;
    assert_eq!(backend.requests(), Vec::from_iter(0..5_000));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_controller_exceeds_the_cap_on_many_threads() {
    let wide_open = Controller::classic(Gains::new(0.0, 0.0, 0.0, 100.0), HOUR);
    for (controller, at_least) in [(wide_open, 1_000), (Controller::default(), 1)] {
        let (dedicated, shared) = (Backend::instant(), Backend::instant());
        let builder =
            WarmupRoutingLayer::builder().controller(controller).dedicated(dedicated.clone());
        let layer = builder.plan(Plan::new([Stage::per_day(1_000)]).unwrap()).build().unwrap();
        send_all(&layer.layer(shared.clone()), 0..20_000).await;
        assert!((at_least..=1_000).contains(&dedicated.count()));
        assert_eq!(dedicated.count() + shared.count(), 20_000);
    }
}
