//! A thousand nodes, each with its own `Fleet` and connection, in a few processes.

use std::{
    future::ready,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures_util::future::try_join_all;
use tokio::{
    process::Command,
    time::{Instant, sleep},
};
use tower::{BoxError, Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_sluice::{
    LeakyBucketLayer, WarmupRoutingLayer,
    warmup::{Plan, Stage},
};
use tower_sluice_redis::Fleet;

use super::{SECOND, poisson, redis::Redis};

const PROCESSES: usize = 4;
const NODES_EACH: usize = 250;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Shared {
    Bucket,
    Warmup,
}

/// What is shared; its rate, and the demand, a second; and the round trip to Redis in milliseconds.
const CASES: [(Shared, u64, u64, u64); 6] = [
    (Shared::Bucket, 10, 20, 0),
    (Shared::Bucket, 1_000, 2_000, 0),
    (Shared::Bucket, 10_000, 20_000, 0),
    (Shared::Warmup, 10, 2_000, 0),
    (Shared::Warmup, 1_000, 2_000, 0),
    (Shared::Warmup, 10, 2_000, 20),
];

#[derive(Debug, clap::Args)]
pub struct Job {
    url: String,
    shared: Shared,
    rate: u64,
    demand: u64,
    /// In seconds from the Unix epoch.
    start: f64,
}

impl Shared {
    /// The time to settle, and the time that is counted. A warm-up makes up for a slow start.
    fn spans(self) -> (Duration, Duration) {
        match self {
            Self::Bucket => (2 * SECOND, 10 * SECOND),
            Self::Warmup => (Duration::ZERO, 45 * SECOND),
        }
    }
}

pub async fn run() -> Result<(), BoxError> {
    println!(
        "| Shared | Offered | Redis is | Sent | Of the even pace | Redis calls |\n|---|---|---|---|---|---|"
    );
    for (shared, rate, demand, millis) in CASES {
        let (redis, (settle, counted)) = (Redis::start().await?, shared.spans());
        let url = redis.url(Duration::from_millis(millis)).await?;
        let start = (SystemTime::now() + SECOND).duration_since(UNIX_EPOCH)?.as_secs_f64();
        let kind = format!("{shared:?}").to_lowercase();
        let part = async |_| {
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["fleet", "crowd-process", &url, &kind]);
            command.args([rate.to_string(), demand.to_string(), start.to_string()]);
            let output = command.stderr(Stdio::inherit()).kill_on_drop(true).output().await?;
            Ok::<u64, BoxError>(str::from_utf8(&output.stdout)?.trim().parse()?)
        };
        let calls = async {
            sleep(SECOND + settle).await;
            let before = redis.calls().await?;
            sleep(counted).await;
            Ok::<_, BoxError>(redis.calls().await? - before)
        };
        let (sent, calls) = tokio::try_join!(try_join_all((0..PROCESSES).map(part)), calls)?;
        let [sent, calls] =
            [sent.iter().sum(), calls].map(|it: u64| it as f64 / counted.as_secs_f64());
        let limit = match shared {
            Shared::Bucket => format!("bucket, {rate}/s"),
            Shared::Warmup => format!("warm-up, {}/h", rate * 3_600),
        };
        let share = 100.0 * sent / rate as f64;
        println!(
            "| {limit} | {demand}/s | {millis} ms away | {sent:.1}/s | {share:.1}% | {calls:.0}/s |"
        );
    }
    Ok(())
}

/// Prints how many its nodes sent in the time that is counted.
pub async fn run_part(job: &Job) -> Result<(), BoxError> {
    let start = UNIX_EPOCH + Duration::from_secs_f64(job.start);
    sleep(start.duration_since(SystemTime::now()).unwrap_or_default()).await;
    let ((settle, counted), sent) = (job.shared.spans(), Arc::new(AtomicU64::new(0)));
    let (from, count) = (Instant::now() + settle, sent.clone());
    let backend = service_fn(move |()| {
        count.fetch_add((from..from + counted).contains(&Instant::now()).into(), Relaxed);
        ready(Ok::<_, BoxError>(()))
    });
    let node = |_| -> Result<BoxCloneService<(), (), BoxError>, BoxError> {
        let fleet = Fleet::builder(&job.url).build()?;
        if job.shared == Shared::Bucket {
            let builder = LeakyBucketLayer::builder().rate(job.rate, SECOND).max_wait(SECOND);
            return Ok(builder
                .slot_source(fleet.bucket("api"))
                .build()?
                .layer(backend.clone())
                .boxed_clone());
        }
        let builder =
            WarmupRoutingLayer::builder().plan(Plan::new([Stage::per_hour(job.rate * 3_600)])?);
        let layer = builder.store(fleet.store()).dedicated(backend.clone()).build()?;
        Ok(layer.layer(service_fn(|()| ready(Ok::<_, BoxError>(())))).boxed_clone())
    };
    let nodes = (0..NODES_EACH).map(node).collect::<Result<Vec<_>, _>>()?;
    let demand = job.demand as f64 / PROCESSES as f64;
    poisson(demand, NODES_EACH, from + counted, |node| {
        drop(tokio::spawn(nodes[node].clone().oneshot(())))
    })
    .await;
    println!("{}", sent.load(Relaxed));
    Ok(())
}
