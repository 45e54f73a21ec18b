//! `sluice-sim` runs tower-sluice's real layers against model backends and traffic, on virtual time.

mod backend;
mod batch;
mod classes;
mod classic;
mod engine;
mod measure;
mod plot;
mod reference;
mod report;
mod rivals;
mod rollout;
mod run;
mod scenario;
mod scoreboard;
mod stack;
mod store;
mod sweep;
mod table;
mod traffic;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::{Parser, Subcommand};
use serde::Serialize;

use self::{
    reference::References,
    report::Report,
    scenario::{Algorithm, Scenario, builtin},
    table::table,
};

/// Runs tower-sluice's real layers against model backends and traffic, on virtual time.
#[derive(Debug, Parser)]
#[command(name = "sluice-sim", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON in place of tables.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run one scenario. With a warm-up in it, this previews the plan.
    Run {
        /// A TOML file, or the name of a built-in scenario.
        file: PathBuf,
        /// Draw the run to this SVG file.
        #[arg(long, value_name = "FILE.svg")]
        plot: Option<PathBuf>,
        /// The seed of all random choices.
        #[arg(long, default_value_t = 0)]
        seed: u64,
        /// Use this algorithm in place of the scenario's.
        #[arg(long, ignore_case = true)]
        algorithm: Option<Algorithm>,
        /// Compare with no limit, or for saturating traffic with an expert's fixed limit.
        #[arg(long)]
        compare: bool,
    },
    /// Run the built-in scenarios against every algorithm. Exits with 1 if a target is missed.
    Scoreboard(scoreboard::Options),
    /// Run one algorithm on many random backends.
    Sweep(sweep::Options),
    /// Run the classic warm-up controller's reference case, beside the layer.
    Classic,
    /// List the built-in scenarios.
    List,
    /// Print a built-in scenario, to copy and change.
    Show {
        /// Its name, from `list`.
        name: String,
    },
}

fn main() -> ExitCode {
    execute(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

fn execute(Cli { command, json }: Cli) -> Result<ExitCode> {
    fn render<T: Serialize + ?Sized>(
        json: bool,
        value: &T,
        to_text: impl FnOnce(&T) -> String,
    ) -> Result<String> {
        Ok(if json { serde_json::to_string_pretty(value)? + "\n" } else { to_text(value) })
    }

    let mut code = ExitCode::SUCCESS;
    let output = match command {
        Command::Run { file, plot, seed, algorithm, compare } => {
            let mut scenario = Scenario::load(&file)?;
            if let Some(algorithm) = algorithm {
                scenario = scenario.with_algorithm(algorithm);
            }
            let recording = run::run(&scenario, seed)?;
            let report =
                Report::new(&scenario, &recording, &References::run(&scenario, seed, compare)?);
            if let Some(path) = plot {
                plot::draw(&path, &scenario, &recording, report.warmup.as_ref())?;
            }
            render(json, &report, Report::to_text)?
        }
        Command::Scoreboard(options) => {
            let reports = scoreboard::run(&options)?;
            if !scoreboard::meets_targets(&reports) {
                code = ExitCode::FAILURE;
            }
            render(json, &reports[..], scoreboard::to_text)?
        }
        Command::Sweep(options) if options.show => options.first_scenario(),
        Command::Sweep(options) => render(json, &sweep::run(&options)?, sweep::Sweep::to_text)?,
        Command::Classic => render(json, &classic::run()?[..], classic::to_text)?,
        Command::List => {
            let rows: Vec<_> =
                builtin::all()?.into_iter().map(|it| vec![it.name, it.description]).collect();
            render(json, &rows, |rows| table(&["scenario", "description"], rows.clone()))?
        }
        Command::Show { name } => builtin::text(&name)?.into(),
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(code),
    }
}
