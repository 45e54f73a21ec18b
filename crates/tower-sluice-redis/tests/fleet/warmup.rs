//! One warm-up on many nodes.

use std::{
    future::{Ready, ready},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Builder, Controller, Gains, Handle, Plan, Signal, Stage, Status, store::FileStore},
};
use tower_sluice_redis::Fleet;

use crate::{
    node::{Node, serve_if_node},
    server::*,
};

/// Sends everything dedicated until a cap stops it.
pub fn eager(fleet: &Fleet, plan: Plan) -> Builder {
    let controller =
        Controller::classic(Gains::new(0.0, 0.0, 0.0, 100.0), Duration::from_millis(20));
    WarmupRoutingLayer::builder().controller(controller).plan(plan).store(fleet.store())
}

pub fn daily() -> Plan {
    Plan::exponential(Stage::per_day(10), 2.0, 5).unwrap()
}

/// A node in this process, which a test can look into.
pub struct Local {
    pub handle: Handle,
    client: BoxCloneService<(), (), BoxError>,
    sent: Arc<AtomicUsize>,
}

impl Local {
    pub fn new(builder: Builder) -> Self {
        let sent = Arc::new(AtomicUsize::new(0));
        let count = sent.clone();
        let dedicated = service_fn(move |()| {
            count.fetch_add(1, SeqCst);
            ready(Ok::<_, BoxError>(()))
        });
        let layer = builder.dedicated(dedicated).build().unwrap();
        let shared = service_fn(|()| -> Ready<Result<(), BoxError>> { ready(Ok(())) });
        Self { handle: layer.handle(), client: layer.layer(shared).boxed_clone(), sent }
    }

    /// Offers one request, which never waits or fails. Returns how many have gone dedicated so far.
    pub fn offer(&self) -> usize {
        futures_util::FutureExt::now_or_never(self.client.clone().oneshot(())).unwrap().unwrap();
        self.sent.load(SeqCst)
    }

    pub async fn send(&self, total: usize) {
        eventually("it sent enough", async || self.offer() >= total).await;
    }

    async fn spend_the_rest(&self) -> usize {
        self.handle.sync().await.unwrap();
        let is_spent = async || {
            self.offer();
            self.handle.snapshot().windows[0].remaining == 0
        };
        eventually("the cap was spent", is_spent).await;
        self.offer()
    }

