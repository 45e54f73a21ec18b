//! Back-pressure beside callers that get ready and then don't call, or that wait for something else.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tower::{Layer, Service, ServiceExt, limit::ConcurrencyLimit, load_shed::LoadShed};
use tower_sluice::{WarmupRoutingLayer, warmup::Stage};

use crate::{bucket::bucket, concurrency::fixed, support::*, warmup_routing::plan};

const RUN: Duration = Duration::from_secs(20);

/// Has each of `count` workers keep one clone, and send with it after each `pause`.
async fn run_workers(client: &impl Client, count: u64, pause: fn(&mut fastrand::Rng) -> Duration) {
    let work = |seed| {
        let (mut client, mut rng) = (client.clone(), fastrand::Rng::with_seed(seed));
        tokio::spawn(timeout(RUN, async move {
            loop {
                sleep(pause(&mut rng)).await;
                let Ok(ready) = client.ready().await else { return };
                let response = ready.call(seed);
                drop(response.await);
            }
        }))
    };
    futures_util::future::join_all((0..count).map(work)).await;
}

fn per_second(backend: &Backend) -> f64 {
    backend.count() as f64 / RUN.as_secs_f64()
}

#[tokio::test(start_paused = true)]
async fn requests_that_go_dedicated_take_nothing_from_the_rate_of_shared() {
    let (shared, dedicated) = (Backend::taking(ms(100)), Backend::taking(ms(100)));
    let warmup = WarmupRoutingLayer::builder().plan(plan([Stage::per_hour(100_000)])).seed(1);
    let limits = (bucket(200).backpressure().build().unwrap(), fixed(50).build().unwrap());
    let client =
        warmup.dedicated(dedicated.clone()).build().unwrap().layer(limits.layer(shared.clone()));
    run_workers(&client, 100, |_| Duration::ZERO).await;
    assert!(
        per_second(&shared) >= 198.0 && per_second(&dedicated) >= 20.0,
        "{}",
        per_second(&shared)
    );
    assert_spaced(&shared.times(), 200.0, ms(3));
}

#[tokio::test(start_paused = true)]
async fn load_shed_passes_as_much_with_kept_clones_as_with_new_ones() {
    type Pause = fn(&mut fastrand::Rng) -> Duration;
    // 200 senders offer a fifth of the rate, and then five times the rate.
    let (light, heavy): (Pause, Pause) = (|rng| ms(rng.u64(1..2_000)), |rng| ms(rng.u64(1..80)));
    for (pause, share) in [(light, 0.97), (heavy, 0.9)] {
        let shed = |backend: &Backend| {
            LoadShed::new(bucket(1_000).backpressure().build().unwrap().layer(backend.clone()))
        };
        let (kept, new) = (Backend::instant(), Backend::instant());
        run_workers(&shed(&kept), 200, pause).await;
        let fresh = shed(&new);
        run_workers(&tower::service_fn(move |it| fresh.clone().oneshot(it)), 200, pause).await;
        assert!(
            per_second(&kept) >= share * per_second(&new),
            "{} of {}",
            kept.count(),
            new.count()
        );
        assert_spaced(&kept.times(), 1_000.0, ms(3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_slow_to_answer_is_overtaken_only_for_a_while() {
    let backend = Backend::taking(ms(1));
    let client = fixed(1).build().unwrap().layer(backend.clone());
    let mut slow = tokio_test::task::spawn(send(&client, 9));
    for tick in 0..200 {
        let _newcomer = spawn_all(&LoadShed::new(client.clone()), [0]);
        tokio::task::yield_now().await;
        if tick % 10 == 0 && slow.poll().is_ready() {
            assert!(backend.count() > 10, "the slot stood empty");
            return;
        }
        sleep(ms(1)).await;
    }
    panic!("it starved");
}

#[tokio::test(start_paused = true)]
async fn a_slow_backend_leaves_the_rest_of_a_shared_rate_to_a_fast_one() {
    async fn test(layer: impl Layer<ConcurrencyLimit<Backend>, Service: Client>) {
        let (fast, slow) = (Backend::instant(), Backend::taking(ms(10)));
        let clients = [(&fast, 1_000), (&slow, 1)]
            .map(|(backend, limit)| layer.layer(ConcurrencyLimit::new(backend.clone(), limit)));
        let workers = clients.each_ref().map(|client| run_workers(client, 20, |_| Duration::ZERO));
        futures_util::future::join_all(workers).await;
        let rates = (per_second(&fast), per_second(&slow));
        assert!(rates.0 >= 890.0 && rates.1 >= 85.0 && rates.0 + rates.1 <= 1_001.0, "{rates:?}");
    }
    test(bucket(1_000).backpressure().build().unwrap()).await;
    test(bucket(1_000).build().unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn two_limiters_that_are_nested_in_opposite_orders_both_move() {
    let (rate, limit) = (bucket(100).backpressure().build().unwrap(), fixed(1).build().unwrap());
    let (first, second) = (Backend::taking(ms(10)), Backend::taking(ms(10)));
    let clients = (rate.layer(limit.layer(first.clone())), limit.layer(rate.layer(second.clone())));
    let no_pause = |_: &mut fastrand::Rng| Duration::ZERO;
    tokio::join!(run_workers(&clients.0, 1, no_pause), run_workers(&clients.1, 1, no_pause));
    let rates = (per_second(&first), per_second(&second));
    assert!(rates.0 >= 45.0 && rates.1 >= 45.0, "{rates:?}");
}

#[tokio::test(start_paused = true)]
async fn calls_over_the_limit_are_counted_and_warned_of_once() {
    let (recorder, logs) = (recorder(), Logs::capture());
    let _local = metrics::set_default_local_recorder(&recorder);
    let backend = Backend::taking(SECOND);
    let client = fixed(2).build().unwrap().layer(backend.clone());
    let workers = futures_util::future::try_join_all(
        vec![client; 100].into_iter().map(ServiceExt::ready_oneshot),
    );
    let _in_flight: Vec<_> = workers.await.unwrap().iter_mut().rev().map(|it| it.call(0)).collect();
    assert_eq!(backend.peak(), 100);
    assert_eq!(metric(&recorder, r#"adaptive_concurrency_over_limit_total{name="default"}"#), 98.0);
    assert_eq!(logs.lines_with("take the work before `ready()`").len(), 1);
}
