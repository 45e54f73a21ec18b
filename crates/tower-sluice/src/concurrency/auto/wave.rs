//! The standing experiment. The limit alternates between a low and a high level, and the pair moves
//! toward where more concurrency stops paying.

use super::{Seconds, alignment::Alignment, estimate::Estimate, reading::Reading};

/// A half lasts at least this many spans, so that most requests start and end at one level.
const HALF_IN_SPANS: f64 = 2.0;

/// The width is the logarithm of the high level over the low one. It is at least this, and this
/// many requests. Those give a small client of a crowd a lower slope, so shares even out.
const MIN_WIDTH: f64 = 0.09;
const MIN_WIDTH_IN_REQUESTS: f64 = 1.5;
/// Noise widens it to this many standard errors of a half. So does a standing queue, by this many
/// times the excess slope: a wider wave then costs no throughput.
const WIDTH_IN_ERRORS: f64 = 3.0;
const WIDTH_PER_EXCESS: f64 = 1.5;
const MAX_WIDTH: f64 = 0.45;

/// A slope is never known better than this, as the backend itself keeps changing.
const MIN_ERROR: f64 = 0.3;
/// For each standard error that a slope is off its target, the centre moves by this share, and the
/// pooled slope by this much.
const GAIN: f64 = 0.011;
const POOLING: f64 = 0.06;
/// Load never makes requests faster. A pooled slope far below 0 comes from chance or from other
/// clients, and would go on raising the limit long after they are gone.
const LEAST_POOLED: f64 = -0.5;
/// The first steps are a quarter of the width for each unit of slope, and fade on this scale.
const EARLY_STEPS: f64 = 12.0;

/// A pooled slope that is surely this far off its target makes the steps grow.
const OFF_TARGET: f64 = 0.1;
/// For each half that a queue has stood, the step cuts this share more. It also cuts by this times
/// the excess slope, for each e-fold of inflation.
const QUEUE_CUT: f64 = 0.02;
const INFLATION_CUT: f64 = 0.8;
/// The step grows by this share of how far the slope is below its target, beyond plenty.
const ROOM_GAIN: f64 = 0.2;
const PLENTY: f64 = 0.25;

#[derive(Clone, Debug)]
pub(super) struct Wave {
    /// The geometric mean of the two levels.
    pub(super) centre: f64,
    width: f64,
    is_high: bool,
    /// When the current half ends, on the wall clock.
    pub(super) ends_at: Seconds,
    /// The readings of the last two halves.
    earlier: [Option<Reading>; 2],
    pooled_slope: Option<Estimate>,
    steps: f64,
    /// The logarithm of how far the latest step lowered the centre.
    latest_cut: f64,
    /// For about how many halves the pooled slope has been above its target.
    queueing_halves: u32,
}

impl Wave {
    pub(super) fn around(centre: f64) -> Self {
        Self {
            centre,
            width: 2.0 * MIN_WIDTH,
            is_high: true,
            ends_at: 0.0,
            earlier: [None; 2],
            pooled_slope: None,
            steps: 0.0,
            latest_cut: 0.0,
            queueing_halves: 0,
        }
    }

    /// The limit for the current half.
    pub(super) fn level(&self) -> f64 {
        let side = (self.width / 2.0).exp();
        let high = (self.centre * side).round().max(2.0);
        if self.is_high { high } else { (self.centre / side).round().clamp(1.0, high - 1.0) }
    }

    /// Keeps the low level at `min` or above.
    pub(super) fn stay_above(&mut self, min: f64) {
        self.centre = self.centre.max(min * (self.width / 2.0).exp());
    }

    /// Begins the half that `wall_time` is in. Halves last a power of two of seconds and lie on the
    /// wall clock, so that the clients of one backend, which see the same RTTs, move together.
    pub(super) fn begin_half(
        &mut self,
        wall_time: Seconds,
        span: Seconds,
        alignment: &mut Alignment,
    ) {
        let half = (HALF_IN_SPANS * span).log2().ceil().exp2();
        alignment.on_half(half);
        let index = ((wall_time + alignment.offset) / half).floor();
        self.is_high = index.rem_euclid(2.0) == 1.0;
        self.ends_at = (index + 1.0) * half - alignment.offset;
    }

