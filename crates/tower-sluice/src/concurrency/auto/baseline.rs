//! The backend's unloaded RTT, and how much slower it is now. Times are in seconds.

use std::time::Duration;

use super::SIGNIFICANT;

/// Shorter RTTs are judged as if they were this long: delays of microseconds are scheduling noise.
const MIN_TIME_SCALE: f64 = 0.000_5;

/// A delay counts as a share of the mean RTT, since that is how it tells the queue's length. But
/// a backend that slows all requests in proportion adds little to its fast ones, so where the
/// mean is far above those, it is scaled down by up to this much.
const MAX_SKEW: f64 = 4.0;

/// Even with no noise to be seen, two readings this close, as a share of the RTT, are the same.
const MIN_ERROR: f64 = 0.005;

/// Nothing is a significant difference from a baseline of fewer samples than this.
const MIN_SAMPLES: f64 = 10.0;

/// A few samples can agree by chance, so this spread is assumed, and fades after this many.
const PRIOR_SPREAD: f64 = 1.0;
const PRIOR_SAMPLES: f64 = 10.0;

/// A smaller difference from the baseline is averaged in, however significant.
pub(super) const MIN_SHIFT: f64 = 0.04;

/// The spread remembers about this many samples, and the mean, with its long tail, this many.
const RECENT_SAMPLES: f64 = 400.0;
const MEAN_SAMPLES: f64 = 1_500.0;
/// The baseline remembers about this many unloaded rounds.
const BASELINE_ROUNDS: f64 = 3.0;
/// Rounds with more error than this rarely differ significantly, so a baseline that includes other
/// clients' queue would take long to shed it. Those that read lower weigh as much as all before.
const ROUGH: f64 = 0.08;

/// The weight of one round in the smoothed level, against which a drop is seen.
const LEVEL_WEIGHT: f64 = 0.3;
const MIN_DROP: f64 = 0.03;

/// How fast the fast requests of a round were.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Level {
    pub(super) rtt: f64,
    /// The standard error that `rtt` would have with one sample.
    pub(super) spread: f64,
    /// How much slower the mean is, with outliers clipped, and its error with one sample.
    pub(super) tail: f64,
    pub(super) tail_spread: f64,
    pub(super) samples: f64,
}

/// A mean that weighs by samples, and forgets old ones.
#[derive(Clone, Copy, Debug, Default)]
struct Average {
    value: f64,
    samples: f64,
}

