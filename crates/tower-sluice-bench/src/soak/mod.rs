//! The full stack on real threads and sockets, under random faults, for a long time.

mod ledger;
mod server;
mod stack;

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::{
    runtime::Builder,
    task::JoinSet,
    time::{Instant, sleep},
};
use tower::BoxError;

use self::{
    ledger::{End, Ledger},
    server::{Fault, Server},
    stack::{CAPS, MEMBERS, Stack, WINDOW},
};

const THREADS: usize = 4;
const CALLERS: usize = 200;
const PERIODS: u32 = 10;

/// The first half of a shorter run is still filling pools and the exporter's windows.
const LONG_ENOUGH_FOR_MEMORY: Duration = Duration::from_secs(240);
const MAX_GROWTH: f64 = 1.1;

/// In a shorter span, a few faults or pauses can keep traffic from the pool by chance.
const LONG_ENOUGH_FOR_POOL: Duration = Duration::from_secs(15);
const MIN_POOL_PERCENT: f64 = 10.0;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How long it runs, up to a day. The pool's share is judged from 15 s on, and memory from 4 minutes on.
    #[arg(long, default_value = "10m", value_parser = parse_length)]
    length: Duration,
    /// Picks the faults and the changes of settings.
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn parse_length(text: &str) -> Result<Duration, BoxError> {
    // humantime can panic on a number that is near the largest.
    ensure(text.len() <= 20, "it must be from 1s to 24h")?;
    let length = humantime::parse_duration(text)?;
    ensure((1..=86_400).contains(&length.as_secs()), "it must be from 1s to 24h").map(|()| length)
}

fn ensure(holds: bool, problem: impl Into<BoxError>) -> Result<(), BoxError> {
    if holds { Ok(()) } else { Err(problem.into()) }
}

pub fn run(options: &Options) -> Result<(), BoxError> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let runtime = Builder::new_multi_thread().worker_threads(THREADS).enable_all().build()?;
    runtime.block_on(soak(options, &metrics))
}

async fn soak(
    &Options { length, seed }: &Options,
    metrics: &PrometheusHandle,
) -> Result<(), BoxError> {
    let (mut rng, directory, start) = (Rng::with_seed(seed), tempfile::tempdir()?, Instant::now());
    let servers = [Server::start().await?, Server::start().await?];
    let [shared, dedicated] = servers.each_ref().map(|server| server.uri.clone());
    let stack = Stack::new(shared, dedicated, &directory.path().join("warmup.state"))?;

    let mut callers = JoinSet::new();
    for _ in 0..CALLERS {
        let (service, mut rng, mut ledger) = (stack.service.clone(), rng.fork(), Ledger::default());
        callers.spawn(async move {
            while start.elapsed() < length {
                ledger.send_one(&service, &mut rng).await?;
            }
            Ok::<_, BoxError>(ledger)
        });
    }

    let (mut peaks, mut served) = (Vec::new(), vec![[0, 0]]);
    for period in 1..=PERIODS {
        let mut peak = 0.0_f64;
        while peak == 0.0 || start.elapsed() < length * period / PERIODS {
            disturb(&stack, &servers, &mut rng).await?;
            sleep(Duration::from_millis(rng.u64(10..300))).await;
            metrics.run_upkeep();
            peak = peak.max(resident_mebibytes()?);
        }
        let so_far @ [shared, dedicated] = servers.each_ref().map(|server| server.served());
        served.push(so_far);
        println!(
            "{:>5.0?}: {shared} served by shared, {dedicated} by the pool ({:.0}% since the last line), {peak:.1} MiB",
            start.elapsed(),
            pool_percent(&served[served.len() - 2..]),
        );
        peaks.push(peak);
    }

    let mut ledger = Ledger::default();
    for ended in callers.join_all().await {
        ledger.merge(ended?);
    }
    stack.warmup.shutdown().await?;
    println!("{} requests, {} sent: {:?}", ledger.started, ledger.sent, ledger.ends);
    audit(&ledger, &servers, &metrics.render(), start.elapsed())?;

    println!("the pool served {:.0}% of what was served", pool_percent(&served));
    let periods = (LONG_ENOUGH_FOR_POOL * PERIODS).div_duration_f64(length).ceil() as usize;
    let is_in_use = served.windows(periods + 1).all(|span| pool_percent(span) >= MIN_POOL_PERCENT);
    ensure(is_in_use, format!("the pool served under {MIN_POOL_PERCENT}% in a part of the run"))?;

    let (early, late) = peaks.split_at(peaks.len() / 2);
    let [early, late] = [early, late].map(|half| half.iter().copied().fold(0.0, f64::max));
    ensure(length < LONG_ENOUGH_FOR_MEMORY || late <= MAX_GROWTH * early, "memory grew")?;
    println!("every request is accounted for; peak memory by half: {early:.1} and {late:.1} MiB");
    Ok(())
}

async fn disturb(stack: &Stack, servers: &[Arc<Server>; 2], rng: &mut Rng) -> Result<(), BoxError> {
    let fault =
        rng.choice(Fault::ALL).zip(rng.choice([0.01, 0.2, 1.0])).filter(|_| rng.u8(..4) == 0);
    servers[rng.usize(..2)].set_fault(fault);
    stack.change_a_setting(rng).await
}

/// The pool's part of what was served from the first to the last of these totals of the two servers.
fn pool_percent(served: &[[u64; 2]]) -> f64 {
    let [shared, dedicated] = [0, 1].map(|side| served[served.len() - 1][side] - served[0][side]);
    100.0 * dedicated as f64 / (shared + dedicated).max(1) as f64
}

fn resident_mebibytes() -> Result<f64, BoxError> {
    let stats = memory_stats::memory_stats().ok_or("this system doesn't tell its memory use")?;
    Ok(stats.physical_mem as f64 / f64::from(1 << 20))
}

/// Compares what the callers, the servers and the layers' own metrics have counted.
fn audit(
    ledger: &Ledger,
    servers: &[Arc<Server>; 2],
    metrics: &str,
    length: Duration,
) -> Result<(), BoxError> {
    let total = |name: &str| -> f64 {
        let series =
            metrics.lines().filter(|line| line.split_once('{').is_some_and(|it| it.0 == name));
        series.filter_map(|line| line.rsplit_once(' ')?.1.parse::<f64>().ok()).sum()
    };
    for (name, expected) in [
        ("warmup_requests_total", ledger.started),
        ("adaptive_concurrency_released_total", ledger.sent),
        ("adaptive_concurrency_current_in_flight", 0),
        ("adaptive_concurrency_queue_depth", 0),
        ("leaky_bucket_queue_depth", 0),
    ] {
        let found = total(name);
        ensure(found == expected as f64, format!("{name} is {found}, not {expected}"))?;
    }
    let [shared, dedicated] = servers.each_ref().map(|server| server.received());
    let answered = [End::Served, End::ErrorStatus, End::BrokenBody].map(|end| ledger.count(end));
    let possible = answered.iter().sum()..=ledger.sent;
    ensure(
        possible.contains(&(shared + dedicated)),
        format!("the servers didn't get {possible:?}"),
    )?;
    let windows = length.div_duration_f64(WINDOW).ceil() as u64;
    ensure(
        dedicated <= MEMBERS.len() as u64 * windows * CAPS[CAPS.len() - 1],
        "dedicated got more than its caps",
    )
}
