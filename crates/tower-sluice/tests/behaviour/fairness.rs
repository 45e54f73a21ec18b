//! Tenants and priorities under one limit, and the order for overload.

use std::time::Duration;

use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};
use tower::Layer;
use tower_sluice::{LeakyBucketLayer, Priority, RejectReason};

use crate::{bucket::bucket, concurrency::fixed, support::*};

/// A request is its tenant's number, plus these.
const HIGH: u64 = 1 << 32;
const LOW: u64 = 1 << 33;
const EXEMPT: u64 = 1 << 34;
const QUIET: u64 = 999_999;

fn tenant(request: &u64) -> u32 {
    *request as u32
}

fn priority(request: &u64) -> Priority {
    match request {
        _ if request & HIGH != 0 => Priority::High,
        _ if request & LOW != 0 => Priority::Low,
        _ => Priority::Normal,
    }
}

/// How long each request took, or why it was refused.
type Results = Vec<Result<Duration, RejectReason>>;

/// Sends `request` at random times, `per_second` on average, whatever comes back.
fn offer(
    client: &impl Client,
    request: u64,
    per_second: f64,
    span: Duration,
) -> JoinHandle<Results> {
    let (client, mut rng) = (client.clone(), fastrand::Rng::with_seed(request));
    tokio::spawn(async move {
        let (mut time, end, mut calls) = (Instant::now(), Instant::now() + span, Vec::new());
        while time < end {
            sleep_until(time).await;
            let (start, call) = (Instant::now(), send(&client, request));
            calls.push(tokio::spawn(async move {
                let answer = call.await;
                if answer.is_ok() { Ok(start.elapsed()) } else { Err(rejection(&answer).reason()) }
            }));
            time += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / per_second);
        }
        futures_util::future::join_all(calls).await.into_iter().map(Result::unwrap).collect()
    })
}

/// The longest of 20 calls that are made one at a time, once the floods have filled the queue.
async fn longest_call(client: &impl Client, request: u64) -> Duration {
    let mut longest = Duration::ZERO;
    sleep(3 * SECOND).await;
    for _ in 0..20 {
        let start = Instant::now();
        send(client, request).await.unwrap();
        longest = longest.max(start.elapsed());
        sleep(ms(37)).await;
    }
    longest
}

