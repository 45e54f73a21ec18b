//! Eight processes with skewed demand share one rate and one warm-up, through a Redis that this
//! program starts on loopback. It prints what they achieved, and what that cost Redis.
//!
//! `cargo run --release --example fleet` (needs `redis-server`)

use std::{
    env,
    net::TcpListener,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures_util::future::try_join_all;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::{
    process::Command,
    time::{Instant, sleep, sleep_until},
};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{
    LeakyBucketLayer, WarmupRoutingLayer,
    warmup::{Plan, Stage},
};
use tower_sluice_redis::Fleet;

const SECOND: Duration = Duration::from_secs(1);
const RUN: Duration = Duration::from_secs(10);

/// Each node's demand, as a share of the fleet's rate or cap. Together it is twice that.
const DEMAND: [f64; 8] = [1.0, 0.5, 0.25, 0.125, 0.0625, 0.03, 0.02, 0.0125];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    if let [url, job, rate, demand, start] = &env::args().skip(1).collect::<Vec<_>>()[..] {
        let start = UNIX_EPOCH + Duration::from_secs_f64(start.parse()?);
        return node(Fleet::builder(url).build()?, job, rate.parse()?, demand.parse()?, start)
            .await;
    }

    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let mut redis = Command::new("redis-server");
    redis.args(["--bind", "127.0.0.1", "--save", "", "--port", &port]).stdout(Stdio::null());
    let _redis = redis
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| format!("can't start redis-server: {error}"))?;

    println!(
        "| Shared | Sent in 10 s | Of the limit | Redis calls a second | Per 100 sent | By node |\n|---|---|---|---|---|---|"
    );
    for (job, rate) in [("bucket", 100), ("bucket", 10_000), ("warm-up", 100)] {
        let start = (SystemTime::now() + SECOND).duration_since(UNIX_EPOCH)?.as_secs_f64();
        let run = async |demand: f64| {
            let args = [
                format!("redis://127.0.0.1:{port}"),
                job.into(),
                rate.to_string(),
                demand.to_string(),
                start.to_string(),
            ];
            let output = Command::new(env::current_exe()?)
                .args(args)
                .stderr(Stdio::inherit())
                .output()
                .await?;
            let (sent, calls) =
                str::from_utf8(&output.stdout)?.trim().split_once(' ').ok_or("a node failed")?;
            Ok::<(f64, f64), BoxError>((sent.parse()?, calls.parse()?))
        };
        let (by_node, calls): (Vec<_>, Vec<_>) =
            try_join_all(DEMAND.map(run)).await?.into_iter().unzip();
        let (sent, calls): (f64, f64) = (by_node.iter().sum(), calls.iter().sum());
        let share = 100.0 * sent / (f64::from(rate) * RUN.as_secs_f64());
        let (per_second, per_hundred) = (calls / RUN.as_secs_f64(), 100.0 * calls / sent);
        println!(
            "| {job}, {rate}/s | {sent} | {share:.1}% | {per_second:.0} | {per_hundred:.1} | {by_node:.0?} |"
        );
    }
    Ok(())
}

/// Offers its share of `rate` from `start` on, and prints how many were sent, and its Redis calls.
async fn node(
    fleet: Fleet,
    job: &str,
    rate: u64,
    demand: f64,
    start: SystemTime,
) -> Result<(), BoxError> {
    let exporter = PrometheusBuilder::new().install_recorder()?;
    sleep(start.duration_since(SystemTime::now()).unwrap_or_default()).await;
    let (end, sent) =
        (Instant::now() + RUN - start.elapsed().unwrap_or_default(), Arc::new(AtomicU64::new(0)));
    let count = sent.clone();
    let backend = service_fn(move |()| {
        std::future::ready(Ok::<_, BoxError>(
            count.fetch_add((Instant::now() < end).into(), Relaxed),
        ))
    });

    let client = if job == "bucket" {
        let bucket = LeakyBucketLayer::builder()
            .rate(rate, SECOND)
            .max_wait(SECOND)
            .slot_source(fleet.bucket(format!("api-{rate}")).fallback(rate / 8, SECOND))
            .build()?;
        bucket.layer(backend).boxed_clone()
    } else {
        let warmup = WarmupRoutingLayer::builder()
            .name("new-ip")
            .plan(Plan::new([Stage::per(rate * RUN.as_secs(), RUN)])?)
            .store(fleet.store())
            .dedicated(backend)
            .build()?;
        warmup.layer(service_fn(async |()| Ok::<_, BoxError>(0))).boxed_clone()
    };

    let mut next = Instant::now();
    while next < end {
        tokio::spawn(client.clone().oneshot(()));
        next += SECOND.mul_f64(-(1.0 - fastrand::f64()).ln() / (demand * rate as f64));
        if next > Instant::now() {
            sleep_until(next.min(end)).await;
        }
    }
    let rendered = exporter.render();
    let calls = rendered.lines().filter_map(|line| {
        line.strip_prefix("sluice_redis_calls_total")?.rsplit(' ').next()?.parse::<u64>().ok()
    });
    println!("{} {}", sent.load(Relaxed), calls.sum::<u64>());
    Ok(())
}