    pub async fn synced(&self) -> (usize, Status) {
        eventually("the store answered", async || self.handle.sync().await.is_ok()).await;
        (self.handle.snapshot().stage, self.handle.snapshot().status)
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn fifty_processes_race_for_the_last_unit_and_one_wins() {
    serve_if_node().await;
    let (redis, test) =
        (Redis::start().await, "warmup::fifty_processes_race_for_the_last_unit_and_one_wins");
    let referee = Local::new(eager(&redis.fleet(), Plan::new([Stage::per_day(1)]).unwrap()));
    redis.signal("STOP");
    let mut nodes: Vec<_> = (0..50).map(|_| Node::start(test, "warmup 1", &[&redis])).collect();
    sleep(SECOND).await;
    redis.signal("CONT");
    eventually("all saw the end", async || nodes.iter().all(Node::saw_the_end)).await;
    assert_eq!(nodes.iter_mut().map(Node::kill).sum::<usize>(), 1);
    assert_eq!(referee.spend_the_rest().await, 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn on_a_cluster_with_nodes_being_killed_the_cap_holds() {
    serve_if_node().await;
    let (cluster, test) =
        (Redis::cluster().await, "warmup::on_a_cluster_with_nodes_being_killed_the_cap_holds");
    let start = |job| Node::start(test, job, &cluster.each_ref());
    let mut nodes: Vec<_> = (0..4).map(|_| start("warmup 1000")).collect();
    let mut sent = 0;
    for victim in (0..4).cycle().take(8) {
        eventually("it sent or saw the end", async || {
            nodes[victim].sent() > 0 || nodes[victim].saw_the_end()
        })
        .await;
        sent += std::mem::replace(&mut nodes[victim], start("warmup 1000")).kill();
    }
    eventually("all saw the end", async || nodes.iter().all(Node::saw_the_end)).await;
    sent += nodes.iter_mut().map(Node::kill).sum::<usize>();
    // A kill wastes at most a lease in hand and one being taken, each 2% of the cap.
    assert!((1_000 - 8 * 40..=1_000).contains(&sent), "{sent}");

    let bucket = start("bucket 200");
    eventually("the bucket works there too", async || bucket.sent() > 20).await;
    let fleet = Fleet::cluster_builder([cluster[0].url()]).timeout(30 * SECOND).build().unwrap();
    for name in 0..30 {
        Local::new(eager(&fleet, daily()).name(format!("{{same}}{name}")))
            .handle
            .sync()
            .await
            .unwrap();
    }
    assert!(cluster.iter().all(|node| node.command::<usize>("DBSIZE") > 2));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_stage_a_pause_and_a_health_hold_are_shared() {
    let redis = Redis::start().await;
    let [first, second] = [(); 2].map(|()| Local::new(eager(&redis.fleet(), daily())));
    first.handle.set_stage(2).unwrap();
    first.handle.pause();
    first.synced().await;
    assert_eq!((second.synced().await, second.offer()), ((2, Status::Paused), 0));

    second.handle.resume();
    second.handle.report(Signal::Complaint, 10);
    second.synced().await;
    assert_eq!(first.synced().await, (2, Status::Unhealthy));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn any_node_advances_the_plan_by_the_volume_of_all() {
    let redis = Redis::start().await;
    let plan = Plan::new([Stage::per(10, 2 * SECOND), Stage::per_day(50)])
        .unwrap()
        .min_stage_length(SECOND);
    let nodes = [(); 3].map(|()| Local::new(eager(&redis.fleet(), plan.clone())));
    let all_advanced = async || {
        nodes.iter().filter(|node| node.offer() > 0 && node.handle.snapshot().stage == 1).count()
            == 3
    };
    eventually("all are at stage 1", all_advanced).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_lease_that_lies_idle_goes_back() {
    let redis = Redis::start().await;
    // With this window, a lease is idle after half a second.
    let plan = Plan::new([Stage::per_day(10).and_per(10, 60 * SECOND)]).unwrap();
    let [quiet, busy] = [(); 2].map(|()| Local::new(eager(&redis.fleet(), plan.clone())));
    quiet.synced().await;
    assert_eq!(quiet.offer(), 0);
    quiet.synced().await;
    busy.send(10).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn while_redis_is_paused_or_down_traffic_goes_to_shared_and_then_it_recovers() {
    let mut redis = Redis::start().await;
    let node = Local::new(eager(&redis.impatient_fleet(), daily().start_at(4)));
    let is_failing = async || {
        node.offer() > 0 && matches!(node.handle.snapshot().status, Status::StoreFailing(_))
    };
    node.send(5).await;

    redis.signal("STOP");
    eventually("it noticed the pause", is_failing).await;
    let stuck_at = node.offer();
    assert_eq!((0..100).map(|_| node.offer()).max(), Some(stuck_at));
    redis.signal("CONT");
    node.send(stuck_at + 5).await;

    redis.command::<()>("SCRIPT FLUSH");
    node.handle.sync().await.unwrap();
    node.synced().await;
    redis.command::<()>("SAVE");
    redis.kill();
    eventually("it noticed the outage", is_failing).await;
    redis.resume().await;
    node.synced().await;
    assert!(node.spend_the_rest().await <= 160);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn if_redis_comes_back_empty_the_stage_is_restored_with_no_second_budget() {
    for newcomer_is_first in [false, true] {
        let mut redis = Redis::start().await;
        let node = Local::new(eager(&redis.fleet(), daily()));
        node.handle.set_stage(3).unwrap();
        node.send(5).await;
        redis.kill();
        redis.resume().await;

        let newcomer = Local::new(eager(&redis.fleet(), daily()));
        if newcomer_is_first {
            assert_eq!(newcomer.synced().await.0, 0);
        }
        assert_eq!((node.synced().await.0, newcomer.synced().await.0), (3, 3));
        let before = node.offer();
        assert_eq!((node.spend_the_rest().await, newcomer.spend_the_rest().await), (before, 0));

        redis.command::<()>("FLUSHALL");
        assert_eq!((newcomer.synced().await.0, newcomer.spend_the_rest().await), (3, 0));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn writes_that_a_failover_loses_grant_no_second_budget() {
    let mut redis = Redis::start().await;
    let node = Local::new(eager(&redis.fleet(), daily()));
    node.synced().await;
    redis.command::<()>("SAVE");
    node.send(8).await;
    redis.kill();
    redis.resume().await;
    node.synced().await;
    assert!(node.spend_the_rest().await <= 10);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_higher_revision_of_the_plan_is_adopted_and_a_conflict_is_an_error() {
    let redis = Redis::start().await;
    let (old, changed) =
        (Local::new(eager(&redis.fleet(), daily())), Plan::new([Stage::per_day(7)]).unwrap());
    old.synced().await;

    let rival = Local::new(eager(&redis.fleet(), changed.clone()));
    let message = rival.handle.sync().await.unwrap_err().to_string();
    assert!(
        message.contains("different plan under the same revision") && rival.offer() == 0,
        "{message}"
    );
    assert_eq!(old.handle.replace_plan(changed.clone()).unwrap_err().setting(), "revision");

    Local::new(eager(&redis.fleet(), changed.revision(1))).synced().await;
    assert_eq!(old.spend_the_rest().await, 7);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_warm_up_moves_from_a_file_with_its_progress() {
    let (redis, directory) = (Redis::start().await, tempfile::tempdir().unwrap());
    let file = FileStore::open(directory.path().join("state")).unwrap();
    let before = Local::new(eager(&redis.fleet(), daily().start_at(1)).store(file.clone()));
    before.send(6).await;
    before.handle.shutdown().await.unwrap();

    let store = redis.fleet().store();
    assert_eq!([file.copy_to(&store).await.unwrap(), file.copy_to(&store).await.unwrap()], [1, 0]);
    assert_eq!(Local::new(eager(&redis.fleet(), daily())).spend_the_rest().await, 14);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn thousands_of_warm_ups_use_one_connection_and_their_keys_neither_collide_nor_expire() {
    let redis = Redis::start().await;
    let fleet = Fleet::builder(redis.url()).prefix("app").timeout(60 * SECOND).build().unwrap();
    let handle = |name: &str| Local::new(eager(&fleet, daily()).name(name)).handle;
    let mut handles: Vec<_> = (0..2_000).map(|name| handle(&name.to_string())).collect();
    handles.extend([
        handle("a:b"),
        handle("a%3Ab"),
        handle("a").for_key("b").unwrap(),
        handle("a").for_key("").unwrap(),
        handle("a"),
    ]);
    try_join_all(handles.iter().map(Handle::sync)).await.unwrap();

    assert_eq!(
        redis.command::<String>("CLIENT LIST").lines().filter(|it| it.contains("cmd=eval")).count(),
        1
    );
    assert_eq!(
        (redis.command::<usize>("DBSIZE"), redis.command::<i64>("TTL app:v1:warmup:a:b")),
        (2_005, -1)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn version_1_of_the_record_opens_and_a_newer_or_corrupt_one_is_left_alone() {
    let (redis, fixture) =
        (Redis::start().await, include_str!("../fixtures/record-v1.json").trim());
    let id = serde_json::from_str::<serde_json::Value>(fixture).unwrap()["state"]["id"].clone();
    let newer = fixture.replacen("\"version\":1", "\"version\":3", 1);
    for (record, problem) in
        [(newer.as_str(), "format version 3"), (&fixture[..99], "sluice:v1:warmup:default")]
    {
        redis.command::<()>(&format!("HSET sluice:v1:warmup:default id {id} record {record}"));
        let message =
            Local::new(eager(&redis.fleet(), daily())).handle.sync().await.unwrap_err().to_string();
        assert!(message.contains(problem), "{message}");
        assert_eq!(redis.command::<String>("HGET sluice:v1:warmup:default record"), record);
    }
    redis.command::<()>(&format!("HSET sluice:v1:warmup:default record {fixture}"));
    let node = Local::new(eager(&redis.fleet(), daily()));
    assert_eq!(
        (node.synced().await, node.handle.snapshot().windows[0].cap.limit),
        ((1, Status::Paused), 70)
    );
}