impl Average {
    fn add(&mut self, value: f64, samples: f64, memory: f64) {
        self.samples = self.samples.min(memory) + samples;
        self.value += (value - self.value) * samples / self.samples;
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Baseline {
    unloaded: Average,
    /// The unloaded tail and its spread, as shares of the level.
    tail: Average,
    tail_spread: Average,
    /// The latest round as it was measured, and with the delay in its tail added.
    measured: Level,
    latest: Level,
    /// The level of the rounds before the latest.
    smoothed: Option<f64>,
    /// Both as shares of the level, so that they hold when the backend gets faster or slower.
    spread: Average,
    mean_above_level: Average,
    /// The successes since the last round.
    fresh: Average,
    /// How long requests go on after their response has come, as streaming bodies do.
    streaming: Average,
}

impl Baseline {
    pub(super) fn note_rtt(&mut self, rtt: Duration, held_for: Duration) {
        self.fresh.add(rtt.as_secs_f64(), 1.0, f64::MAX);
        self.streaming.add(held_for.saturating_sub(rtt).as_secs_f64(), 1.0, RECENT_SAMPLES);
    }

    pub(super) fn note_round(&mut self, level: Level) {
        if self.latest.samples > 0.0 {
            self.smoothed = Some(self.recent());
        }
        (self.measured, self.latest) =
            (level, Level { rtt: level.rtt + self.tail_delay(level), ..level });
        let fresh = std::mem::take(&mut self.fresh);
        let unit = self.unit();
        // Rounds far from the baseline mix two regimes, and would blur its shape.
        if self.delay().0.abs() < 1.0 {
            self.spread.add(level.spread / unit, level.samples, RECENT_SAMPLES);
            self.mean_above_level.add(
                (fresh.value - level.rtt) / unit,
                fresh.samples,
                MEAN_SAMPLES,
            );
        }
    }

    /// Takes the latest round to be unloaded. If it is clearly different, it replaces what was known.
    pub(super) fn learn(&mut self) {
        if self.is_clearly_too_high() || self.is_clearly_too_low() {
            (self.unloaded, self.tail, self.tail_spread) = Default::default();
        }
        let Level { rtt, tail, tail_spread, samples, .. } = self.measured;
        let is_rough_drop = self.delay().0 < 0.0 && self.latest_error() > ROUGH;
        let memory = if is_rough_drop { samples } else { BASELINE_ROUNDS * samples };
        let unit = rtt.max(f64::MIN_POSITIVE);
        self.unloaded.add(rtt, samples, memory);
        self.tail.add(tail / unit, samples, memory);
        self.tail_spread.add(tail_spread / unit, samples, memory);
    }

    /// The delay that only the slower requests show. With near-constant service times, requests
    /// move in step, and a queue holds some of them for a whole turn and the others not at all.
    fn tail_delay(&self, level: Level) -> f64 {
        let error =
            self.tail_spread.value * (level.samples.recip() + self.tail.samples.recip()).sqrt();
        (level.tail - (self.tail.value + SIGNIFICANT * error) * level.rtt).max(0.0)
    }

    pub(super) fn is_clearly_too_high(&self) -> bool {
        let (delay, error) = self.delay();
        -delay > SIGNIFICANT * error + MIN_SHIFT
    }

    /// True also of any round with a real queue: only a probe's round can be taken at its word.
    pub(super) fn is_clearly_too_low(&self) -> bool {
        let (delay, error) = self.delay();
        delay > SIGNIFICANT * error + MIN_SHIFT
    }

    /// The unloaded mean RTT, once there is one.
    pub(super) fn mean(&self) -> Option<f64> {
        (self.unloaded.samples > 0.0)
            .then(|| self.unloaded.value + self.mean_above_level.value.max(0.0) * self.unit())
    }

    pub(super) fn time_scale(&self) -> f64 {
        self.mean().unwrap_or(self.latest.rtt).max(MIN_TIME_SCALE)
    }

    /// How long a request keeps its slot, and so how long a change of limit takes to be felt.
    pub(super) fn turnover(&self) -> f64 {
        self.time_scale() + self.streaming.value
    }

    /// The latest round's delay, in unloaded RTTs, and its standard error.
    pub(super) fn delay(&self) -> (f64, f64) {
        let is_young = self.unloaded.samples < MIN_SAMPLES;
        (
            self.delay_at(self.latest.rtt),
            if is_young { f64::INFINITY } else { self.latest_error().hypot(self.error()) },
        )
    }

    pub(super) fn delay_at(&self, level: f64) -> f64 {
        if self.unloaded.samples > 0.0 { (level - self.unloaded.value) / self.scale() } else { 0.0 }
    }

    /// The standard error of the baseline, and that of the latest round, in unloaded RTTs.
    pub(super) fn error(&self) -> f64 {
        self.error_with(self.unloaded.samples)
    }

    pub(super) fn latest_error(&self) -> f64 {
        self.error_with(self.latest.samples)
    }

    pub(super) fn latest(&self) -> f64 {
        self.latest.rtt
    }

    /// The level, smoothed over the last few rounds.
    pub(super) fn recent(&self) -> f64 {
        self.smoothed.map_or(self.latest.rtt, |it| it + LEVEL_WEIGHT * (self.latest.rtt - it))
    }

    /// Whether the latest round was clearly faster than those before it.
    pub(super) fn has_dropped(&self) -> bool {
        let drop = self.smoothed.map_or(0.0, |it| (it - self.latest.rtt) / self.scale());
        drop > MIN_DROP.max((SIGNIFICANT + 0.5) * self.latest_error())
    }

    /// Goes on as if the last rounds had been at `level`.
    pub(super) fn resume_from(&mut self, level: f64) {
        (self.latest.rtt, self.smoothed) = (level, None);
    }

    /// How many samples give a delay to within `precision`.
    pub(super) fn samples_for(&self, precision: f64) -> f64 {
        (self.error_of(self.spread.value, 1.0) / precision).powi(2)
    }

    /// Whether a caller who gave up after `waited` had good reason to.
    pub(super) fn is_overdue(&self, waited: Duration) -> bool {
        self.mean().is_none() || self.is_slow(waited)
    }

    pub(super) fn is_slow(&self, rtt: Duration) -> bool {
        rtt.as_secs_f64() > 2.0 * self.time_scale()
    }

    fn unit(&self) -> f64 {
        let level = if self.unloaded.samples > 0.0 { self.unloaded.value } else { self.latest.rtt };
        level.max(f64::from(f32::MIN_POSITIVE))
    }

    fn scale(&self) -> f64 {
        let mean = self.time_scale();
        (MAX_SKEW * self.unloaded.value).clamp(mean / MAX_SKEW, mean).max(MIN_TIME_SCALE)
    }

    fn error_with(&self, samples: f64) -> f64 {
        let known = self.spread.samples;
        let prior = PRIOR_SAMPLES * (PRIOR_SAMPLES / known).min(1.0);
        self.error_of((self.spread.value * known + PRIOR_SPREAD * prior) / (known + prior), samples)
    }

    fn error_of(&self, spread: f64, samples: f64) -> f64 {
        (spread * self.unit() / self.scale() / samples.max(1.0).sqrt()).max(MIN_ERROR)
    }
}
