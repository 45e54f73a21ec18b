//! The default controller against backends whose refusals ask for a pause.

use crate::{by_seed, figures};

/// A pause outlasts the first ceilings, and every caller is waiting by its end.
#[test]
fn those_who_wait_out_a_retry_delay_do_not_all_go_at_once() {
    for (shape, delay) in [
        ("burst = 50", "1s"),
        ("window = '1s'", "1s"),
        ("window = '10s'", "5s"),
        ("window = '10s'", "100ms"),
    ] {
        let figure = figures(&format!(
            "duration = '600s'\n[limit]\n[traffic]\ncallers = 300\n\
             [backend]\nwhen_busy = 'ignore'\nlatency = '5ms'\nsigma = 0.3\nrefusal_time = 1\n\
             rate_limit = {{ rate = '30/s', {shape}, retry_after = '{delay}' }}"
        ));
        let measured = (figure("goodput"), figure("refused"));
        assert!(measured.0 >= 0.6 && measured.1 <= 0.1, "{shape}, {delay}: {measured:?}");
    }
}

#[test]
fn a_quota_is_mostly_used_though_each_refusal_costs_a_long_pause() {
    for (shape, delay, least) in [
        ("burst = 3, tells_wait = true", "0s", 0.85),
        ("burst = 3", "5s", 0.7),
        ("burst = 50", "30s", 0.6),
        ("window = '1s'", "5s", 0.7),
    ] {
        let scenario = format!(
            "duration = '20m'\n[limit]\n[traffic]\ncallers = 300\n\
             [backend]\nlatency = '50ms'\nsigma = 0.3\n\
             rate_limit = {{ rate = '30/s', {shape}, retry_after = '{delay}' }}"
        );
        let goodputs = by_seed("goodput", scenario, 0..3);
        assert!(goodputs.iter().all(|&it| it >= least), "{shape}, {delay}: {goodputs:?}");
    }
}

#[test]
fn a_backend_that_sheds_load_with_a_delay_is_seldom_made_to() {
    for (delay, least) in [("1s", 0.9), ("5s", 0.85)] {
        let figure = figures(&format!(
            "duration = '600s'\n[limit]\n[traffic]\ncallers = 100\n\
             [backend]\nwhen_busy = 'shed'\nworkers = 8\nlatency = '50ms'\nsigma = 0.3\n\
             retry_after = '{delay}'"
        ));
        assert!(figure("goodput") >= least, "{delay}: {}", figure("goodput"));
    }
}

/// The backlog of one pause must not cause the next, for ever.
#[test]
fn demand_for_half_of_a_quota_is_not_left_to_pile_up() {
    let scenario = "duration = '30m'\n[limit]\n[traffic]\npattern = 'poisson'\nrate = '10/s'\n\
                    [backend]\nlatency = '20ms'\nsigma = 0.3\n\
                    rate_limit = { rate = '20/s', burst = 5, retry_after = '10s' }";
    let times = by_seed("time", scenario.into(), 0..5);
    assert!(times.iter().all(|&it| it <= 20.0), "{times:?}");
}

/// Each of its failures cuts the pace, and what lucky successes earn must not outlast the fault.
#[test]
fn a_backend_whose_errors_asked_for_pauses_is_soon_used_in_full_again() {
    let scenario = "duration = '400s'\n[limit]\n[traffic]\ncallers = 100\n\
                    [backend]\nworkers = 4\nlatency = '100ms'\nsigma = 0.3\nretry_after = '1s'\n\
                    changes = [{ at = '50s', errors = '50%' }, { at = '170s', errors = '0%' }]";
    let goodputs = by_seed("goodput", scenario.into(), 0..20);
    assert!(goodputs.iter().all(|&it| it >= 0.45), "{goodputs:?}");
}

/// Each of them would cut the pace that the fault left behind, and they go on at any pace.
#[test]
fn rare_errors_that_ask_for_pauses_do_not_keep_a_pace_down_after_a_fault() {
    let goodputs = |fault: &str| {
        let scenario = format!(
            "duration = '20m'\n[limit]\n[traffic]\ncallers = 300\n\
             [backend]\nworkers = 20\nlatency = '100ms'\nsigma = 0.3\nerrors = '1%'\nretry_after = '1s'\n\
             changes = [{{ at = '20s', errors = '{fault}' }}, {{ at = '50s', errors = '1%' }}]"
        );
        by_seed("goodput", scenario, 0..6)
    };
    let (with, without) = (goodputs("40%"), goodputs("1%"));
    assert!(with.iter().zip(&without).all(|(a, b)| *a >= 0.8 * b), "{with:?}, {without:?}");
}

#[test]
fn a_quota_that_tells_its_wait_is_not_asked_again_before_its_next_window() {
    let refused = |tells_wait: bool| {
        figures(&format!(
            "duration = '1h'\n[limit]\n[backend]\n\
             rate_limit = {{ rate = '5/60s', window = '60s', tells_wait = {tells_wait} }}"
        ))("refused")
    };
    let (told, untold) = (refused(true), refused(false));
    assert!(told <= 0.17 && told < untold, "{told}, {untold}");
}
