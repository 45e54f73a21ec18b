//! The default controller on random backends.

use anyhow::Result;
use fastrand::Rng;
use serde::Serialize;

use crate::{
    batch::run_all,
    measure::Measure,
    report::{Report, cell, table},
    scenario::{Algorithm, Scenario},
};

const LENGTH_IN_RTTS: f64 = 3_000.0;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How many backends.
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    backends: u64,
    /// The number of the first backend, which is its seed.
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u64).range(..1 << 40))]
    first: u64,
    /// Leave out backends with more workers than this, which take the longest.
    #[arg(long, default_value_t = 2_000)]
    max_workers: usize,
    /// The algorithm to try.
    #[arg(long, default_value = "auto", ignore_case = true)]
    algorithm: Algorithm,
    /// Print the scenario file of the first backend, and run nothing.
    #[arg(long)]
    pub show: bool,
}

impl Options {
    pub fn first_scenario(&self) -> String {
        random_scenario(self.first, self.algorithm)
    }
}

fn random_scenario(number: u64, algorithm: Algorithm) -> String {
    let mut rng = Rng::with_seed(number ^ 0x5eed_0000_0000);
    let mut log_uniform = |low: f64, high: f64| low * (high / low).powf(rng.f64());
    let (workers, mean) = (log_uniform(2.0, 2_000.0).round() as usize, log_uniform(0.001, 30.0));
    let micros = |seconds: f64| format!("\"{:.0}us\"", seconds * 1e6);

    let (kind, noise) = match rng.u8(..6) {
        0 => (
            "exponential".into(),
            format!("latency = {}\ndistribution = \"exponential\"", micros(mean)),
        ),
        1 => {
            let (share, factor) = (0.02 + 0.28 * rng.f64(), 3.0 + 27.0 * rng.f64());
            let fast = mean / (1.0 + share * (factor - 1.0));
            let slow = format!("{{ share = {share:.3}, latency = {} }}", micros(factor * fast));
            (
                format!("{:.0}% are {factor:.0}x slower", 100.0 * share),
                format!("latency = {}\nslow = {slow}", micros(fast)),
            )
        }
        _ => {
            let sigma = rng.f64();
            (format!("sigma {sigma:.2}"), format!("latency = {}\nsigma = {sigma:.2}", micros(mean)))
        }
    };
    let errors = if rng.bool() { 0.05 * rng.f64() } else { 0.0 };
    // With more clients than workers, even a limit of 1 each is a standing queue.
    let clients = if rng.bool() { rng.usize(2..=16.min(workers)) } else { 1 };
    let latency = match (workers, clients) {
        (..4, _) => 1.6,
        (_, 2..) => 1.5,
        _ => 1.35,
    };
    format!(
        "description = \"{workers} workers, {mean:.3} s, {kind}, {percent:.1}% errors, {clients} clients\"\n\
         duration = {duration}\n\
         targets = [{{ measure = \"goodput\", at_least = 0.93 }}, {{ measure = \"latency\", at_most = {latency} }}]\n\n\
         [backend]\nworkers = {workers}\n{noise}\nerrors = {errors:.4}\n\n\
         [traffic]\nclients = {clients}\ncallers = {callers}\njoin_every = {join_every}\n\n\
         [limit]\nalgorithm = \"{algorithm}\"\nmax = {callers}\n",
        percent = 100.0 * errors,
        duration = micros(LENGTH_IN_RTTS * mean),
        callers = (8 * workers).max(1_000),
        join_every = micros(20.0 * mean * rng.f64()),
        algorithm = algorithm.word(),
    )
}

#[derive(Debug, Serialize)]
pub struct Sweep {
    share_on_target: f64,
    backends: Vec<Backend>,
}

#[derive(Debug, Serialize)]
struct Backend {
    description: String,
    on_target: bool,
    #[serde(flatten)]
    report: Report,
}

pub fn run(options: &Options) -> Result<Sweep> {
    let job = |number: u64| {
        let scenario =
            Scenario::parse(&number.to_string(), &random_scenario(number, options.algorithm))?;
        Ok((scenario, number..number + 1))
    };
    let mut jobs =
        (options.first..options.first + options.backends).map(job).collect::<Result<Vec<_>>>()?;
    jobs.retain(|(scenario, _)| {
        scenario.backend.as_ref().is_some_and(|it| it.workers.0 <= options.max_workers)
    });
    anyhow::ensure!(!jobs.is_empty(), "no backend has at most {} workers", options.max_workers);
    let backends = run_all(&jobs)?.into_iter().zip(jobs).map(|(report, (scenario, _))| Backend {
        description: scenario.description,
        on_target: report.targets.iter().all(|it| it.met),
        report,
    });
    let backends: Vec<_> = backends.collect();
    let on_target = backends.iter().filter(|it| it.on_target).count();
    Ok(Sweep { share_on_target: on_target as f64 / backends.len() as f64, backends })
}

impl Sweep {
    pub fn to_text(&self) -> String {
        let measures = [Measure::Goodput, Measure::Latency];
        let spread = measures.map(|measure| {
            let mut values: Vec<_> =
                self.backends.iter().filter_map(|it| it.report.figure(measure)).collect();
            values.sort_by(|a, b| {
                if measure == Measure::Goodput { b.total_cmp(a) } else { a.total_cmp(b) }
            });
            let at = |share: f64| {
                cell(
                    measure,
                    values.get(((values.len() as f64 - 1.0) * share).round() as usize).copied(),
                )
            };
            vec![measure.word().into(), at(0.5), at(0.95), at(1.0)]
        });
        let misses = self.backends.iter().filter(|it| !it.on_target).map(
            |Backend { description, report, .. }| {
                [
                    [report.scenario.clone(), description.clone()],
                    measures.map(|it| cell(it, report.figure(it))),
                ]
                .concat()
            },
        );
        format!(
            "{}\n{}\n{:.1}% of {} backends are on target.\n",
            table(&["missed", "backend", "goodput", "latency"], misses),
            table(&["", "median", "95th percentile", "worst"], spread),
            100.0 * self.share_on_target,
            self.backends.len()
        )
    }
}
