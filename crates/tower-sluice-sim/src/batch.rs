//! Many runs, on all cores, with progress.

use std::{
    io::IsTerminal,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::{report::Report, run::run, scenario::Scenario};

/// Runs each scenario with each of its seeds. The results don't depend on the number of cores.
pub fn run_all(jobs: &[(Scenario, std::ops::Range<u64>)]) -> Result<Vec<Report>> {
    let total: usize = jobs.iter().map(|(_, seeds)| seeds.clone().count()).sum();
    let done = AtomicUsize::new(0);
    let run_one = |scenario: &Scenario, seed| {
        let recording = run(scenario, seed).with_context(|| format!("in {}", scenario.name))?;
        show_progress(done.fetch_add(1, Relaxed) + 1, total, &scenario.name);
        Ok(Report::new(scenario, &recording))
    };
    let run_seeds = |(scenario, seeds): &(Scenario, std::ops::Range<u64>)| {
        let reports: Result<Vec<_>> =
            seeds.clone().into_par_iter().map(|seed| run_one(scenario, seed)).collect();
        Ok(Report::combine(&reports?))
    };
    jobs.par_iter().with_max_len(1).map(run_seeds).collect()
}

fn show_progress(done: usize, total: usize, name: &str) {
    if std::io::stderr().is_terminal() {
        eprint!("\r{done}/{total} runs: {name:<30}{}", if done == total { "\n" } else { "" });
    } else if done * 10 / total > (done - 1) * 10 / total {
        eprintln!("{done}/{total} runs");
    }
}
