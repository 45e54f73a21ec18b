//! Vegas and Gradient2, the rules of Netflix's concurrency-limits, on the library's public trait.

use std::time::Duration;

use tower_sluice::{
    Outcome,
    concurrency::{Algorithm, Control, Reason, Round, Sample},
};

const MIN_WINDOW: Duration = Duration::from_secs(1);
const MIN_SAMPLES: u32 = 10;

/// Gives the next limit at the end of each window.
pub trait Rule: Send + 'static {
    fn next_limit(&mut self, limit: f64, rtt: f64, overloaded: bool) -> f64;
}

/// Runs a rule on windows of at least a second and ten samples.
#[derive(Clone, Debug, Default)]
pub struct Windowed<R> {
    rule: R,
    limit: Option<f64>,
    window: Window,
}

#[derive(Clone, Copy, Debug, Default)]
struct Window {
    began: Duration,
    samples: u32,
    successes: u32,
    rtt_sum: Duration,
    peak: usize,
    overloaded: bool,
}

impl<R: Rule> Algorithm for Windowed<R> {
    fn on_start(&mut self, control: &mut Control) {
        self.window.peak = self.window.peak.max(control.in_flight());
    }

    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        let window = &mut self.window;
        match sample.outcome {
            Some(Outcome::Success) => {
                (window.successes, window.rtt_sum) =
                    (window.successes + 1, window.rtt_sum + sample.rtt)
            }
            Some(Outcome::Overload { .. }) => window.overloaded = true,
            _ => return,
        }
        window.samples += 1;
        if window.samples < MIN_SAMPLES || control.now() < window.began + MIN_WINDOW {
            return;
        }
        let window =
            std::mem::replace(window, Window { began: control.now(), ..Window::default() });
        let mean_rtt = window.rtt_sum.checked_div(window.successes);
        let limit = self.limit.unwrap_or(control.limit() as f64);
        let mut next = self.rule.next_limit(
            limit,
            mean_rtt.unwrap_or(sample.rtt).as_secs_f64(),
            window.overloaded,
        );
        if (window.peak as f64) < limit / 2.0 {
            next = next.min(limit);
        }
        let reason = match (next > limit, window.overloaded) {
            (true, _) => Reason::Growth,
            (false, true) => Reason::Overload,
            (false, false) => Reason::Latency,
        };
        let mut round = Round::default();
        (round.mean_rtt, round.overloaded) = (mean_rtt, window.overloaded);
        round.reached_limit = window.peak >= control.limit();
        self.limit = Some(next.clamp(control.min_limit() as f64, control.max_limit() as f64));
        control.set_limit(next as usize, reason);
        control.end_round(round);
    }
}

/// Keeps the estimated queue between a few multiples of the limit's logarithm.
#[derive(Clone, Debug, Default)]
pub struct Vegas {
    base: Option<f64>,
    updates: f64,
}

impl Rule for Vegas {
    fn next_limit(&mut self, limit: f64, rtt: f64, overloaded: bool) -> f64 {
        self.updates += 1.0;
        if self.updates >= 30.0 * limit {
            *self = Self::default();
        }
        let base = *self.base.insert(self.base.map_or(rtt, |base| base.min(rtt)));
        let (queue, step) = ((limit * (1.0 - base / rtt)).ceil(), limit.log10().floor().max(1.0));
        match queue / step {
            _ if overloaded => limit - step,
            ..=1.0 => limit + 6.0 * step,
            ..3.0 => limit + step,
            ..=6.0 => limit,
            _ => limit - step,
        }
    }
}

/// Follows the ratio of a long-term mean RTT to the present one.
#[derive(Clone, Debug, Default)]
pub struct Gradient2 {
    long: Option<f64>,
}

impl Rule for Gradient2 {
    fn next_limit(&mut self, limit: f64, rtt: f64, _overloaded: bool) -> f64 {
        let long = self.long.get_or_insert(rtt);
        *long += (rtt - *long) * 2.0 / 601.0;
        if *long > 2.0 * rtt {
            *long *= 0.95;
        }
        0.8 * limit + 0.2 * ((1.5 * *long / rtt).clamp(0.5, 1.0) * limit + 4.0)
    }
}