fn flood(client: &impl Client, tenants: u64) {
    let per_second = 400.0 / tenants as f64 + 10.0;
    (0..tenants).for_each(|tenant| _ = offer(client, tenant, per_second, 30 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn a_quiet_tenant_is_never_refused_and_waits_one_turn_of_each_flood() {
    for floods in [1, 4, 90] {
        let rate = bucket(100).max_wait(SECOND).fair_by(tenant).build().unwrap();
        let client = rate.layer(Backend::instant());
        flood(&client, floods);
        assert!(longest_call(&client, QUIET).await <= ms(10 * (floods + 1)), "{floods}");

        let limit = fixed(1).queue(100, MINUTE).fair_by(tenant).build().unwrap();
        let client = limit.layer(Backend::taking(ms(10)));
        flood(&client, floods);
        assert!(longest_call(&client, QUIET).await <= ms(10 * (floods + 2)), "{floods}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stack_is_fair_in_all_its_queues_whichever_layer_reads_the_tenant() {
    let limit = fixed(1).queue(100, MINUTE).fair_by(tenant).build().unwrap();
    let rate = bucket(1_000).capacity(100).max_wait(MINUTE);
    let client = rate.build().unwrap().and(limit).layer(Backend::taking(ms(10)));
    flood(&client, 4);
    // One of each flood, the one that holds the rate's turn, the one in flight, and its own.
    assert!(longest_call(&client, QUIET).await <= ms(70));
}

#[tokio::test(start_paused = true)]
async fn shares_of_cost_follow_the_weights_as_they_change() {
    let cost = |request: &u64| [1, 7, 40][*request as usize];
    let builder = bucket(1_000).cost(cost).fair_by(tenant);
    let layer =
        builder.max_wait(SECOND).tenant_weight(1, 2.0).tenant_weight(2, 5.0).build().unwrap();
    let backend = Backend::instant();
    let client = layer.layer(backend.clone());
    (0..3).for_each(|it| _ = offer(&client, it, 1_500.0 / cost(&it) as f64, 40 * SECOND));
    for weights in [[1.0, 2.0, 5.0], [0.5, 2.0, 1.0]] {
        (0..3).for_each(|it| layer.handle().set_tenant_weight(it, weights[it]).unwrap());
        let before = backend.count();
        sleep(20 * SECOND).await;
        let sent = &backend.requests()[before..];
        for (tenant, weight) in (0..).zip(weights) {
            let got = sent.iter().filter(|&&it| it == tenant).map(cost).sum::<u64>() as f64;
            let share = 20_000.0 * weight / weights.iter().sum::<f64>();
            assert!((got / share - 1.0).abs() < 0.05, "{tenant} got {got} of {share}");
        }
    }
    assert_eq!([0, 2, 3].map(|it| layer.handle().tenant_weight(it)), [0.5, 1.0, 1.0]);
}

#[test]
fn a_weight_out_of_range_and_lifo_without_a_queue_are_errors() {
    for weight in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        let error = bucket(100).tenant_weight("acme", weight).build().unwrap_err();
        assert!(error.setting() == "tenant_weights" && error.to_string().contains("acme"));
    }
    let error = bucket(100).adaptive_lifo().backpressure().build().unwrap_err();
    assert_eq!(error.setting(), "adaptive_lifo");
    assert!(fixed(1).build().unwrap().handle().set_adaptive_lifo(true).is_err());
}

#[tokio::test(start_paused = true)]
async fn a_lone_tenant_gets_everything_and_one_that_was_idle_has_no_credit() {
    let backend = Backend::instant();
    let client = bucket(100).fair_by(tenant).build().unwrap().layer(backend.clone());
    send(&client, 1).await.unwrap();
    let first = spawn_all(&client, [0; 110]);
    sleep(ms(1_005)).await;
    answers(spawn_all(&client, [1; 10])).await;
    answers(first).await;
    assert_eq!(backend.millis(), (0..=120).map(|slot| slot * 10).collect::<Vec<_>>());
    assert_eq!(backend.requests()[101..], [0, 1].repeat(10));
}

#[tokio::test(start_paused = true)]
async fn high_beside_a_threefold_flood_of_low_waits_only_for_the_next_slot() {
    let client = bucket(100).max_wait(SECOND).priority(priority).build().unwrap();
    let client = client.layer(Backend::instant());
    offer(&client, LOW, 300.0, 10 * SECOND);
    assert!(longest_call(&client, HIGH).await <= ms(10));

    let client = fixed(1).queue(50, SECOND).priority(priority).build().unwrap();
    let client = client.layer(Backend::taking(ms(10)));
    offer(&client, LOW, 300.0, 10 * SECOND);
    assert!(longest_call(&client, HIGH).await <= ms(10 + 10));
}

#[tokio::test(start_paused = true)]
async fn in_a_stack_a_keys_urgent_request_is_not_stuck_behind_its_own_starved_one() {
    let per_key = bucket(1_000).key(tenant).build().unwrap();
    let limit = fixed(1).queue(1_000, MINUTE).priority(priority).build().unwrap();
    let client = per_key.and(limit).layer(Backend::taking(ms(10)));
    flood(&client, 4);
    sleep(SECOND).await;
    let starved = tokio::spawn(send(&client, QUIET | LOW));
    assert!(longest_call(&client, QUIET | HIGH).await <= ms(10 + 10));
    assert!(!starved.is_finished());
}

#[tokio::test(start_paused = true)]
async fn requests_that_wait_for_a_slow_backend_of_a_shared_bucket_keep_their_priorities() {
    let rate = bucket(100).priority(priority).max_wait(MINUTE).build().unwrap();
    let slow = rate.layer(tower::limit::ConcurrencyLimit::new(Backend::taking(ms(100)), 1));
    offer(&rate.layer(Backend::instant()), 0, 20.0, 20 * SECOND);
    offer(&slow, LOW, 30.0, 20 * SECOND);
    assert!(longest_call(&slow, HIGH).await <= ms(3 * 100));
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_drops_the_newest_of_the_heaviest_tenant_in_the_lowest_band() {
    let layer = fixed(1).queue(6, HOUR).fair_by(tenant).priority(priority).build().unwrap();
    let client = layer.layer(Backend::taking(SECOND));
    let waiting = [0, 1, 1, 1, 2 | LOW, 3 | LOW, 3 | LOW];
    let reasons_after = async |newcomers: &[u64]| {
        let all = reasons(&send_all(&client, waiting.iter().chain(newcomers).copied()).await);
        (0..).zip(all).filter_map(|(index, reason)| Some((index, reason?))).collect::<Vec<_>>()
    };
    let (displaced, full) = (RejectReason::Displaced, RejectReason::QueueFull);
    assert_eq!(reasons_after(&[1]).await, [(6, displaced)]);
    assert_eq!(reasons_after(&[4 | LOW]).await, [(6, displaced)]);
    assert_eq!(reasons_after(&[2 | LOW]).await, [(7, full)]);
    assert_eq!(reasons_after(&[4, 5, 6, 7]).await, [3, 4, 5, 6].map(|it| (it, displaced)));
}

#[tokio::test(start_paused = true)]
async fn early_refusals_and_retry_after_count_only_those_who_are_ahead() {
    let layer = bucket(100).capacity(10_000).max_wait(10 * SECOND).build().unwrap();
    let acquire = |tenant: u32| layer.acquire().tenant(tenant);
    for (tenant, count) in [(0, 800), (1, 10), (2, 100)] {
        (0..count).for_each(|_| _ = tokio::spawn(acquire(tenant)));
    }
    sleep(ms(5)).await;
    let wait = |asking: tower_sluice::Acquire| asking.now().unwrap_err().retry_after().unwrap();
    assert_eq!(wait(acquire(0).priority(Priority::High)), ms(5));
    assert_eq!(wait(acquire(3)), ms(5 + 3 * 10));
    assert_eq!(wait(acquire(1)), ms(5 + (11 + 10 + 11) * 10));
    assert_eq!(wait(acquire(3).priority(Priority::Low)), ms(5 + 909 * 10));

    let soon = Instant::now() + ms(100);
    let refused = acquire(1).deadline(soon).await.unwrap_err();
    assert_eq!(
        (refused.reason(), refused.retry_after()),
        (RejectReason::WaitTooLong, Some(ms(225)))
    );
    assert!(acquire(3).deadline(soon).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_permit_with_a_priority_passes_services_that_already_wait_in_back_pressure() {
    let (layer, backend) = (fixed(1).build().unwrap(), Backend::taking(SECOND));
    let calls = spawn_all(&layer.layer(backend.clone()), 0..4);
    sleep(ms(1)).await;
    drop(layer.acquire().priority(Priority::Critical).await.unwrap());
    assert_eq!(backend.count(), 1);
    answers(calls).await;
    assert_eq!(backend.requests(), [0, 1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn adaptive_lifo_keeps_goodput_and_short_waits_at_twice_the_capacity() {
    async fn check(client: impl Client, service_time: Duration) {
        let results = offer(&client, 0, 200.0, MINUTE).await.unwrap();
        let mut waits: Vec<_> = results.iter().flatten().map(|&it| it - service_time).collect();
        waits.sort();
        assert!(waits.len() >= 5_700, "{} of 6,000 were served", waits.len());
        assert!(waits[waits.len() / 2] < ms(100), "the median is {:?}", waits[waits.len() / 2]);
        assert!(results.contains(&Err(RejectReason::Displaced)));
    }
    let rate = bucket(100).max_wait(SECOND).adaptive_lifo().build().unwrap();
    check(rate.layer(Backend::instant()), Duration::ZERO).await;
    let limit = fixed(5).queue(1_000, SECOND).adaptive_lifo().build().unwrap();
    check(limit.layer(Backend::taking(ms(50))), ms(50)).await;
}

#[tokio::test(start_paused = true)]
async fn adaptive_lifo_is_fifo_under_light_load_and_for_a_tenant_that_does_not_flood() {
    let layer =
        bucket(100).max_wait(SECOND).adaptive_lifo().fair_by(|it: &u64| it.min(&1).to_owned());
    let backend = Backend::instant();
    let client = layer.build().unwrap().layer(backend.clone());
    assert_eq!(reasons(&send_all(&client, 1..=90).await), [None; 90]);
    offer(&client, 0, 300.0, 10 * SECOND);
    sleep(5 * SECOND).await;
    assert_eq!(reasons(&send_all(&client, 91..=120).await), [None; 30]);
    assert!(backend.requests().into_iter().filter(|&it| it > 0).eq(1..=120));
}

#[tokio::test(start_paused = true)]
async fn an_exempt_request_passes_a_full_limit_and_is_not_charged() {
    let is_exempt = |request: &u64| request & EXEMPT != 0;
    let backend = Backend::taking(SECOND);
    let rate = LeakyBucketLayer::builder().rate(1, 2 * SECOND).exempt(is_exempt).build().unwrap();
    let limit = fixed(1).queue(1, MINUTE).exempt(is_exempt).build().unwrap();
    let requests = [0, 1, EXEMPT, EXEMPT];
    send_all(&limit.layer(backend.clone()), requests).await;
    send_all(&rate.layer(backend.clone()), requests).await;
    sleep(SECOND).await;
    send_all(&rate.and(limit.clone()).layer(backend.clone()), requests).await;
    let seconds: Vec<_> = backend.times().iter().map(Duration::as_secs).collect();
    assert_eq!(seconds, [0, 0, 0, 1, 2, 2, 2, 4, 6, 6, 6, 8]);

    backend.set_ready(false);
    let waiting = tokio::spawn(send(&limit.layer(backend.clone()), EXEMPT));
    sleep(HOUR).await;
    assert_eq!((waiting.is_finished(), limit.handle().snapshot().waiting), (false, 0));
    backend.set_ready(true);
    assert!(waiting.await.unwrap().is_ok());
    assert_eq!(limit.handle().snapshot().in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn metrics_are_by_priority_and_by_tenant_only_if_asked() {
    for (is_asked, label) in [(false, ""), (true, r#"sluice_tenant="7","#)] {
        let recorder = recorder();
        let _local = metrics::set_default_local_recorder(&recorder);
        let builder = bucket(100).capacity(3).fair_by(tenant).priority(priority);
        let layer = builder.label_tenants(is_asked).build().unwrap();
        let calls = spawn_all(&layer.layer(Backend::instant()), [7, 7 | LOW, 7 | LOW, 7 | HIGH]);
        sleep(ms(1)).await;
        let value = |name: &str, labels: &str| {
            metric(&recorder, &format!("leaky_bucket_class_{name}{{name=\"default\",{labels}}}"))
        };
        let (low, high) = (r#"sluice_priority="low""#, r#"sluice_priority="high""#);
        assert_eq!([value("queue_depth", low), value("queue_depth", high)], [1.0, 1.0]);
        assert_eq!(layer.handle().snapshot().waiting_with(Priority::High), 1);
        answers(calls).await;
        assert_eq!(value("queue_depth", low), 0.0);
        assert_eq!(value("released_total", &format!("{label}{high}")), 1.0);
        assert_eq!(value("wait_seconds_sum", &format!("{label}{low}")), 0.02);
        assert_eq!(value("rejected_total", &format!("{label}{low},reason=\"displaced\"")), 1.0);
        assert_eq!(recorder.handle().render().contains("sluice_tenant"), is_asked);
    }
}
