//! The `sluice-sim` command, as a user runs it.

mod classes;
mod controller;
mod failures;
mod pauses;
mod timeouts;
mod traces;
mod worlds;

use std::{
    ops::Range,
    process::{Command, Output},
};

use serde_json::Value;

fn sim(args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_sluice-sim")).args(args).output().unwrap()
}

#[track_caller]
fn stdout(args: &[&str]) -> String {
    let output = sim(args);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}\n{}", String::from_utf8_lossy(&output.stderr));
    text
}

fn json(args: &[&str]) -> Value {
    serde_json::from_str(&stdout(&[args, &["--json"]].concat())).unwrap()
}

fn with_file<T>(contents: impl AsRef<[u8]>, run: impl FnOnce(&str) -> T) -> T {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("mine.toml");
    std::fs::write(&path, contents).unwrap();
    run(path.to_str().unwrap())
}

fn figures(scenario: &str) -> impl Fn(&str) -> f64 + use<> {
    let report = with_file(scenario, |path| json(&["run", path]));
    move |name| report["figures"][name].as_f64().unwrap()
}

const SHORT: &str = "duration = '10s'\n[backend]\nworkers = 10\n[limit]\n";

/// The report of a run of `scenario` with each seed.
fn reports(scenario: String, seeds: Range<u32>) -> Vec<Value> {
    with_file(scenario, |path| {
        seeds.map(|seed| json(&["run", path, "--seed", &seed.to_string()])).collect()
    })
}

/// The `figure` of each of those.
fn by_seed(figure: &str, scenario: String, seeds: Range<u32>) -> Vec<f64> {
    reports(scenario, seeds).iter().map(|it| it["figures"][figure].as_f64().unwrap()).collect()
}

/// How many of the seeds miss the scenario's first target.
fn misses(scenario: String, seeds: Range<u32>) -> usize {
    reports(scenario, seeds).iter().filter(|it| it["targets"][0]["met"] != true).count()
}

#[test]
fn the_warm_up_meets_every_target() {
    // The first hour of `campaigns` depends on when its campaign falls, so it needs all its seeds.
    let quick = "350-x2,350-x10,350-x1000,10k-x30,1m-x2,1m-x1000,20-x10,20-x1000,light,office-hours,two-caps,\
                 default-weekdays,sparkpost-weekdays,fleet-350,fleet-10k,fleet-20,fleet-outage,\
                 campaign-10s,campaign-60s,rollout-equal,rollout-incident,rollout-errors,rollout-latency,\
                 rollout-fleet";
    for (names, seeds, targets) in [(quick, "2", 51), ("campaigns", "100", 4)] {
        let names: Vec<_> = names.split(',').map(|name| format!("warmup-{name}")).collect();
        let table = stdout(&["scoreboard", "--scenario", &names.join(","), "--seeds", seeds]);
        assert_eq!(table.matches("| met ").count(), targets, "{table}");
    }
}

#[test]
fn a_rollout_is_previewed_step_by_step() {
    let text = stdout(&["run", "warmup-rollout-latency"]);
    assert!(
        text.contains("| 0     | 0s   | 1%  ") && text.contains("is rolled back after"),
        "{text}"
    );
}

#[test]
fn the_rivals_fail_where_they_are_known_to() {
    let board = json(&[
        "scoreboard",
        "--scenario",
        "tiny",
        "--algorithm",
        "aimd,vegas,gradient2",
        "--seeds",
        "1",
    ]);
    let latencies =
        board.as_array().unwrap().iter().map(|it| it["figures"]["latency"].as_f64().unwrap());
    assert_eq!(latencies.filter(|&latency| latency > 1.5).count(), 3);
}

#[test]
fn the_sweep_reports_on_random_worlds_of_each_kind() {
    let sweep = json(&["sweep", "--backends", "15", "--max-workers", "60"]);
    let backends = sweep["backends"].as_array().unwrap();
    for figure in ["goodput_vs_expert", "p99_vs_unlimited"] {
        assert!(backends.iter().any(|it| it["figures"][figure].is_f64()), "{figure}");
    }
    assert!(backends.iter().any(|it| it["figures"]["refused"].as_f64().unwrap() > 0.0));
    assert_eq!(sweep["disasters"], 0);

    let unlimited = json(&[
        "sweep",
        "--backends",
        "6",
        "--only",
        "saturated",
        "--max-workers",
        "60",
        "--algorithm",
        "unlimited",
    ]);
    assert_eq!(unlimited["disasters"], unlimited["backends"].as_array().unwrap().len());
}

