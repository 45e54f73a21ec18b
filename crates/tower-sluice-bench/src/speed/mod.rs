//! Speed beside the peers. Each part takes its subjects in turn, so that noise hits them alike.

mod calls;
mod client;
mod crowd;
mod keys;
mod pacing;
mod pool;
mod tenants;

use std::{
    convert::Infallible,
    future::{Ready, ready},
    io,
    time::Duration,
};

use tokio::runtime::{Builder, Runtime};
use tower::{BoxError, Service, service_fn};

const SECOND: Duration = Duration::from_secs(1);

/// A rate a second that no caller reaches.
const OUT_OF_REACH: u32 = 1_000_000_000;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Part {
    /// The cost of a call that doesn't wait.
    Calls,
    /// Achieved rate, order and CPU time on the real clock.
    Pacing,
    /// The cost of a waiter, among a thousand and among a million.
    Crowd,
    /// The memory of an idle key, and the longest calls among a million keys.
    Keys,
    /// The cost of a fair queue, with 10 tenants and with 100,000.
    Tenants,
    /// The cost of a warm-up's pool, with 10 members and with 1,000.
    Pool,
    /// The throughput of a hyper client, with and without all three layers.
    Client,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The parts to run.
    #[arg(default_values = ["calls", "pacing", "crowd", "keys", "tenants", "pool", "client"])]
    parts: Vec<Part>,
}

pub fn run(options: &Options) -> Result<(), BoxError> {
    for part in &options.parts {
        match part {
            Part::Calls => calls::run(),
            Part::Pacing => pacing::run(),
            Part::Crowd => crowd::run(),
            Part::Keys => keys::run(),
            Part::Tenants => tenants::run(),
            Part::Pool => pool::run(),
            Part::Client => client::run(),
        }?;
        println!();
    }
    Ok(())
}

/// A backend that costs nothing.
fn backend()
-> impl Service<(), Response = (), Error = Infallible, Future = Ready<Result<(), Infallible>>> + Copy
{
    service_fn(|()| ready(Ok(())))
}

fn runtime(threads: usize) -> io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(threads).enable_all().build()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn print_header(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
