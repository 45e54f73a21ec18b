//! Many nodes on one real Redis, which this program starts on loopback.

mod crowd;
mod grid;
mod redis;

use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tower::BoxError;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Subcommand)]
pub enum Part {
    /// What a fleet's bucket serves, against one local bucket with the same arrivals.
    Grid(grid::Options),
    /// A bucket and a warm-up on 1,000 nodes, in four processes.
    Crowd,
    /// One of those processes.
    #[command(hide = true)]
    CrowdProcess(crowd::Job),
}

#[tokio::main]
pub async fn run(part: &Part) -> Result<(), BoxError> {
    match part {
        Part::Grid(options) => grid::run(options).await,
        Part::Crowd => crowd::run().await,
        Part::CrowdProcess(job) => crowd::run_part(job).await,
    }
}

/// Calls `arrive` with a random one of `nodes`, at random times, until `end`.
async fn poisson(per_second: f64, nodes: usize, end: Instant, mut arrive: impl FnMut(usize)) {
    let (mut next, mut rng) = (Instant::now(), fastrand::Rng::new());
    loop {
        next += SECOND.mul_f64(-(1.0 - rng.f64()).ln() / per_second);
        if next > Instant::now() {
            sleep_until(next.min(end)).await;
        }
        if next >= end {
            return;
        }
        arrive(rng.usize(..nodes));
    }
}