#[test]
fn the_classic_reference_case_is_reproduced() {
    let rows = json(&["classic"]);
    let figure = |row: usize, name: &str| rows[row][name].as_u64().unwrap();
    assert!(
        (440..=460).contains(&figure(0, "median")) && (353..=358).contains(&figure(1, "median"))
    );
    assert!(figure(2, "highest") <= 350 && figure(3, "highest") <= 350);
}

#[test]
fn a_seed_repeats_exactly() {
    with_file(SHORT, |path| {
        assert_eq!(json(&["run", path]), json(&["run", path]));
        assert_ne!(json(&["run", path]), json(&["run", path, "--seed", "1"]));
    });
}

#[test]
fn service_times_below_a_timer_tick_are_not_distorted() {
    let figure = figures(
        "duration = '2s'\n[backend]\nworkers = 4\nlatency = '300us'\n[limit]\nalgorithm = 'fixed'\nmax = 8",
    );
    assert!((figure("goodput") - 1.0).abs() < 0.005 && (figure("latency") - 2.0).abs() < 0.01);
}

#[test]
fn a_bucket_paces_and_refuses() {
    let figure = figures(
        "duration = '60s'\n[backend]\nworkers = 4\n[traffic]\npattern = 'poisson'\nrate = '200/s'\n\
         [bucket]\nrate = '100/s'\ncapacity = 20",
    );
    assert!((figure("goodput") - 0.5).abs() < 0.01 && (figure("rejected") - 0.5).abs() < 0.02);
}

#[test]
fn a_built_in_scenario_can_be_copied_and_saved_by_windows() {
    assert!(stdout(&["list"]).contains("| slow-429 "));
    let copy = format!("\u{feff}{}", stdout(&["show", "slow-429"]).replace('\n', "\r\n"));
    assert_eq!(
        with_file(copy, |path| json(&["run", path]))["figures"],
        json(&["run", "slow-429"])["figures"]
    );
}

#[test]
fn plots_show_the_run_and_a_preview_gives_the_finishing_day() {
    with_file(SHORT, |path| {
        let plot = format!("{path}.svg");
        stdout(&["run", path, "--plot", &plot]);
        let svg = std::fs::read_to_string(&plot).unwrap();
        assert!(
            ["limit", "in flight", "latency", "goodput", "queue"]
                .iter()
                .all(|label| svg.contains(label))
        );

        assert!(
            stdout(&["run", "warmup-preview", "--plot", &plot])
                .contains("finishes at the end of day 18")
        );
        assert!(std::fs::read_to_string(&plot).unwrap().contains("planned"));
    });
}

#[test]
fn a_bad_file_is_refused_with_the_line_the_key_and_what_is_allowed() {
    for (tail, expected) in [
        ("[backend]\nwokers = 4", ["line 3", "wokers", "`workers`"]),
        ("[backend]\nworkers = 0", ["line 3", "workers", "from 1 to 1,000,000"]),
        ("[backend]\nlatency = 20", ["line 3", "latency", "with a unit"]),
        (
            "[backend]\nlatency = '18446744073709551615s 1000000000ns'",
            ["line 3", "latency", "10 years"],
        ),
        ("[backend]\nerrors = nan", ["line 3", "errors", "from 0 to 1"]),
        ("[backend]\n[limit]\nalgorithm = 'bbr'", ["line 4", "algorithm", "gradient2"]),
        ("[backend]\n[limit]\nmax = 5\ninitial = 9", ["line 5", "initial", "to the maximum, 5"]),
        (
            "[backend]\n[traffic]\npattern = 'poisson'",
            ["line 4", "traffic.pattern", "needs a `rate`"],
        ),
        (
            "[backend]\nrate_limit = { rate = '5/s' }",
            ["line 3", "backend.rate_limit", "either a `burst`"],
        ),
        (
            "[backend]\npauses = { every = '1s', length = '2s' }",
            ["line 3", "backend.pauses", "shorter"],
        ),
        ("[backend]\n[traffic]\npattern = 'trace'", ["line 3", "traffic.trace", "must be set"]),
        ("[backend]\n[bucket]\nrate = 'fast'", ["line 4", "`rate`", "100/s"]),
        (
            "[backend]\nworkers = 1000000\nlatency = '1us'",
            ["line 1", "duration", "at most 200000000"],
        ),
    ] {
        let output = with_file(format!("duration = '1m'\n{tail}"), |path| sim(&["run", path]));
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{tail}");
        assert!(
            message.contains("mine.toml") && expected.iter().all(|part| message.contains(part)),
            "{message}"
        );
    }
}
