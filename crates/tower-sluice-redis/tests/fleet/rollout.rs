//! Shares, rollbacks and keys across nodes.

use std::{
    future::{Ready, ready},
    task::{Context, Poll},
    time::Duration,
};

use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_sluice::WarmupRoutingLayer;
use tower_sluice::warmup::{Health, Member, Plan, Signal, Stage, Status};
use tower_sluice_redis::Fleet;

use crate::{
    server::*,
    warmup::{Local, daily, eager},
};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn successes_add_up_over_nodes_and_a_rollback_and_a_restart_reach_all() {
    let redis = Redis::start().await;
    let plan =
        Plan::new([50.0, 90.0].map(Stage::percent)).unwrap().min_stage_length(Duration::ZERO);
    let node = || eager(&redis.fleet(), plan.clone()).health(Health::default().roll_back_after(1));
    let [first, second] = [(); 2].map(|()| Local::new(node()));
    for node in [&first, &second] {
        node.synced().await;
        while node.offer() < 50 {}
    }
    assert_eq!(first.synced().await, (0, Status::NeedsSuccesses(50)));
    second.synced().await;
    assert_eq!(first.synced().await.0, 1);

    first.handle.report(Signal::Complaint, 10);
    first.synced().await;
    assert_eq!((second.synced().await.1, second.offer()), (Status::RolledBack, 50));
    second.handle.restart();
    second.synced().await;
    assert_eq!(first.synced().await, (0, Status::NeedsSuccesses(100)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_members_of_a_pool_keep_their_caps_and_pauses_across_nodes() {
    let redis = Redis::start().await;
    let backend = |name: &'static str| service_fn(move |()| ready(Ok::<_, BoxError>(name)));
    let node = || {
        let members = ["a", "b", "paused"].map(|name| Member::new(name, backend(name)));
        eager(&redis.fleet(), daily()).pool(members).build().unwrap()
    };
    let (nodes, mut served) = ([node(), node()], Vec::new());
    nodes[0].handle().member("paused").unwrap().pause();
    nodes[0].handle().sync().await.unwrap();
    eventually("both caps were spent", async || {
        for node in &nodes {
            served.push(node.layer(backend("shared")).oneshot(()).await.unwrap());
        }
        // Only the paused member's cap is left.
        let is_spent =
            |node: &WarmupRoutingLayer<_>| node.handle().snapshot().windows[0].remaining == 10;
        nodes.iter().all(is_spent)
    })
    .await;
    let count = |name| served.iter().filter(|&&it| it == name).count();
    assert_eq!(["a", "b", "paused"].map(count), [10, 10, 0]);
}

#[derive(Clone)]
struct Hung;

impl Service<()> for Hung {
    type Response = ();
    type Error = BoxError;
    type Future = Ready<Result<(), BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Pending
    }

    fn call(&mut self, (): ()) -> Self::Future {
        unreachable!("it is never ready")
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_pause_on_another_node_frees_callers_who_wait_for_a_hung_backend() {
    let redis = Redis::start().await;
    let layer = eager(&redis.fleet(), daily()).dedicated(Hung).build().unwrap();
    layer.handle().finish();
    layer.handle().sync().await.unwrap();
    let mut caller = layer.layer(service_fn(|()| ready(Ok::<_, BoxError>(())))).oneshot(());
    assert!(futures_util::poll!(&mut caller).is_pending());
    let operator = Local::new(eager(&redis.fleet(), daily()));
    operator.handle.pause();
    operator.synced().await;
    tokio::time::timeout(60 * SECOND, caller).await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn keys_are_listed_looked_at_and_forgotten_on_one_server_and_on_a_cluster() {
    let (redis, cluster) = (Redis::start().await, Redis::cluster().await);
    // More than one step of a scan finds on each shard.
    let mut keys: Vec<_> = (0..4_000).map(|key| format!("k:{key}%é*")).collect();
    keys.sort();
    for builder in [Fleet::builder(redis.url()), Fleet::cluster_builder([cluster[0].url()])] {
        let fleet = builder.prefix("a[p]p*").timeout(60 * SECOND).build().unwrap();
        let handle = |name| {
            let builder = eager(&fleet, daily()).name(name).key(|(): &()| "unused");
            builder.dedicated(()).build().unwrap().handle()
        };
        let (writer, neighbour) = (handle("mail"), handle("mail:k"));
        keys.iter().for_each(|key| writer.for_key(key).unwrap().set_stage(2).unwrap());
        writer.for_key("never sent").unwrap().snapshot();
        neighbour.for_key("other").unwrap().pause();
        writer.shutdown().await.and(neighbour.shutdown().await).unwrap();

        let reader = handle("mail");
        assert_eq!(reader.keys().await.unwrap(), keys);
        assert_eq!(reader.peek(&keys[0]).await.unwrap().unwrap().stage, 2);
        assert!(
            reader.forget(&keys[0]).await.unwrap() && !reader.forget("never sent").await.unwrap()
        );
        assert_eq!((reader.keys().await.unwrap().as_slice(), reader.key_count()), (&keys[1..], 0));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn version_2_of_the_record_opens_and_a_plan_with_nothing_new_is_written_as_version_1() {
    let (redis, fixture) =
        (Redis::start().await, include_str!("../fixtures/record-v2.json").trim());
    let id = serde_json::from_str::<serde_json::Value>(fixture).unwrap()["state"]["id"].clone();
    redis.command::<()>(&format!("HSET sluice:v1:warmup:default id {id} record {fixture}"));
    let node = Local::new(eager(&redis.fleet(), daily()));
    assert_eq!(node.synced().await, (1, Status::RolledBack));
    assert_eq!((node.handle.snapshot().percent, node.handle.snapshot().setbacks), (Some(50.0), 1));

    Local::new(eager(&redis.fleet(), daily()).name("plain")).send(3).await;
    let record = redis.command::<String>("HGET sluice:v1:warmup:plain record");
    assert!(record.starts_with("{\"version\":1,"), "{record}");
}
