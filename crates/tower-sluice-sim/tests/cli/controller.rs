//! The default controller against its targets.

use std::ops::Range;

use crate::{figures, json, stdout, with_file};

/// The `figure` of a run of `scenario` with each seed.
fn by_seed(figure: &str, scenario: String, seeds: Range<u32>) -> Vec<f64> {
    with_file(scenario, |path| {
        let run = |seed: u32| json(&["run", path, "--seed", &seed.to_string()]);
        seeds.map(|seed| run(seed)["figures"][figure].as_f64().unwrap()).collect()
    })
}

/// The first minute against a backend that fails the share `errors` at any load.
fn failing_backend(errors: &str) -> String {
    format!(
        "duration = '60s'\n[limit]\n[traffic]\ncallers = 100\n\
         [backend]\nworkers = 20\nlatency = '50ms'\nsigma = 0.3\nerrors = '{errors}'"
    )
}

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
fn it_keeps_to_token_buckets_from_slow_to_fast() {
    for (rate, burst, seconds) in [
        (5, 1, 300),
        (5, 50, 300),
        (100, 1, 300),
        (100, 1_000, 120),
        (5_000, 100, 100),
        (5_000, 50_000, 60),
    ] {
        for (rtt, refusal) in [("1ms", 1.0), ("200ms", 0.1), ("200ms", 1.0)] {
            let figure = figures(&format!(
                "duration = '{seconds}s'\n[limit]\n[backend]\nwhen_busy = 'ignore'\nlatency = '{rtt}'\n\
                 refusal_time = {refusal}\nrate_limit = {{ rate = '{rate}/s', burst = {burst} }}"
            ));
            let measured = (figure("goodput"), figure("refused"));
            assert!(
                measured.0 >= 0.8 && measured.1 <= 0.1,
                "{rate}/s, {burst}, {rtt}: {measured:?}"
            );
        }
    }
}

/// A limit of 1 is never refused there and a limit of 2 is, as if the backend had one worker.
#[test]
fn a_rate_limit_that_allows_between_one_and_two_in_flight_is_used_in_full() {
    for (burst, sigma) in [(1, 0.0), (1, 0.4), (2, 0.0), (2, 0.4), (4, 0.4)] {
        let figure = figures(&format!(
            "duration = '200s'\n[limit]\n[backend]\nlatency = '80ms'\nsigma = {sigma}\n\
             refusal_time = 0.5\nrate_limit = {{ rate = '20/s', burst = {burst} }}"
        ));
        let measured = (figure("goodput"), figure("refused"));
        assert!(measured.0 >= 0.85 && measured.1 <= 0.1, "{burst}, {sigma}: {measured:?}");
    }
}

#[test]
fn it_does_not_sleep_through_the_next_window_of_a_rate_limit() {
    let scenario = "duration = '200s'\n[limit]\n[backend]\nlatency = '8ms'\nsigma = 0.4\n\
                    refusal_time = 0.1\nrate_limit = { rate = '5/s', window = '10s' }";
    let goodputs = by_seed("goodput", scenario.into(), 0..20);
    assert!(goodputs.iter().all(|&it| it >= 0.8), "{goodputs:?}");
}

#[test]
fn a_few_background_errors_do_not_bring_a_slow_pace_down_step_by_step() {
    let scenario = "duration = '200s'\n[limit]\n[backend]\nlatency = '100ms'\nsigma = 0.3\n\
                    errors = '3%'\nrefusal_time = 0.3\nrate_limit = { rate = '9/s', burst = 2 }";
    let goodputs = by_seed("goodput", scenario.into(), 0..20);
    assert!(goodputs.iter().all(|&it| it >= 0.7), "{goodputs:?}");
}

/// Its first refusals come at a twentieth of its rate, so most of the rate is found by rising.
#[test]
fn a_pace_rises_to_a_rate_limit_despite_a_few_background_errors() {
    let scenario = "duration = '200s'\n[limit]\n[backend]\nlatency = '200ms'\nsigma = 0.3\n\
                    errors = '3%'\nrefusal_time = 0.1\nrate_limit = { rate = '100/s', burst = 1 }";
    let goodputs = by_seed("goodput", scenario.into(), 0..40);
    assert!(goodputs.iter().filter(|&&it| it < 0.5).count() <= 2, "{goodputs:?}");
}

#[test]
fn background_errors_do_not_hide_the_number_in_flight_at_which_a_backend_sheds() {
    let scenario = "duration = '40s'\n[limit]\n[traffic]\ncallers = 200\n\
                    [backend]\nwhen_busy = 'shed'\nworkers = 40\nlatency = '40ms'\nsigma = 0.9\n\
                    errors = '4%'\nrefusal_time = 0.5";
    let mean = by_seed("goodput", scenario.into(), 0..10).iter().sum::<f64>() / 10.0;
    assert!(mean >= 0.84, "{mean} of a possible 0.96");
}

#[test]
fn clients_of_a_backend_that_sheds_load_do_not_drive_up_the_share_that_it_refuses() {
    let scenario = "duration = '40s'\n[limit]\n[traffic]\ncallers = 200\nclients = 6\n\
                    [backend]\nwhen_busy = 'shed'\nworkers = 40\nlatency = '20ms'\nsigma = 0.9\n\
                    refusal_time = 0.05";
    let refused = by_seed("refused", scenario.into(), 0..6);
    assert!(refused.iter().all(|&it| it <= 0.15), "{refused:?}");
}

#[test]
fn it_keeps_to_very_slow_limits_with_no_hint() {
    for (period, rtt) in
        [("2s", "1ms"), ("2s", "200ms"), ("11s", "50ms"), ("30s", "1ms"), ("30s", "200ms")]
    {
        let figure = figures(&format!(
            "duration = '1h'\n[limit]\n[backend]\nlatency = '{rtt}'\nrefusal_time = 0.4\n\
             rate_limit = {{ rate = '1/{period}', burst = 1 }}"
        ));
        let measured = (figure("goodput"), figure("refused"));
        assert!(measured.0 >= 0.75 && measured.1 <= 0.2, "{period}, {rtt}: {measured:?}");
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

/// The first failures may come close together by chance, and look like those of a rate limit.
#[test]
fn errors_that_no_pace_stops_do_not_bring_a_cold_start_to_a_halt() {
    for (seed, goodput) in by_seed("goodput", failing_backend("20%"), 0..60).into_iter().enumerate()
    {
        assert!(goodput >= 0.3, "seed {seed}: {goodput}");
    }
}

/// Long runs of failures come by chance there, and must not each cost a new series of cuts.
#[test]
fn a_backend_that_fails_two_fifths_at_any_load_gives_most_of_what_it_can() {
    let mean = by_seed("goodput", failing_backend("40%"), 0..40).iter().sum::<f64>() / 40.0;
    assert!(mean >= 0.46, "{mean} of a possible 0.6");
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
