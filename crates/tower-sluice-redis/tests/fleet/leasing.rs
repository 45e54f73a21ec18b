//! What a fleet's bucket leases, and for whom.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{
    Classify, LeakyBucketLayer, Outcome, Quota, Unit, WarmupRoutingLayer,
    leaky_bucket::{Builder, Rate},
    warmup::{Plan, Stage},
};

use crate::server::*;

fn node(redis: &Redis, quota: u64, period: Duration) -> Builder {
    let builder =
        LeakyBucketLayer::builder().rate(quota, period).max_wait(5 * SECOND).capacity(100);
    builder.slot_source(redis.fleet().bucket("api"))
}

/// How far ahead the timeline is taken.
fn backlog(redis: &Redis) -> Duration {
    let (seconds, micros): (u64, u64) = redis.command("TIME");
    let free_at: u64 = redis.command("HGET sluice:v1:bucket:api free_at");
    Duration::from_micros(free_at.saturating_sub(seconds * 1_000_000 + micros))
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_slot_is_leased_for_a_waiter_who_will_have_gone() {
    let redis = Redis::start().await;
    let nodes: Vec<_> = (0..30).map(|_| node(&redis, 1, HOUR).build().unwrap()).collect();
    let permits = join_all(nodes.iter().map(|node| node.acquire().into_future())).await;
    assert_eq!(permits.iter().filter(|permit| permit.is_ok()).count(), 1);
    assert!(backlog(&redis) <= HOUR);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_burst_is_shared_and_one_beside_other_rates_is_an_error() {
    let redis = Redis::start().await;
    let nodes = [(); 3].map(|()| node(&redis, 1, HOUR).burst(7).build().unwrap());
    let permits =
        join_all(nodes.iter().cycle().take(15).map(|node| node.acquire().into_future())).await;
    assert_eq!(permits.iter().filter(|permit| permit.is_ok()).count(), 7);

    let refusal = |builder: Builder| builder.build().unwrap_err().to_string();
    assert!(
        refusal(node(&redis, 1, SECOND).and_rate(Rate::new(9, HOUR)).burst(2))
            .contains("beside other rates")
    );
    assert!(refusal(node(&redis, 1, SECOND).strict_windows()).contains("strict windows"));
    assert!(
        refusal(node(&redis, 1, SECOND).and_rate(Rate::input(9, HOUR))).contains("input or output")
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_a_permit_gives_back_goes_to_another_node() {
    let redis = Redis::start().await;
    let [first, second] = [(); 2].map(|()| node(&redis, 1_000, HOUR).build().unwrap());
    let mut permit = first.acquire().cost(1_000).await.unwrap();
    assert!(second.acquire().await.is_err());
    permit.settle(0);
    eventually("it was served", async || second.acquire().await.is_ok()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn keys_have_their_own_rates_and_a_handle_changes_one_alone() {
    let redis = Redis::start().await;
    let rates = |key: &str| (key == "fast").then(|| vec![Rate::new(1_000, SECOND)]);
    let nodes = [(); 2].map(|()| node(&redis, 1, HOUR).rates_for(rates).build().unwrap());
    let served = async |key, nodes: &[LeakyBucketLayer]| {
        let permits =
            nodes.iter().cycle().take(6).map(|node| node.acquire().key(key).into_future());
        join_all(permits).await.iter().filter(|permit| permit.is_ok()).count()
    };
    assert_eq!([served("fast", &nodes).await, served("slow", &nodes).await], [6, 1]);
    nodes[0].handle().set_rates_for("slow", [Rate::new(1_000, SECOND)]).unwrap();
    assert_eq!([served("slow", &nodes[..1]).await, served("other", &nodes).await], [6, 1]);
}

#[derive(Clone)]
struct QuotaSpent;

impl Classify<(), BoxError> for QuotaSpent {
    fn classify(&self, _: &Result<(), BoxError>) -> Outcome {
        Outcome::Success
    }

    fn quotas(&self, _: &Result<(), BoxError>) -> impl IntoIterator<Item = Quota> {
        [Quota::window(Unit::Requests, None, 0, HOUR)]
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_quota_that_one_node_finds_spent_pauses_the_others() {
    let redis = Redis::start().await;
    let told = node(&redis, 100, SECOND).classifier(QuotaSpent).max_pause(HOUR).build().unwrap();
    told.layer(service_fn(async |()| Ok::<_, BoxError>(()))).oneshot(()).await.unwrap();
    eventually("the pause reached Redis", async || backlog(&redis) > HOUR / 2).await;
    assert!(node(&redis, 100, SECOND).build().unwrap().acquire().await.is_err());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn callers_who_never_wait_get_slots_too() {
    let redis = Redis::start().await;
    let bucket = node(&redis, 100, SECOND).build().unwrap();
    eventually("a permit was there", async || bucket.acquire().now().is_ok()).await;

    let backend =
        |is_dedicated| service_fn(move |()| std::future::ready(Ok::<_, BoxError>(is_dedicated)));
    let bucket = LeakyBucketLayer::builder().rate(100, SECOND).backpressure();
    let dedicated =
        bucket.slot_source(redis.fleet().bucket("api")).build().unwrap().layer(backend(true));
    let router = WarmupRoutingLayer::builder().plan(Plan::new([Stage::percent(100.0)]).unwrap());
    let client = router.dedicated(dedicated).build().unwrap().layer(backend(false));
    // Further apart than a leased slot normally lasts.
    eventually("one went dedicated", async || {
        sleep(SECOND / 2).await;
        client.clone().oneshot(()).await.unwrap()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_bucket_goes_on_when_the_clock_of_redis_steps_back() {
    let redis = Redis::start().await;
    node(&redis, 100, SECOND).build().unwrap().acquire().await.unwrap();
    // To the script, stored times that move on are a clock that has moved back.
    for field in ["free_at", "paused_until", "seen_at"] {
        redis.command::<()>(&format!("HINCRBY sluice:v1:bucket:api {field} {}", HOUR.as_micros()));
    }
    node(&redis, 100, SECOND).build().unwrap().acquire().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn nodes_of_the_first_release_share_the_timeline() {
    let redis = Redis::start().await;
    let slot = HOUR.as_micros() as u64;
    let released_lease = || -> (String, String, String, u64, u64) {
        let script = redis::Script::new(include_str!("../fixtures/lease-v1.lua"));
        let mut connection = redis::Client::open(redis.url()).unwrap();
        let terms = ("0".repeat(20), format!("cost:1/{}", HOUR.as_nanos()));
        script
            .key("sluice:v1:bucket:api")
            .arg(terms)
            .arg(&[slot, slot, slot, 0, 0])
            .invoke(&mut connection)
            .unwrap()
    };
    node(&redis, 1, HOUR).build().unwrap().acquire().await.unwrap();
    let (verdict, _, _, delay, length) = released_lease();
    assert!(
        verdict == "leased" && delay > slot / 2 && length == slot,
        "{verdict} {delay} {length}"
    );

    redis.command::<()>("FLUSHALL");
    assert_eq!(released_lease().3, 0);
    let (new, start) = (node(&redis, 1, HOUR).build().unwrap(), Instant::now());
    assert!(timeout(60 * SECOND, new.acquire()).await.unwrap().is_err(), "{:?}", start.elapsed());
    assert!(backlog(&redis) <= HOUR);
}
