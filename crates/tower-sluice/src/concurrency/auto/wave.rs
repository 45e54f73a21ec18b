//! The standing experiment. The limit alternates between a low and a high level, and the pair moves
//! toward where more concurrency stops paying.

use std::mem;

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
/// While the centre is in doubt, it moves by this share of the doubt for each unit of slope.
const SEARCH_GAIN: f64 = 0.45;
/// A slope on the other side of the target from the last shows that the centre is near, and leaves
/// this share of the doubt.
const DOUBT_KEPT: f64 = 0.8;

/// A client has to double to about this many in flight before it can see a queue, even if others
/// had filled the backend before it came. Its first wave discounts that, but not below the least.
const BLIND_LIMIT: f64 = 20.0;
const LEAST_START: f64 = 2.5;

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
    /// How far off the centre may be, as a logarithm. The wave is at least this wide.
    doubt: f64,
    is_high: bool,
    /// When the current half ends, on the wall clock.
    pub(super) ends_at: Seconds,
    /// The readings of the last two halves.
    earlier: [Option<Reading>; 2],
    pooled_slope: Option<Estimate>,
    steps: f64,
    /// How far the latest slope was below its target.
    latest_gap: f64,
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
            doubt: 2.0 * MIN_WIDTH,
            is_high: true,
            ends_at: 0.0,
            earlier: [None; 2],
            pooled_slope: None,
            steps: 0.0,
            latest_gap: 0.0,
            latest_cut: 0.0,
            queueing_halves: 0,
        }
    }

    /// The first wave, which comes up to `estimate` from below. Halves last for some RTTs, so
    /// climbing is quick, and coming down through a long queue takes many times as long.
    pub(super) fn below(estimate: f64) -> Self {
        let centre = (estimate.powi(2) / (estimate + BLIND_LIMIT)).max(LEAST_START.min(estimate));
        Self { width: MAX_WIDTH, doubt: MAX_WIDTH, ..Self::around(centre) }
    }

    /// The limit for the current half.
    pub(super) fn level(&self) -> f64 {
        if self.is_high { self.high() } else { self.low() }
    }

    /// The ratio of the high level to the centre, and of the centre to the low level.
    fn side(&self) -> f64 {
        (self.width / 2.0).exp()
    }

    fn high(&self) -> f64 {
        (self.centre * self.side()).round().max(2.0)
    }

    fn low(&self) -> f64 {
        (self.centre / self.side()).round().clamp(1.0, self.high() - 1.0)
    }

    /// Keeps the low level at `min` or above. A search that gets there has nowhere left to go.
    pub(super) fn stay_above(&mut self, min: f64) {
        let least = min * self.side();
        if self.centre < least {
            (self.centre, self.doubt) = (least, DOUBT_KEPT * self.doubt);
        }
    }

    /// Raises the high level to `room`. The low level is meant to leave some requests waiting.
    pub(super) fn make_room(&mut self, room: f64) {
        self.centre *= (room / self.high()).max(1.0);
    }

    pub(super) fn is_high(&self) -> bool {
        self.is_high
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
        // A sudden shift does not cancel, and shows as neighbours further apart than load explains.
        let shift = before.rise_to(&reading);
        let unexplained = shift.value.abs() - 2.0 * shift.error - before.growth_to(&reading).abs();
        if unexplained > self.width || around.growth_to(&middle).abs() < self.width / 2.5 {
            return None;
        }
        let slope = around.slope_to(&middle);
        // A pause in the backend gives a slope that no load could cause.
        let plausible = 0.7 + 2.0 * slope.error;
        let gap = (target - slope.value).clamp(-plausible, plausible);
        let error = slope.error.hypot(MIN_ERROR);
        self.steps += 1.0;
        let pooled = self.pool(Estimate { value: target - gap, ..slope }, target);

        let (gain, search_gain) = (GAIN / error, SEARCH_GAIN * self.doubt / (1.0 + slope.error));
        let mut step = gap * gain.max(search_gain);
        if gap * mem::replace(&mut self.latest_gap, gap) < 0.0 {
            self.doubt *= DOUBT_KEPT;
        }
        let (excess, room) = (pooled.at_least(1.2) - target, target - pooled.at_least(-1.0));
        let is_queueing = excess > OFF_TARGET && target + OFF_TARGET < 1.0;
        self.queueing_halves =
            if is_queueing { self.queueing_halves + 1 } else { self.queueing_halves * 2 / 3 };
        if is_queueing && gap < slope.error {
            let inflated = (inflation.ln() - self.width).max(0.0) * excess.min(MIN_ERROR);
            step -= QUEUE_CUT * f64::from(self.queueing_halves) + INFLATION_CUT * inflated;
        } else if gap > PLENTY - slope.error {
            // The pooled slope lags behind a search, so adding it to the search's step overshoots.
            let searched = gap.max(0.0) * (search_gain - gain).max(0.0);
            step += (ROOM_GAIN * (room - PLENTY) - searched).max(0.0);
        }
        let wanted = (MIN_WIDTH + MIN_WIDTH_IN_REQUESTS / self.centre.max(10.0))
            .max(self.doubt)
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

#[cfg(test)]
mod tests {
    use super::Wave;

    /// Otherwise each low half that is slow to drain would raise the limit, without end.
    #[test]
    fn room_moves_the_wave_only_where_its_high_level_has_too_little() {
        let mut wave = Wave { is_high: false, ..Wave::around(100.0) };
        let (low, high) = (wave.level(), wave.high());
        wave.make_room(low + 5.0);
        assert_eq!((wave.low(), wave.high()), (low, high));
        wave.make_room(high + 5.0);
        assert_eq!(wave.high(), high + 5.0);
    }
}
