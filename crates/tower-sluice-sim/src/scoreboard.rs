//! The built-in scenarios against every algorithm.

use anyhow::Result;

use crate::{
    batch::{Job, run_all},
    measure::Measure,
    report::{Report, cell},
    scenario::{Algorithm, builtin},
    table::table,
};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Only these scenarios. `long-run` runs only when it is named here.
    #[arg(long, value_delimiter = ',')]
    scenario: Vec<String>,
    /// Only these algorithms.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    algorithm: Vec<Algorithm>,
    /// The warm-up scenarios, in place of the adaptive limit's.
    #[arg(long, conflicts_with_all = ["scenario", "algorithm"])]
    warmup: bool,
    /// How many seeds each figure is the mean of [default: 3; 100 for a warm-up; 1 for long-run]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    seeds: Option<u64>,
}

pub fn run(options: &Options) -> Result<Vec<Report>> {
    let mut scenarios = builtin::all()?;
    for name in &options.scenario {
        builtin::text(name)?;
    }
    scenarios.retain(|it| match &options.scenario[..] {
        [] => {
            it.warmup.is_some() == options.warmup
                && it.name != builtin::LONG_RUN
                && !it.targets.is_empty()
        }
        names => names.contains(&it.name),
    });

    let mut jobs = Vec::new();
    for scenario in scenarios {
        let is_long = scenario.name == builtin::LONG_RUN;
        let (algorithms, seeds) = match &options.algorithm[..] {
            _ if scenario.limit.is_none() => (&[][..], 100),
            [] if is_long => (&[Algorithm::Auto][..], 1),
            [] => (&Algorithm::COMPARED[..], 3),
            chosen => (chosen, if is_long { 1 } else { 3 }),
        };
        let seeds = 0..options.seeds.unwrap_or(seeds);
        jobs.push(Job { scenario, algorithms: algorithms.into(), seeds });
    }
    run_all(&jobs)
}

/// Targets bind the default controller and the warm-up, not the rivals.
fn is_judged(report: &&Report) -> bool {
    report.algorithm.is_none_or(|it| it == Algorithm::Auto)
}

pub fn meets_targets(reports: &[Report]) -> bool {
    reports.iter().filter(is_judged).flat_map(|it| &it.targets).all(|it| it.met)
}

pub fn to_text(reports: &[Report]) -> String {
    let mut header = vec!["scenario"];
    for word in reports.iter().filter_map(|it| it.algorithm).map(Algorithm::word) {
        if !header.contains(&word) {
            header.push(word);
        }
    }
    let limited =
        reports.chunk_by(|a, b| a.scenario == b.scenario).filter(|it| it[0].algorithm.is_some());
    let rows = limited.map(|reports| {
        let of =
            |word: &&str| reports.iter().find(|it| it.algorithm.map(Algorithm::word) == Some(word));
        let cells = header[1..].iter().map(|word| of(word).map_or("-".into(), summary));
        [reports[0].scenario.clone()].into_iter().chain(cells).collect()
    });
    let mut text = if header.len() > 1 { table(&header, rows) + "\n" } else { String::new() };

    let verdicts = reports.iter().filter(is_judged).flat_map(|report| {
        report
            .targets
            .iter()
            .map(|verdict| [vec![report.scenario.clone()], verdict.cells()].concat())
    });
    let verdicts: Vec<_> = verdicts.collect();
    if !verdicts.is_empty() {
        text += &table(&["scenario", "target", "measured", ""], verdicts);
    }
    text
}

fn summary(report: &Report) -> String {
    use Measure::*;

    // A run with a reference is summed up by how it compares.
    let compared = |measures: [Measure; 2], names: [&str; 2]| {
        let part = |index: usize| {
            Some(format!(
                "{}{}",
                names[index],
                measures[index].format(report.judged(measures[index])?)
            ))
        };
        Some(vec![part(0)?, part(1)?])
    };
    let mut parts = compared([TimeVsUnlimited, P99VsUnlimited], ["time ", "p99 "])
        .or_else(|| compared([GoodputVsExpert, LatencyVsExpert], ["of expert ", ""]))
        .unwrap_or_else(|| [Goodput, Latency].map(|it| cell(it, report.figure(it))).into());
    for (measure, least, name) in [(Refused, 0.000_5, "refused"), (Fairness, 0.0, "Jain")] {
        let figure = report.figure(measure).filter(|&it| it >= least);
        parts.extend(figure.map(|it| format!("{name} {}", measure.format(it))));
    }
    parts.extend(report.judged(Wait).map(|it| format!("wait {}", Wait.format(it))));
    parts.extend(report.stopped_early.then(|| "stopped".into()));
    parts.join(", ")
}
