//! The default controller against backends that refuse or fail.

use crate::{by_seed, figures, misses};

/// The first minute against a backend that fails the share `errors` at any load.
fn failing_backend(errors: &str) -> String {
    format!(
        "duration = '60s'\n[limit]\n[traffic]\ncallers = 100\n\
         [backend]\nworkers = 20\nlatency = '50ms'\nsigma = 0.3\nerrors = '{errors}'"
    )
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
    let periods = ["2s", "11s", "25s", "30s"].into_iter();
    let kinds = [("1ms", 1), ("50ms", 1), ("200ms", 1), ("50ms", 3)];
    for (period, (rtt, burst)) in periods.flat_map(|it| kinds.map(|kind| (it, kind))) {
        let figure = figures(&format!(
            "duration = '1h'\n[limit]\n[backend]\nlatency = '{rtt}'\nrefusal_time = 0.4\n\
             rate_limit = {{ rate = '1/{period}', burst = {burst} }}"
        ));
        let measured = (figure("goodput"), figure("refused"));
        assert!(measured.0 >= 0.75 && measured.1 <= 0.2, "{period}, {burst}: {measured:?}");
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

#[test]
fn a_start_is_seldom_slowed_by_errors_at_any_load() {
    for (errors, possible) in [("12%", 0.88), ("30%", 0.7)] {
        let goodputs = by_seed("goodput", failing_backend(errors), 100..140);
        let slowed = goodputs.iter().filter(|&&it| it < 0.8 * possible).count();
        assert!(slowed <= 2, "{errors}: {goodputs:?}");
    }
}

/// The few successes look like a very slow rate limit, which would be believed for minutes.
#[test]
fn a_backend_that_failed_most_requests_for_a_while_is_soon_used_in_full_again() {
    for errors in ["60%", "75%"] {
        let scenario = format!(
            "duration = '90s'\ntargets = [{{ measure = 'goodput', from = '80s', at_least = 0.85 }}]\n\
             [limit]\n[traffic]\ncallers = 100\n\
             [backend]\nworkers = 10\nlatency = '50ms'\nsigma = 0.4\n\
             changes = [{{ at = '20s', errors = '{errors}' }}, {{ at = '50s', errors = '0%' }}]"
        );
        let late = misses(scenario, 0..20);
        // A pace that has had a few lucky successes gets the usual hold.
        assert!(late <= 2, "{errors}: {late} of 20");
    }
}

/// Ten minutes of failures must not earn the pace a hold of ten minutes.
#[test]
fn a_long_fault_is_soon_forgotten_even_if_the_backend_was_never_healthy() {
    let scenario = "duration = '750s'\ntargets = [{ measure = 'goodput', from = '720s', at_least = 0.6 }]\n\
                    [limit]\n[traffic]\ncallers = 30\n\
                    [backend]\nworkers = 4\nlatency = '200ms'\nsigma = 0.4\nerrors = '75%'\n\
                    changes = [{ at = '600s', errors = '0%' }]";
    let late = misses(scenario.into(), 0..40);
    assert!(late <= 2, "{late} of 40");
}

/// Once a background has been learnt, an alarm takes many failures, and successes come in between.
#[test]
fn a_long_fault_is_soon_forgotten_on_a_backend_that_always_fails_a_little() {
    let scenario = "duration = '850s'\ntargets = [{ measure = 'goodput', from = '820s', at_least = 0.6 }]\n\
                    [limit]\n[traffic]\ncallers = 30\n\
                    [backend]\nworkers = 4\nlatency = '200ms'\nsigma = 0.4\nerrors = '5%'\n\
                    changes = [{ at = '100s', errors = '75%' }, { at = '700s', errors = '0%' }]";
    let late = misses(scenario.into(), 0..20);
    assert!(late <= 1, "{late} of 20");
}

/// Once its burst is spent, it looks like a backend that has broken.
#[test]
fn a_slow_limit_with_a_large_burst_is_not_flooded() {
    let figure = figures(
        "duration = '1h'\n[limit]\n[traffic]\ncallers = 200\n\
         [backend]\nlatency = '50ms'\nsigma = 0.4\nrate_limit = { rate = '1/10s', burst = 100 }",
    );
    assert!(figure("refused") <= 0.12, "{}", figure("refused"));
}

/// Answers to earlier requests go on coming for far longer than the rest of the window lasts.
#[test]
fn a_rate_limit_on_slow_requests_is_used_without_waiting_for_those_in_flight() {
    let scenario = "duration = '600s'\ntargets = [{ measure = 'goodput', from = '200s', at_least = 0.75 }]\n\
                    [limit]\n[traffic]\ncallers = 500\n\
                    [backend]\nwhen_busy = 'ignore'\nlatency = '5s'\nsigma = 0.6\nrefusal_time = 0.01\n\
                    rate_limit = { rate = '10/s', window = '10s' }";
    assert_eq!(misses(scenario.into(), 0..20), 0);
}

/// A start whose first failures come close together is still slowed for a while.
#[test]
fn errors_at_any_load_seldom_build_a_backlog_of_arrivals() {
    for (errors, most) in [("10%", 1), ("15%", 8)] {
        let scenario = format!(
            "duration = '300s'\ntargets = [{{ measure = 'p99_vs_unlimited', from = '60s', at_most = 1.25 }}]\n\
             [limit]\n[traffic]\npattern = 'poisson'\nrate = '30/s'\n\
             [backend]\nworkers = 40\nlatency = '500ms'\nsigma = 0.3\nerrors = '{errors}'"
        );
        let slowed = misses(scenario, 0..60);
        assert!(slowed <= most, "{errors}: {slowed} of 60");
    }
}

#[test]
fn errors_that_have_stopped_do_not_hide_the_overload_that_follows() {
    let scenario = "duration = '10m'\ntargets = [{ measure = 'refused', from = '8m', at_most = 0.1 }]\n\
                    [limit]\nqueue = { capacity = 100, max_wait = '1s' }\n\
                    [traffic]\npattern = 'poisson'\nrate = '50/s'\n\
                    [backend]\nwhen_busy = 'shed'\nworkers = 40\nlatency = '200ms'\nsigma = 0.3\nerrors = '15%'\n\
                    changes = [{ at = '3m', errors = '0%', workers = 8 }]";
    assert_eq!(misses(scenario.into(), 0..10), 0);
}
