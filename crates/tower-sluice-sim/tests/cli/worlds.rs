//! The model backends and traffic against what theory says of them.

use crate::{figures, json, with_file};

#[track_caller]
fn assert_near(measured: f64, expected: f64) {
    assert!((measured / expected - 1.0).abs() < 0.03, "{measured} for {expected}");
}

fn with_limit(limit: usize, backend: &str) -> impl Fn(&str) -> f64 + use<> {
    figures(&format!(
        "duration = '100s'\n[limit]\nalgorithm = 'fixed'\nmax = {limit}\n[backend]\n{backend}"
    ))
}

#[test]
fn a_backend_that_is_kept_full_serves_its_stated_capacity() {
    for world in [
        "drift = { factor = 2, every = '7s' }",
        "slow = { share = 0.2, latency = '200ms', flips = { to = 0.9, every = '15s' } }",
        "replicas = 3\nslow_replica = 2",
        "cache = { hits = 0.7, latency = '1ms' }",
        "latency = '500ms'\nbatching = { step = '5ms', per_request = '1ms' }",
        "stream = { headers = 'before_queue', first_data = 0.1 }",
        "pauses = { every = '10s', length = '3s' }",
        "autoscale = { after = '20s' }",
    ] {
        assert_near(with_limit(60, &format!("workers = 8\n{world}"))("goodput"), 1.0);
    }
}

#[test]
fn a_batch_is_as_slow_as_its_steps() {
    let figure = with_limit(21, "latency = '1s'\nbatching = { step = '9ms', per_request = '1ms' }");
    assert_near(figure("latency"), 3.0);
}

#[test]
fn a_fixed_window_refuses_the_rest_of_each_window() {
    let figure = figures(
        "duration = '100s'\n[backend]\nrate_limit = { rate = '50/s', window = '10s' }\n\
         [traffic]\npattern = 'poisson'\nrate = '200/s'",
    );
    assert_near(figure("goodput"), 1.0);
    assert_near(figure("refused"), 0.75);
}

#[test]
fn surges_and_fan_outs_add_to_the_rate() {
    let figure = figures(
        "duration = '101s'\n[backend]\n[traffic]\npattern = 'poisson'\nrate = '250/s'\n\
         surges = { every = '10s', length = '2s', factor = 6 }\nfan_out = { every = '2s', size = 500 }",
    );
    assert_near(figure("goodput"), (250.0 + 250.0 + 250.0) / 2_500.0);
}

#[test]
fn the_whole_time_includes_the_wait_and_is_compared_with_the_same_calls_unlimited() {
    let scenario = "duration = '3000s'\n[backend]\nlatency = '20ms'\ndistribution = 'exponential'\n\
                    [traffic]\npattern = 'poisson'\nrate = '25/s'\n[limit]\nalgorithm = 'fixed'\nmax = 1";
    let report = with_file(scenario, |path| json(&["run", path, "--compare"]));
    let figure = |name: &str| report["figures"][name].as_f64().unwrap();
    // One server that is half busy doubles the time, which stays exponential.
    assert_near(figure("time"), 0.04);
    assert_near(figure("time_vs_unlimited"), 2.0);
    assert!((figure("p99") / (0.04 * 100f64.ln()) - 1.0).abs() < 0.1);
}

#[test]
fn the_expert_stops_where_a_tenth_more_gives_under_three_percent() {
    let expert = |backend: &str| {
        let scenario = format!("duration = '600s'\n[limit]\n[backend]\nlatency = '1s'\n{backend}");
        with_file(scenario, |path| json(&["run", path, "--compare"]))["expert_limit"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(expert("workers = 40"), 40);
    // Throughput is n / (20 + n), which a tenth more raises by 3% at n = 41.
    let batching = expert("workers = 200\nbatching = { step = '20ms', per_request = '1ms' }");
    assert!((37..=47).contains(&batching), "{batching}");
}

#[test]
fn a_call_may_end_at_the_last_instant_of_a_run() {
    let figure = figures(
        "duration = '2s'\n[backend]\nworkers = 1\nlatency = '10s'\n\
         [traffic]\npattern = 'poisson'\nrate = '1/h'\nfan_out = { every = '1s', size = 5 }\n\
         [limit]\nalgorithm = 'fixed'\nmax = 1\nqueue = { capacity = 10, max_wait = '1s' }",
    );
    assert_eq!(figure("goodput"), 0.0);
}
