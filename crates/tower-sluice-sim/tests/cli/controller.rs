//! The default controller against its targets.

use crate::{by_seed, figures, json, misses, stdout, with_file};

/// A start against streams whose lengths vary, and whose first data comes after a twentieth.
fn streaming_backend(when_busy: &str, latency: &str, duration: &str) -> String {
    format!(
        "duration = '{duration}'\n[limit]\n[traffic]\ncallers = 1000\n\
         [backend]\nworkers = 14\nwhen_busy = '{when_busy}'\nlatency = '{latency}'\n\
         distribution = 'exponential'\nstream = {{ headers = 'before_queue', first_data = 0.05 }}"
    )
}

#[test]
fn it_meets_every_target_of_the_scoreboard() {
    let table = stdout(&["scoreboard", "--algorithm", "auto", "--seeds", "1"]);
    assert_eq!(table.matches("| met ").count(), 91, "{table}");
}

/// Each seed starts at another time on the wall clock, which the controller's halves lie on.
#[test]
fn it_meets_them_in_each_run_whatever_the_phase_of_the_wall_clock() {
    for name in "drift,changing-mix,replicas,batching,slow-requests,fan-out,drift-full,cache-full,\
                 capacity-fall,streams,token-bucket,very-slow-429,dead"
        .split(',')
    {
        for seed in ["1", "2", "3"] {
            let report = stdout(&["run", name, "--seed", seed]);
            assert!(report.contains("| met ") && !report.contains("MISSED"), "{seed}: {report}");
        }
    }
}

#[test]
fn it_still_protects_when_the_limit_has_long_been_wide_open() {
    let scenario = stdout(&["show", "demand-jump"]) + "initial = 2000";
    let report = with_file(scenario, |path| json(&["run", path]));
    assert!(report["targets"].as_array().unwrap().iter().all(|it| it["met"] == true), "{report}");
}

#[test]
fn it_handles_backends_beyond_the_scoreboard() {
    for (backend, goodput, latency) in [
        ("when_busy = 'share'\nsigma = 0.8", 0.95, 1.3),
        ("sigma = 0", 0.95, 1.3),
        ("when_busy = 'shed'\nrefusal_time = 0.005", 0.96, 1.05),
        ("path_delay = '80ms'", 0.9, 1.2),
        ("errors = '20%'", 0.7, 1.3),
        ("[[backend.changes]]\nat = '10s'\nerrors = '5%'", 0.88, 1.2),
        ("[[backend.changes]]\nat = '10s'\nlatency = '25ms'", 0.94, 1.2),
        ("[[backend.changes]]\nat = '10s'\nlatency = '8ms'", 0.95, 1.25),
    ] {
        let figure = figures(&format!("duration = '40s'\n[limit]\n[backend]\n{backend}"));
        let measured = (figure("goodput"), figure("latency"));
        assert!(measured.0 >= goodput && measured.1 <= latency, "{backend}: {measured:?}");
    }
}

/// The first few requests may all be cache hits, which makes the next ones look queued.
#[test]
fn a_lucky_start_seldom_ends_the_doubling() {
    for (duration, backend) in [
        ("1500ms", "cache = { hits = 0.7, latency = '701us' }"),
        (
            "3s",
            "cache = { hits = 0.3, latency = '701us' }\n\
             stream = { headers = 'before_queue', first_data = 0.05 }",
        ),
    ] {
        let scenario = format!(
            "duration = '{duration}'\n[limit]\n[traffic]\ncallers = 320\n\
             [backend]\nworkers = 40\nlatency = '14ms'\nsigma = 0.59\n{backend}"
        );
        let starved =
            by_seed("goodput", scenario, 1_000..1_100).into_iter().filter(|&it| it < 0.6).count();
        assert!(starved <= 5, "{backend}: {starved} of 100");
    }
}

