//! One rate on many nodes.

use std::{sync::Mutex, time::Duration};

use futures_util::future::join_all;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{
    LeakyBucketLayer, Outcome, RejectReason, Rejected,
    leaky_bucket::{Builder, Rate},
};
use tower_sluice_redis::FleetBucket;

use crate::{
    logs::Logs,
    node::{Node, serve_if_node},
    server::*,
};

fn bucket(quota: u64, period: Duration, source: FleetBucket) -> Builder {
    LeakyBucketLayer::builder()
        .rate(quota, period)
        .max_wait(HOUR / 2)
        .capacity(10_000)
        .slot_source(source)
}

async fn call(layer: &LeakyBucketLayer) -> Result<(), RejectReason> {
    let result = layer.layer(service_fn(async |()| Ok::<_, BoxError>(()))).oneshot(()).await;
    result.map_err(|error| Rejected::find(&*error).unwrap().reason())
}

/// Whether the call is still waiting, or has been refused, after a second.
async fn is_held<T, E>(call: impl Future<Output = Result<T, E>>) -> bool {
    !timeout(SECOND, call).await.is_ok_and(|result| result.is_ok())
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn eight_processes_stay_under_one_rate_and_none_starves_as_others_are_killed() {
    serve_if_node().await;
    let test = "bucket::eight_processes_stay_under_one_rate_and_none_starves_as_others_are_killed";
    for rate in [100, 10_000] {
        let (redis, start) = (Redis::start().await, Instant::now());
        let mut nodes: Vec<_> =
            (0..8).map(|_| Node::start(test, &format!("bucket {rate}"), &[&redis])).collect();
        eventually("each had a share", async || nodes.iter().all(|node| node.sent() >= rate / 8))
            .await;
        let killed: usize = nodes[1..].iter_mut().map(Node::kill).sum();
        eventually("the last one went on", async || nodes[0].sent() >= rate).await;
        let sent = killed + nodes[0].kill();
        assert!(
            sent as f64 <= rate as f64 * start.elapsed().as_secs_f64() + 1.0,
            "{sent} in {:?}",
            start.elapsed()
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn order_holds_in_a_process_and_its_key_expires() {
    let (redis, order) = (Redis::start().await, Mutex::new(Vec::new()));
    let layer = bucket(2_000, SECOND, redis.fleet().bucket("api")).grace(HOUR).build().unwrap();
    let client = layer.layer(service_fn(|number| {
        order.lock().unwrap().push(number);
        async { Ok::<_, BoxError>(()) }
    }));
    assert!(
        join_all((0..500).map(|number| client.clone().oneshot(number)))
            .await
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!(*order.lock().unwrap(), Vec::from_iter(0..500));
    assert!((1..=3_700).contains(&redis.command::<i64>("TTL sluice:v1:bucket:api")));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn costs_several_rates_and_keys_are_shared() {
    let redis = Redis::start().await;
    let node = || {
        let builder = bucket(1_000_000, HOUR, redis.fleet().bucket("llm"))
            .and_rate(Rate::requests(1_000, SECOND));
        let layer = builder
            .key(|(key, _): &(u8, u64)| *key)
            .cost(|(_, cost): &(u8, u64)| *cost)
            .build()
            .unwrap();
        (layer.layer(service_fn(async |_| Ok::<_, BoxError>(()))), layer.handle())
    };
    let ((first, handle), (second, _)) = (node(), node());
    first.clone().oneshot((1, 500_000)).await.unwrap();
    assert!(is_held(second.clone().oneshot((1, 1))).await);

    second.clone().oneshot((2, 1)).await.unwrap();
    handle.settle_for(2, 1, 500_000);
    eventually("the correction reached the other node", async || {
        is_held(second.clone().oneshot((2, 1))).await
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_debt_is_bounded_and_a_handle_clears_it() {
    let redis = Redis::start().await;
    let node = |name: &str, max_debt| {
        bucket(1_000, SECOND, redis.fleet().bucket(name)).max_debt(max_debt).build().unwrap()
    };
    let indebted = node("short", 5 * SECOND);
    indebted.handle().settle(1, u32::MAX.into());
    call(&indebted).await.unwrap();

    let (indebted, other) = (node("long", HOUR / 4), node("long", HOUR / 4));
    indebted.handle().settle(1, u32::MAX.into());
    eventually("the debt reached the other node", async || is_held(call(&other)).await).await;
    other.handle().clear_debt();
    eventually("it was cleared", async || !is_held(call(&other)).await).await;
    call(&node("long", HOUR / 4)).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_retry_delay_pauses_the_whole_fleet() {
    let redis = Redis::start().await;
    let classify = |_: &Result<(), BoxError>| Outcome::Overload { retry_after: Some(HOUR) };
    let refused = bucket(100, SECOND, redis.fleet().bucket("api"))
        .classifier(classify)
        .max_pause(HOUR)
        .build()
        .unwrap();
    refused.layer(service_fn(async |()| Ok::<_, BoxError>(()))).oneshot(()).await.unwrap();
    let other = bucket(100, SECOND, redis.fleet().bucket("api")).build().unwrap();
    eventually("the other node was held", async || is_held(call(&other)).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_redis_it_refuses_says_so_once_and_recovers() {
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().build_recorder());
    let _local = metrics::set_default_local_recorder(&recorder);
    let is_up = || recorder.handle().render().contains("sluice_redis_bucket_up{name=\"api\"} 1");
    let mut redis = Redis::start().await;
    let layer = bucket(100, SECOND, redis.impatient_fleet().bucket("api")).build().unwrap();
    let refuses =
        async || timeout(SECOND / 10, call(&layer)).await == Ok(Err(RejectReason::Unavailable));
    let works = async || call(&layer).await.is_ok() && is_up();

    eventually("it works", works).await;
    redis.signal("STOP");
    eventually("it refuses", refuses).await;
    let complaints = logs.lines_with("can't get leases").len();
    sleep(2 * SECOND).await;
    assert!(!is_up() && complaints > 0 && logs.lines_with("can't get leases").len() == complaints);
    redis.signal("CONT");
    eventually("it works again", works).await;

    redis.kill();
    eventually("it refuses", refuses).await;
    redis.resume().await;
    eventually("it works after a restart", works).await;
    redis.command::<()>("SCRIPT FLUSH");
    redis.command::<()>("FLUSHALL");
    eventually("it leases after a flush", async || {
        works().await && redis.command::<usize>("DBSIZE") == 1
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_redis_it_falls_to_the_chosen_rate_and_no_higher() {
    let mut redis = Redis::start().await;
    let source = redis.fleet().bucket("api").fallback(20, SECOND);
    redis.kill();
    let (layer, start) = (bucket(10_000, SECOND, source).build().unwrap(), Instant::now());
    assert_eq!(join_all((0..21).map(|_| call(&layer))).await, [Ok(()); 21]);
    assert!(start.elapsed() >= SECOND);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_higher_revision_of_the_rate_is_adopted_and_a_conflict_is_an_error() {
    let (logs, redis) = (Logs::capture(), Redis::start().await);
    let old = bucket(1_000, SECOND, redis.fleet().bucket("api")).build().unwrap();
    call(&old).await.unwrap();

    let rival = bucket(5_000, SECOND, redis.fleet().bucket("api")).build().unwrap();
    eventually("it refuses", async || {
        timeout(SECOND / 10, call(&rival)).await == Ok(Err(RejectReason::Unavailable))
    })
    .await;
    assert!(!logs.lines_with("both as revision 0").is_empty());

    let new = bucket(20, SECOND, redis.fleet().bucket("api").revision(1)).build().unwrap();
    call(&new).await.unwrap();
    sleep(SECOND).await;
    let start = Instant::now();
    assert_eq!(join_all((0..21).map(|_| call(&old))).await, [Ok(()); 21]);
    assert!(start.elapsed() >= SECOND * 9 / 10);

    old.handle().set_rate(1, HOUR).unwrap();
    let stored = async || redis.command::<String>("HGET sluice:v1:bucket:api rates");
    eventually("Redis had the change", async || stored().await == "cost:1/3600000000000").await;
    eventually("the handle's change spread", async || is_held(call(&new)).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn in_back_pressure_mode_every_waiter_gets_its_turn() {
    let redis = Redis::start().await;
    let builder = LeakyBucketLayer::builder().rate(10, SECOND).backpressure();
    let layer = builder.slot_source(redis.fleet().bucket("api")).build().unwrap();
    let client = layer.layer(service_fn(async |()| Ok::<_, BoxError>(())));
    let calls = timeout(90 * SECOND, join_all((0..4).map(|_| client.clone().oneshot(())))).await;
    assert!(calls.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_handle_raises_the_rate_at_once_even_on_a_node_that_is_behind() {
    let redis = Redis::start().await;
    let node = |revision| {
        bucket(1, HOUR / 4, redis.fleet().bucket("api").revision(revision)).build().unwrap()
    };
    let (behind, current) = (node(0), node(5));
    call(&current).await.unwrap();
    behind.handle().set_rate(100, SECOND).unwrap();
    assert_eq!(
        timeout(90 * SECOND, join_all((0..5).map(|_| call(&behind)))).await.unwrap(),
        [Ok(()); 5]
    );
    assert_eq!(redis.command::<u64>("HGET sluice:v1:bucket:api revision"), 6);
}
