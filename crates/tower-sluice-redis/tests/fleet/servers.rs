//! Redis as people run it: with Sentinel, with an ACL, out of memory, and with a hung shard.

use std::time::Duration;

use tokio::{runtime, task::spawn_blocking};
use tower_sluice::{
    LeakyBucketLayer,
    warmup::{
        Status,
        store::{Store, StoreKey},
    },
};
use tower_sluice_redis::Fleet;

use crate::{
    server::*,
    warmup::{Local, daily, eager},
};

fn bucket(fleet: &Fleet, name: &str) -> LeakyBucketLayer {
    let builder = LeakyBucketLayer::builder().rate(100, SECOND).max_wait(2 * SECOND);
    builder.slot_source(fleet.bucket(name)).build().unwrap()
}

fn args(line: String) -> impl Fn() -> Vec<String> {
    move || line.split(' ').map(String::from).collect()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn after_a_failover_by_sentinel_it_goes_on_with_what_was_spent() {
    let mut primary = Redis::start_with(args("--repl-diskless-sync-delay 0".into())).await;
    let replica = Redis::start_with(args(format!("--replicaof 127.0.0.1 {}", primary.port))).await;
    let is_linked =
        async || replica.command::<String>("INFO replication").contains("link_status:up");
    eventually("the replica followed", is_linked).await;
    let (hung, sentinel) = (Redis::sentinel(&primary).await, Redis::sentinel(&primary).await);
    let knows_replica = async || sentinel.command::<String>("INFO sentinel").contains("slaves=1");
    eventually("the sentinel knew the replica", knows_replica).await;
    hung.signal("STOP");

    let fleet =
        Fleet::sentinel_builder([hung.url(), sentinel.url()], "redis://Jobs/3").build().unwrap();
    let (bucket, warmup) = (bucket(&fleet, "api"), Local::new(eager(&fleet, daily())));
    eventually("it leased", async || bucket.acquire().await.is_ok()).await;
    warmup.send(10).await;
    warmup.synced().await;
    hung.signal("CONT");
    let offset = |redis: &Redis| {
        let info = redis.command::<String>("INFO replication");
        info.lines().find(|line| line.starts_with("master_repl_offset")).map(String::from)
    };
    eventually("the replica caught up", async || offset(&primary) == offset(&replica)).await;

    primary.kill();
    warmup.synced().await;
    assert!(replica.command::<String>("INFO").contains("role:master"));
    assert!(replica.command::<String>("INFO keyspace").contains("db3:keys=2"));
    for _ in 0..5 {
        eventually("it leased again", async || bucket.acquire().await.is_ok()).await;
    }
    assert_eq!((warmup.offer(), warmup.handle.snapshot().windows[0].remaining), (10, 0));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_full_server_keeps_its_connection_and_a_demoted_one_loses_it() {
    let (redis, other) = (Redis::start().await, Redis::start().await);
    let warmup = Local::new(eager(&redis.fleet(), daily()));
    let client = || {
        let clients = redis.command::<String>("CLIENT LIST");
        clients
            .lines()
            .find(|it| it.contains("cmd=eval"))
            .map(|it| it.split(' ').next().unwrap().to_owned())
    };
    warmup.synced().await;
    let first = client();
    redis.command::<()>("CONFIG SET maxmemory 1");
    for _ in 0..3 {
        assert!(warmup.handle.sync().await.unwrap_err().to_string().contains("OOM"));
    }
    redis.command::<()>("CONFIG SET maxmemory 0");
    warmup.synced().await;
    assert!(first.is_some() && client() == first);

    other.signal("STOP");
    redis.command::<()>(&format!("REPLICAOF 127.0.0.1 {}", other.port));
    warmup.handle.sync().await.unwrap_err();
    eventually("it hung up", async || client() != first).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_volatile_eviction_policy_costs_a_bucket_its_timeline_and_a_warm_up_nothing() {
    let redis = Redis::start_with(args("--maxmemory-policy volatile-lru".into())).await;
    let (bucket, warmup) =
        (bucket(&redis.fleet(), "api"), Local::new(eager(&redis.fleet(), daily())));
    eventually("it leased", async || bucket.acquire().await.is_ok()).await;
    warmup.synced().await;
    redis.command::<()>("CONFIG SET maxmemory 1");
    let is_evicted =
        async || redis.command::<Vec<String>>("KEYS *") == ["sluice:v1:warmup:default"];
    eventually("only the bucket was evicted", is_evicted).await;
    redis.command::<()>("CONFIG SET maxmemory 0");
    eventually("it leased again", async || bucket.acquire().await.is_ok()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_documented_commands_are_enough_and_a_missing_one_is_an_error() {
    let redis = Redis::start().await;
    let page = include_str!("../../../../docs/fleet.md");
    redis.command::<()>(page.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap());
    let fleet = Fleet::builder(redis.url().replace("//", "//sluice:password@")).build().unwrap();
    let (bucket, warmup) = (bucket(&fleet, "api"), Local::new(eager(&fleet, daily())));
    eventually("it leased", async || bucket.acquire().await.is_ok()).await;
    warmup.send(3).await;
    warmup.handle.pause();
    assert_eq!(warmup.synced().await.1, Status::Paused);
    eventually("it listed", async || warmup.handle.keys().await.is_ok()).await;
    eventually("it forgot", async || warmup.handle.forget("key").await.is_ok()).await;

    redis.command::<()>("ACL SETUSER sluice -time");
    let error = warmup.handle.sync().await.unwrap_err().to_string();
    assert!(
        error.contains("can't run this command") || error.contains("no permissions"),
        "{error}"
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_with_a_hung_shard_serves_the_others() {
    let cluster = Redis::cluster().await;
    // The shards would otherwise give up the whole cluster after 15 s.
    cluster.iter().for_each(|it| it.command("CONFIG SET cluster-require-full-coverage no"));
    let slot = |name: &&str| {
        cluster[0].command::<u16>(&format!("CLUSTER KEYSLOT sluice:v1:warmup:{name}"))
    };
    let names = ["a", "b", "c", "d", "e", "f", "g"];
    let healthy = StoreKey::new(names.into_iter().find(|it| slot(it) <= 5_460).unwrap(), None);
    let hung = StoreKey::new(names.into_iter().find(|it| slot(it) >= 10_923).unwrap(), None);
    let store = || Fleet::cluster_builder(cluster.iter().map(Redis::url)).build().unwrap().store();
    let connected = store();
    eventually("it connected", async || connected.load(hung).await.is_ok()).await;

    cluster[2].signal("STOP");
    for store in [connected, store()] {
        for _ in 0..3 {
            store.load(hung).await.unwrap_err();
            eventually("a healthy shard answered", async || store.load(healthy).await.is_ok())
                .await;
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_runtime_that_runs_nothing_holds_up_no_other() {
    let redis = Redis::start().await;
    let fleet = redis.fleet();
    let (bucket, warmup) = (bucket(&fleet, "api"), Local::new(eager(&fleet, daily())));
    let (idle, bucket, warmup) = spawn_blocking(move || {
        let idle = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        idle.block_on(async {
            fleet.store().load(StoreKey::new("connect", None)).await.unwrap();
            assert!(bucket.acquire().now().is_err() && warmup.offer() == 0);
            // Both tasks begin their calls, and are left in the middle of them.
            tokio::task::yield_now().await;
        });
        (idle, bucket, warmup)
    })
    .await
    .unwrap();
    eventually("it leased", async || bucket.acquire().await.is_ok()).await;
    warmup.send(3).await;
    idle.shutdown_timeout(Duration::ZERO);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_debt_outlives_the_runtime_that_began_to_report_it() {
    let redis = Redis::start().await;
    let bucket = bucket(&redis.fleet(), "api");
    let handle = bucket.handle();
    let short_lived = move || {
        runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            handle.settle(0, 5_000);
            tokio::task::yield_now().await;
        });
    };
    spawn_blocking(short_lived).await.unwrap();
    let (seconds, _): (u64, u64) = redis.command("TIME");
    eventually("Redis heard of it", async || {
        drop(bucket.acquire().now());
        redis.command::<Option<u64>>("HGET sluice:v1:bucket:api free_at")
            > Some((seconds + 40) * 1_000_000)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_command_wins_its_race_against_leases() {
    let redis = Redis::start().await;
    Local::new(eager(&redis.fleet(), daily())).synced().await;
    let ([operator, other], key) =
        ([(); 2].map(|()| redis.fleet().store()), StoreKey::new("default", None));
    let record = operator.load_with_priority(key).await.unwrap().record.unwrap();
    // Only the hold can make it fail: the id is current, and is not taken for a repeated swap.
    redis.command::<()>("HDEL sluice:v1:warmup:default recent");
    let held_until: u64 = redis.command("HGET sluice:v1:warmup:default held_until");
    let has_lost = !other.swap(key, Some(record.id()), &record).await.unwrap();
    let (later, micros): (u64, u64) = redis.command("TIME");
    assert!(has_lost || later * 1_000 + micros / 1_000 >= held_until, "it wrote during the hold");
    assert!(!has_lost || operator.swap(key, Some(record.id()), &record).await.unwrap());
}