/// A start that has seen none of them takes the first few for a long queue.
#[test]
fn rare_slow_requests_seldom_keep_a_batching_server_nearly_idle() {
    let scenario = "duration = '100s'\n[limit]\n[traffic]\ncallers = 400\n\
                    [backend]\nworkers = 48\nlatency = '18ms'\n\
                    batching = { step = '1349us', per_request = '41us' }\n\
                    slow = { share = 0.11, latency = '464ms' }";
    let goodputs = by_seed("goodput", scenario.into(), 0..60);
    assert!(goodputs.iter().filter(|&&it| it < 0.4).count() <= 3, "{goodputs:?}");
}

/// Their first data comes within the shortest time that counts, even on a swamped backend.
#[test]
fn short_streams_are_timed_to_their_end() {
    let latencies = by_seed("latency", streaming_backend("share", "1500us", "1500ms"), 0..20);
    assert!(latencies.iter().all(|&it| it <= 1.35), "{latencies:?}");
}

/// The first streams to be timed to their end are few, and may all be short.
#[test]
fn the_first_whole_streams_do_not_end_the_doubling_early() {
    let goodputs = by_seed("goodput", streaming_backend("queue", "100ms", "100s"), 0..20);
    assert!(goodputs.iter().all(|&it| it >= 0.85), "{goodputs:?}");
}

/// Each of these random worlds offers false evidence for holding requests back.
#[test]
fn it_is_not_misled_into_starving_a_backend() {
    for (number, trap, least) in [
        ("281", "it speeds up by itself during a cut", 0.7),
        ("835", "it has rare errors that no pace stops", 0.85),
        ("1050", "it sheds above a fixed number, while its requests change in size", 0.7),
        ("5126", "its requests become five times slower at any load", 0.85),
        ("10791", "they do so just after a queue was seen, which calls for one cut only", 0.7),
    ] {
        let sweep = json(&["sweep", "--first", number, "--backends", "1"]);
        let goodput = sweep["backends"][0]["figures"]["goodput_vs_expert"].as_f64().unwrap();
        assert!(goodput >= least, "{trap}: {goodput}");
    }
}

/// The mean of a few such requests is too rough to show a queue before it is many times too long.
#[test]
fn clients_whose_requests_vary_widely_do_not_double_on_into_a_long_queue() {
    for number in ["10060", "10345", "11710"] {
        let sweep = json(&["sweep", "--first", number, "--backends", "1"]);
        let latency = sweep["backends"][0]["figures"]["latency_vs_expert"].as_f64().unwrap();
        assert!(latency <= 3.0, "{number}: {latency}");
    }
}

/// Each newcomer finds the backend full, and can't see a queue until it has added much to it.
#[test]
fn a_crowd_does_not_settle_on_the_queue_that_its_start_has_made() {
    let scenario = "duration = '30s'\n[limit]\n[traffic]\ncallers = 200\nclients = 8\n\
                    join_every = '200ms'\n\
                    [backend]\nworkers = 24\nlatency = '50ms'\ndistribution = 'exponential'";
    let mean = by_seed("latency", scenario.into(), 0..12).iter().sum::<f64>() / 12.0;
    assert!(mean <= 1.5, "{mean}");
}

/// With these seeds, a few slow requests come in the lull after the first fan-out.
#[test]
fn a_lull_between_fan_outs_does_not_end_the_doubling() {
    for (latency, sigma, seed) in [("100ms", 1.0, 3_896), ("20ms", 0.6, 4_557)] {
        let scenario = format!(
            "duration = '12m'\ntargets = [{{ measure = 'p99_vs_unlimited', from = '4m', at_most = 1.25 }}]\n\
             [limit]\n[traffic]\npattern = 'poisson'\nrate = '6/m'\nfan_out = {{ every = '60s', size = 25 }}\n\
             [backend]\nwhen_busy = 'ignore'\nlatency = '{latency}'\nsigma = {sigma:?}"
        );
        assert_eq!(misses(scenario, seed..seed + 1), 0, "{latency}");
    }
}
