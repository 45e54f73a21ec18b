//! A [`Control`] for unit tests of an algorithm.

use std::{
    ops::{Deref, DerefMut, RangeInclusive},
    time::Duration,
};

use super::{Control, Reason, Round, control::Bounds};
use crate::{
    InvalidSetting,
    clock::{LONGEST_SPAN, NEVER},
};

/// A [`Control`] with no limiter behind it, to unit-test your own [`Algorithm`](super::Algorithm).
///
/// It dereferences to `Control`. The test plays the limiter's part: it moves the clock, sets the
/// counts, calls the algorithm, and reads back what that did. No runtime is needed.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::Outcome;
/// use tower_sluice::concurrency::{Aimd, Algorithm, Reason, Sample, TestControl};
///
/// let mut control = TestControl::new(10, 1..=100)?;
/// let rtt = Duration::from_millis(20);
/// control.set_in_flight(1);
/// control.advance(rtt);
///
/// Aimd::default().on_finish(&Sample::new(rtt, Some(Outcome::OVERLOAD)), &mut control);
/// assert_eq!((control.limit(), control.reason()), (9, Reason::Overload));
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
#[derive(Debug)]
pub struct TestControl(Control);

impl TestControl {
    /// An idle control with `limit`, clamped to `bounds`. Both of its clocks start at zero.
    ///
    /// # Errors
    ///
    /// If `bounds` is empty, or is not within 1 to 1,000,000.
    pub fn new(limit: usize, bounds: RangeInclusive<usize>) -> Result<Self, InvalidSetting> {
        let bounds = Bounds::new(*bounds.start(), *bounds.end())?;
        Ok(Self(Control::new(limit, bounds, Duration::ZERO)))
    }

    /// Moves [`Control::now`] and [`Control::unix_time`] on, to 100 years at most.
    pub fn advance(&mut self, time: Duration) {
        self.0.now = self.0.now.saturating_add(time).min(LONGEST_SPAN);
    }

    /// Sets [`Control::in_flight`]. A request counts there during its `on_start` and `on_finish`.
    pub fn set_in_flight(&mut self, in_flight: usize) {
        self.0.in_flight = in_flight;
    }

    /// Sets [`Control::waiting`].
    pub fn set_waiting(&mut self, waiting: usize) {
        self.0.waiting = waiting;
    }

    /// Sets [`Control::started`].
    pub fn set_started(&mut self, started: u64) {
        self.0.started = started;
    }

    /// Why the limit, the spacing or the pause last changed.
    pub fn reason(&self) -> Reason {
        self.0.reason
    }

    /// What is left of a [pause](Control::pause).
    pub fn paused_for(&self) -> Duration {
        self.0.paused_until.saturating_sub(self.0.now)
    }

    /// Clears the [timer](Control::set_timer), and returns the time until it was due.
    pub fn take_timer(&mut self) -> Option<Duration> {
        let due = std::mem::replace(&mut self.0.timer, NEVER);
        (due != NEVER).then(|| due.saturating_sub(self.0.now))
    }

    /// Takes the round that was last [reported](Control::end_round).
    pub fn take_round(&mut self) -> Option<Round> {
        self.0.round.take()
    }

    /// How many requests the algorithm last asked to [leave untimed](Control::skip).
    pub fn skipped(&self) -> usize {
        self.0.skip
    }
}

impl Deref for TestControl {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.0
    }
}

impl DerefMut for TestControl {
    fn deref_mut(&mut self) -> &mut Control {
        &mut self.0
    }
}
