//! One algorithm in many random worlds.

mod worlds;

use anyhow::Result;
use serde::Serialize;

use self::worlds::{Kind, kind_of, random_scenario};
use crate::{
    batch::{Job, run_all},
    measure::Measure,
    report::{Report, cell},
    scenario::{Algorithm, Scenario},
    table::table,
};

/// What the targets measure, with the least and the most that is not a disaster.
const MEASURES: [(Measure, f64, f64); 7] = [
    (Measure::GoodputVsExpert, 0.6, f64::MAX),
    (Measure::LatencyVsExpert, 0.0, 4.0),
    (Measure::TimeVsUnlimited, 0.0, f64::MAX),
    (Measure::P99VsUnlimited, 0.0, 3.0),
    (Measure::Goodput, 0.6, f64::MAX),
    (Measure::Refused, 0.0, f64::MAX),
    (Measure::Drain, 0.0, f64::MAX),
];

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
    /// Leave out the other kinds of run.
    #[arg(long, ignore_case = true)]
    only: Option<Kind>,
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

#[derive(Debug, Serialize)]
pub struct Sweep {
    share_on_target: f64,
    disasters: usize,
    backends: Vec<Backend>,
}

#[derive(Debug, Serialize)]
struct Backend {
    description: String,
    on_target: bool,
    disaster: bool,
    #[serde(flatten)]
    report: Report,
}

pub fn run(options: &Options) -> Result<Sweep> {
    let job = |number: u64| {
        let scenario =
            Scenario::parse(&number.to_string(), &random_scenario(number, options.algorithm))?;
        Ok(Job { scenario, algorithms: Vec::new(), seeds: number..number + 1 })
    };
    let numbers = (options.first..options.first + options.backends)
        .filter(|&number| options.only.is_none_or(|kind| kind == kind_of(number)));
    let mut jobs = numbers.map(job).collect::<Result<Vec<_>>>()?;
    jobs.retain(|job| {
        let backend = job.scenario.backend.as_ref();
        backend.is_some_and(|it| it.workers.0 * it.replicas.0 <= options.max_workers)
    });
    anyhow::ensure!(!jobs.is_empty(), "no backend has at most {} workers", options.max_workers);
    let backends = run_all(&jobs)?.into_iter().zip(jobs).map(|(report, job)| Backend {
        description: job.scenario.description,
        on_target: report.targets.iter().all(|it| it.met),
        disaster: MEASURES.iter().any(|&(measure, least, most)| {
            report.judged(measure).is_some_and(|value| !(least..=most).contains(&value))
        }),
        report,
    });
    let backends: Vec<_> = backends.collect();
    let on_target = backends.iter().filter(|it| it.on_target).count();
    Ok(Sweep {
        share_on_target: on_target as f64 / backends.len() as f64,
        disasters: backends.iter().filter(|it| it.disaster).count(),
        backends,
    })
}

impl Sweep {
    pub fn to_text(&self) -> String {
        let spread = MEASURES.iter().filter_map(|&(measure, least, _)| {
            let mut values: Vec<_> =
                self.backends.iter().filter_map(|it| it.report.judged(measure)).collect();
            values.sort_by(|a, b| if least > 0.0 { b.total_cmp(a) } else { a.total_cmp(b) });
            let last = values.len().checked_sub(1)?;
            let at = |share: f64| measure.format(values[(last as f64 * share).round() as usize]);
            Some(vec![measure.word().into(), values.len().to_string(), at(0.5), at(0.95), at(1.0)])
        });
        let misses = self.backends.iter().filter(|it| !it.on_target).map(|it| {
            let missed = it.report.targets.iter().filter(|it| !it.met).map(|verdict| {
                let measure = verdict.target.measure;
                format!("{} {}", measure.word(), cell(measure, verdict.value))
            });
            let missed: Vec<_> = missed.chain(it.disaster.then(|| "DISASTER".into())).collect();
            vec![it.report.scenario.clone(), missed.join(", "), it.description.clone()]
        });
        format!(
            "{}\n{}\n{:.1}% of {} backends are on target. Disasters: {}.\n",
            table(&["missed", "on", "backend"], misses),
            table(&["", "runs", "median", "95th percentile", "worst"], spread),
            100.0 * self.share_on_target,
            self.backends.len(),
            self.disasters,
        )
    }
}
