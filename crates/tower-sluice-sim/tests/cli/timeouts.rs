//! The default controller against backends whose requests time out.

use crate::misses;

/// Its timeouts come 26 s after it has recovered.
#[test]
fn a_backend_that_hung_for_a_moment_is_not_held_back_afterwards() {
    let scenario = "duration = '360s'\ntargets = [{ measure = 'p99_vs_unlimited', from = '160s', at_most = 1.25 }]\n\
                    [limit]\n[traffic]\npattern = 'poisson'\nrate = '5/s'\ntimeout = '30s'\n\
                    [backend]\nworkers = 20\nlatency = '2s'\nsigma = 0.3\n\
                    changes = [{ at = '100s', hangs = true }, { at = '104s', hangs = false }]";
    assert_eq!(misses(scenario.into(), 0..20), 0);
}

/// The backlog then causes timeouts of its own, while the rate so far is only that of the ramp.
#[test]
fn a_long_hang_is_not_taken_for_a_rate_limit() {
    let scenario = "duration = '80s'\ntargets = [{ measure = 'goodput', from = '55s', at_least = 0.75 }]\n\
                    [limit]\n[traffic]\npattern = 'poisson'\nrate = '250/s'\ntimeout = '300ms'\n\
                    [backend]\nworkers = 12\nlatency = '40ms'\nsigma = 0.3\n\
                    changes = [{ at = '10s', hangs = true }, { at = '45s', hangs = false }]";
    assert_eq!(misses(scenario.into(), 0..20), 0);
}

/// The hits keep the mean time far below that of a refusal.
#[test]
fn slow_refusals_behind_a_cache_are_still_taken_for_a_rate_limit() {
    let scenario = "duration = '10m'\ntargets = [{ measure = 'refused', from = '100s', at_most = 0.1 }]\n\
                    [limit]\n[traffic]\ncallers = 100\n\
                    [backend]\nwhen_busy = 'ignore'\nlatency = '2s'\nsigma = 0.3\n\
                    cache = { hits = 0.97, latency = '1ms' }\nrate_limit = { rate = '5/s', window = '10s' }";
    assert_eq!(misses(scenario.into(), 0..10), 0);
}

/// The timeout is about the 99th percentile, so even a short queue makes most requests fail.
#[test]
fn a_tight_timeout_does_not_keep_a_backlog_going() {
    let scenario = "duration = '180s'\ntargets = [{ measure = 'p99_vs_unlimited', from = '60s', at_most = 3 }]\n\
                    [limit]\n[traffic]\npattern = 'poisson'\nrate = '100/s'\ntimeout = '625ms'\n\
                    [backend]\nworkers = 83\nlatency = '500ms'";
    let slowed = misses(scenario.into(), 0..20);
    assert!(slowed <= 1, "{slowed} of 20");
}

/// Nearly all that it accepts is answered five times as fast as a refusal.
#[test]
fn refusals_that_are_slower_than_any_success_are_not_let_off_at_each_test_of_the_limit() {
    let scenario = "duration = '400s'\ntargets = [{ measure = 'sent', from = '40s', at_most = 11.8 }]\n\
                    [limit]\n[traffic]\ncallers = 500\n\
                    [backend]\nwhen_busy = 'ignore'\nlatency = '2500ms'\nrefusal_time = 1.0\n\
                    cache = { hits = 0.9999, latency = '500ms' }\nrate_limit = { rate = '10/s', window = '10s' }";
    assert_eq!(misses(scenario.into(), 0..10), 0);
}
