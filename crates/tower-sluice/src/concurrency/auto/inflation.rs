//! How many times as long requests take as they did at best.
//!
//! In a crowd whose waves are out of step, each client sees only its own share of the slope, and
//! this is all that shows their queue. But the mean also rises when more requests are of a slow
//! kind. A queue differs in that it holds up the fastest requests too, or behind a cache the slow
//! ones, so the mean is believed only as far as one of these bears it out.

use super::{Seconds, reading::Reading};

/// The fastest request of a round is taken to wait for at least this share of the mean wait.
const LEAST_WAIT: f64 = 0.5;
/// Fewer requests than this can have too few of the slow kind to show how long those take.
const MIN_REQUESTS: f64 = 150.0;

/// Each reading raises the lowest times by this share, so that they expire.
const FORGETTING: f64 = 0.0025;

#[derive(Clone, Debug)]
pub(super) struct Inflation {
    /// The lowest of late of a reading's duration, and of its `slow` time. Infinite until known.
    lowest: Seconds,
    lowest_slow: Seconds,
    requests: f64,
}

impl Default for Inflation {
    fn default() -> Self {
        Self { lowest: Seconds::INFINITY, lowest_slow: Seconds::INFINITY, requests: 0.0 }
    }
}

impl Inflation {
    /// By the mean alone, which is enough where the slope has shown a queue.
    pub(super) fn of_mean(&self, reading: &Reading) -> f64 {
        reading.duration() / self.lowest
    }

    /// As much of that as the mix of requests can't explain.
    pub(super) fn by_queue(&self, reading: &Reading) -> f64 {
        let by_fastest = 1.0 + reading.fastest / LEAST_WAIT / self.lowest;
        self.of_mean(reading).min(by_fastest.max(reading.slow / self.lowest_slow))
    }

    pub(super) fn count(&mut self, reading: &Reading) {
        self.requests += reading.requests;
    }

    /// Takes the reading that a wave starts from. It may have been lucky, by a standard error.
    pub(super) fn on_new_wave(&mut self, usual: &Reading) {
        self.lowest = self.lowest.min(usual.duration() * usual.variance.sqrt().exp());
    }

    /// Takes the mean of a wave's recent readings.
    pub(super) fn on_half(&mut self, usual: &Reading) {
        self.lowest = (self.lowest * (1.0 + FORGETTING)).min(usual.duration());
        if self.requests > MIN_REQUESTS {
            self.lowest_slow = (self.lowest_slow * (1.0 + FORGETTING)).min(usual.slow);
        }
    }

    /// Requests have become `factor` times as slow, and not through load.
    pub(super) fn excuse(&mut self, factor: f64) {
        self.lowest *= factor.max(1.0);
    }

    /// The lowest times no longer compare with new readings. `usual` takes their place.
    pub(super) fn start_over(&mut self, usual: Option<Reading>) {
        self.lowest = usual.map_or(Seconds::INFINITY, |it| it.duration());
        self.lowest_slow = Seconds::INFINITY;
    }
}

#[cfg(test)]
mod tests {
    use super::{Inflation, Reading};

    /// Of 200 requests, of which `slow` take 500 ms and the rest 10 ms, each after its own wait.
    fn reading(slow: usize, [fast_wait, slow_wait]: [f64; 2]) -> Reading {
        let times = (0..200).map(|it| if it < slow { 0.5 + slow_wait } else { 0.01 + fast_wait });
        let time = times.clone().sum::<f64>() / 200.0;
        Reading {
            requests: 200.0,
            time,
            fastest: 0.01 + fast_wait,
            slow: times.map(|it| it * it).sum::<f64>() / 200.0 / time,
            ..Reading::default()
        }
    }

    fn after_a_calm_wave() -> Inflation {
        let (mut inflation, calm) = (Inflation::default(), reading(20, [0.0; 2]));
        inflation.count(&calm);
        inflation.on_half(&calm);
        inflation
    }

    #[test]
    fn more_requests_of_the_slow_kind_are_no_queue() {
        let (inflation, heavier) = (after_a_calm_wave(), reading(140, [0.0; 2]));
        assert!(inflation.of_mean(&heavier) > 5.0);
        assert!(inflation.by_queue(&heavier) < 1.5);
    }

    #[test]
    fn a_queue_shows_whether_or_not_the_fast_requests_pass_it_by() {
        let inflation = after_a_calm_wave();
        for waits in [[0.25, 0.25], [0.0, 2.5]] {
            let queued = reading(20, waits);
            assert!(inflation.by_queue(&queued) > 5.0, "{waits:?}");
        }
    }
}
