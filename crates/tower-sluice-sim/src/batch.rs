//! Many runs, on all cores, with progress.

use std::{
    io::IsTerminal,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::{
    reference::References,
    report::Report,
    run::run,
    scenario::{Algorithm, Scenario},
};

pub struct Job {
    pub scenario: Scenario,
    /// Each runs in place of the scenario's own. With none, the scenario runs as it is.
    pub algorithms: Vec<Algorithm>,
    pub seeds: Range<u64>,
}

/// Gives a report for each algorithm of each job. They don't depend on the number of cores.
pub fn run_all(jobs: &[Job]) -> Result<Vec<Report>> {
    let total: usize = jobs.iter().map(|job| job.seeds.clone().count()).sum();
    let done = AtomicUsize::new(0);
    let run_seed = |Job { scenario, algorithms, .. }: &Job, seed| -> Result<Vec<Report>> {
        let references = References::run(scenario, seed, false)?;
        let mut variants: Vec<_> =
            algorithms.iter().map(|&it| scenario.with_algorithm(it)).collect();
        variants.extend(algorithms.is_empty().then(|| scenario.clone()));
        let report = |it: &Scenario| Ok(Report::new(it, &run(it, seed)?, &references));
        let reports = variants.par_iter().map(report).collect();
        show_progress(done.fetch_add(1, Relaxed) + 1, total, &scenario.name);
        reports
    };
    let run_job = |job: &Job| -> Result<Vec<Report>> {
        let by_seed: Result<Vec<_>> =
            job.seeds.clone().into_par_iter().map(|seed| run_seed(job, seed)).collect();
        let by_seed = by_seed.with_context(|| format!("in {}", job.scenario.name))?;
        let of_variant =
            |index| by_seed.iter().map(|it| Report::clone(&it[index])).collect::<Vec<_>>();
        Ok((0..by_seed[0].len()).map(|index| Report::combine(&of_variant(index))).collect())
    };
    Ok(jobs.par_iter().with_max_len(1).map(run_job).collect::<Result<Vec<_>>>()?.concat())
}

fn show_progress(done: usize, total: usize, name: &str) {
    if std::io::stderr().is_terminal() {
        eprint!("\r{done}/{total} runs: {name:<30}{}", if done == total { "\n" } else { "" });
    } else if done * 10 / total > (done - 1) * 10 / total {
        eprintln!("{done}/{total} runs");
    }
}