    /// Whether more concurrency surely gives much more throughput.
    pub(super) fn has_room(&self) -> bool {
        self.pooled_slope.is_some_and(|it| it.at_least(-1.0) < 0.7)
    }

    /// The next readings can't be compared with those so far.
    pub(super) fn forget_readings(&mut self) {
        self.earlier = [None; 2];
    }

    /// Takes a half's reading, and moves toward the `target` slope. `inflation` is the duration of
    /// a request over its lowest. Returns the two readings that it compared, if it could.
    pub(super) fn steer(
        &mut self,
        reading: Reading,
        target: f64,
        inflation: f64,
    ) -> Option<[Reading; 2]> {
        let [before, middle] = self.earlier;
        self.earlier = [middle, Some(reading)];
        let (before, middle) = (before?, middle?);
        // A steady drift has the same effect on the middle half as on the mean of its neighbours.
        let around = Reading {
            in_flight: (before.in_flight * reading.in_flight).sqrt(),
            rtt: (before.rtt * reading.rtt).sqrt(),
            time: (before.time * reading.time).sqrt(),
            variance: (before.variance + reading.variance) / 4.0,
            ..reading
        };
        if around.growth_to(&middle).abs() < self.width / 2.5 {
            return None;
        }
        let slope = around.slope_to(&middle);
        // A pause in the backend gives a slope that no load could cause.
        let plausible = 0.7 + 2.0 * slope.error;
        let gap = (target - slope.value).clamp(-plausible, plausible);
        let error = slope.error.hypot(MIN_ERROR);
        self.steps += 1.0;
        let pooled = self.pool(Estimate { value: target - gap, ..slope }, target);

        // The first steps are larger, as the starting point is rough.
        let early = self.width / (4.0 + self.steps / EARLY_STEPS) / (2.0 * error).max(1.0);
        let mut step = gap * (GAIN / error).max(early);
        let (excess, room) = (pooled.at_least(1.2) - target, target - pooled.at_least(-1.0));
        let is_queueing = excess > OFF_TARGET && target + OFF_TARGET < 1.0;
        self.queueing_halves =
            if is_queueing { self.queueing_halves + 1 } else { self.queueing_halves * 2 / 3 };
        if is_queueing && gap < slope.error {
            let inflated = (inflation.ln() - self.width).max(0.0) * excess.min(MIN_ERROR);
            step -= QUEUE_CUT * f64::from(self.queueing_halves) + INFLATION_CUT * inflated;
        } else if gap > PLENTY - slope.error {
            step += ROOM_GAIN * (room - PLENTY).max(0.0);
        }
        let wanted = (MIN_WIDTH + MIN_WIDTH_IN_REQUESTS / self.centre.max(10.0))
            .max(WIDTH_IN_ERRORS * reading.variance.sqrt())
            .max(WIDTH_PER_EXCESS * (pooled.at_least(0.5) - target));
        self.width += (wanted.min(MAX_WIDTH) - self.width) / 4.0;
        // A step beyond the width would outrun what the halves show.
        let step = step.clamp(-0.75 * self.width, 0.75 * self.width);
        self.centre *= step.exp();
        self.latest_cut = (-step).max(0.0);
        Some([around, middle])
    }

    /// Adds a slope to the mean of recent ones, which starts at `target`.
    fn pool(&mut self, slope: Estimate, target: f64) -> Estimate {
        let weight = (POOLING / slope.error.hypot(MIN_ERROR)).max(1.0 / (self.steps + 3.0));
        // Slopes from before a cut are those of a higher limit, and must not call for cut after cut.
        let weight = weight.max(self.latest_cut);
        let before = self.pooled_slope.map_or(target, |it| it.value);
        // Successive slopes share two of their three readings, so they average out more slowly.
        let error = slope.error * (4.0 / 3.0 * weight).sqrt();
        let value = (before + weight * (slope.value - before)).max(LEAST_POOLED);
        *self.pooled_slope.insert(Estimate { value, error })
    }
}
