//! The default controller. The manual's page on it explains the rules.
//!
//! Two parts each propose a bound, and the lower one holds: `capacity` goes by the delay that
//! `rounds` measures, and `overload` by failures. This file feeds them, and applies the result.

mod alignment;
mod backlog;
mod backoff;
mod capacity;
mod ceiling;
mod credit;
mod estimate;
mod failures;
mod geometric_mean;
mod hold;
mod inflation;
mod moment;
mod overload;
mod pauses;
mod reading;
mod rounds;
mod sampling;
mod stall;
mod timeouts;
mod trial;
mod wave;

use std::{mem, time::Duration};

use self::{
    capacity::Capacity,
    moment::Moment,
    overload::Overload,
    reading::Reading,
    rounds::{Effort, Rounds},
    sampling::Sampling,
    stall::Stall,
};
use super::{Algorithm, Control, Reason, Round, Sample};
use crate::{InvalidSetting, Outcome, clock::seconds, error::require};

/// A time or a span. Those here are statistics: they are squared, divided and averaged.
type Seconds = f64;

/// The default algorithm: it finds a backend's capacity with no tuning.
///
/// While demand is met, it keeps the limit out of the way. It holds requests back only on evidence
/// that this helps: that fewer in flight are faster, or that fewer fail. It keeps testing that
/// evidence, and [`Snapshot::evidence`](super::Snapshot::evidence) shows it. It also honours retry
/// delays.
#[derive(Clone, Debug)]
#[must_use]
pub struct Auto {
    max_pause: Duration,
    rounds: Rounds,
    capacity: Capacity,
    overload: Overload,
    stall: Stall,
    sampling: Sampling,
    /// Whether requests were waiting at the latest finish. By the next start they may have left.
    had_waiters: bool,
    /// Whether any request has failed since the latest round was reported.
    has_failures: bool,
}

impl Default for Auto {
    fn default() -> Self {
        Self {
            max_pause: Duration::from_secs(60),
            rounds: Rounds::default(),
            capacity: Capacity::default(),
            overload: Overload::default(),
            stall: Stall::default(),
            sampling: Sampling::default(),
            had_waiters: false,
            has_failures: false,
        }
    }
}

impl Algorithm for Auto {
    fn on_start(&mut self, control: &mut Control) {
        let now = control.now().as_secs_f64();
        self.capacity.fit_to(control);
        self.overload.expire(now);
        let is_at_limit = control.in_flight() >= self.capacity.limit();
        let has_waiters = self.had_waiters || control.waiting() > 0;
        // A trial's pace may be more than the backend can serve, and the limit must see that queue.
        let is_paced = !control.spacing().is_zero() && !self.overload.has_trial();
        let is_lower_bound = self.overload.limit(now) > self.capacity.limit() && !is_paced;
        let is_held = is_at_limit || (has_waiters && is_lower_bound);
        self.rounds.on_start(now, control.in_flight(), is_held);
        if self.capacity.effort() != Effort::Thorough {
            self.rounds.take_geometric_mean();
        }
        if is_at_limit {
            self.capacity.on_limit_reached();
        }
        self.stall.on_start(control.now());
        self.sampling.on_start(control);
        self.advance(control);
    }

    fn on_first_data(&mut self, sample: &Sample, control: &mut Control) {
        let time = self.rounds.on_first_data(sample);
        self.on_answer(sample, time, control);
        self.overload.on_success(sample, &self.moment(sample, control));
        self.advance(control);
    }

    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        let time = self.rounds.on_finish(sample);
        self.on_answer(sample, time, control);
        self.had_waiters = control.waiting() > 0;
        let moment = self.moment(sample, control);
        self.overload.on_finish(sample, &moment);
        let has_failed = match sample.outcome {
            Some(Outcome::Success) if sample.first_data.is_none() => {
                self.overload.on_success(sample, &moment);
                false
            }
            Some(Outcome::Success | Outcome::Ignore) => false,
            Some(Outcome::Overload { .. }) => true,
            // A caller who gives up on a slow request probably has a timeout outside the layer.
            None => sample.rtt.as_secs_f64() > self.rounds.rtt(),
        };
        self.has_failures |= has_failed;
        if has_failed && self.overload.on_failure(sample, &moment) {
            control.end_round(Round { overloaded: true, ..Round::default() });
        }
        self.advance(control);
        if let Some(Outcome::Overload { retry_after }) = sample.outcome {
            self.on_untimed_overload(retry_after, control);
        }
    }

    fn on_timer(&mut self, control: &mut Control) {
        let is_starting = self.capacity.is_starting() && !self.overload.is_active();
        let backlog = is_starting.then_some(&mut self.capacity.backlog);
        if let Some(room) = self.stall.on_timer(control, &self.rounds, backlog) {
            self.capacity.make_room(room);
            self.overload.make_room(room);
        }
        self.advance(control);
    }

    fn on_untimed_overload(&mut self, retry_after: Option<Duration>, control: &mut Control) {
        self.sampling.time_everything(control);
        let pause = self.pause_for(retry_after);
        if !pause.is_zero() {
            self.overload.on_pause(control.now().as_secs_f64(), pause.as_secs_f64());
            control.pause(pause, Reason::RetryAfter);
        }
    }

    fn validate(&self) -> Result<(), InvalidSetting> {
        require(self.capacity.target_rtt != Some(0.0), "target_rtt", Duration::ZERO, "above 0")
    }
}

impl Auto {
    /// The longest pause that a retry delay from the classifier can cause. Default: 60 s.
    pub fn max_pause(self, max_pause: Duration) -> Self {
        Self { max_pause, ..self }
    }

    /// Gives up goodput to keep the mean RTT at about `target` or below. Default: none.
    ///
    /// For a held body, that is the time to its first data. The wait for a slot doesn't count, so
    /// bound that with [`queue`](super::Builder::queue). If the backend is slower than `target` at
    /// any load, the limit falls only as far as that makes it faster.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_sluice::{AdaptiveConcurrencyLimitLayer, concurrency::Auto};
    ///
    /// let limit = AdaptiveConcurrencyLimitLayer::builder()
    ///     .algorithm(Auto::default().target_rtt(Duration::from_millis(800)))
    ///     .queue(100, Duration::from_millis(200))
    ///     .build()?;
    /// # Ok::<(), tower_sluice::InvalidSetting>(())
    /// ```
    pub fn target_rtt(mut self, target: Duration) -> Self {
        self.capacity.target_rtt = Some(target.as_secs_f64());
        self
    }

    fn pause_for(&self, retry_after: Option<Duration>) -> Duration {
        retry_after.unwrap_or_default().min(self.max_pause)
    }

    fn moment(&self, sample: &Sample, control: &Control) -> Moment {
        let pause = match sample.outcome {
            Some(Outcome::Overload { retry_after }) => self.pause_for(retry_after),
            _ => Duration::ZERO,
        };
        Moment {
            now: control.now().as_secs_f64(),
            next_sequence: control.started(),
            duration: self.rounds.duration(),
            in_flight: control.in_flight(),
            pause: pause.as_secs_f64(),
            is_behind: self.capacity.backlog.is_piling_up(),
        }
    }

    /// `time` is what a round has taken from the request, if anything.
    fn on_answer(&mut self, sample: &Sample, time: Option<Seconds>, control: &Control) {
        self.stall.on_answer(sample.held.as_secs_f64());
        if let Some(time) = time {
            self.capacity.on_success(sample, time, control);
        }
    }

    /// Ends and reads the rounds that are due, and applies the bounds.
    #[inline(always)]
    fn advance(&mut self, control: &mut Control) {
        let now = control.now().as_secs_f64();
        let is_over = match self.capacity.half_ends_at() {
            Some(end) => wall_time(control) >= end,
            None => self.rounds.has_enough(now, self.capacity.effort(), self.capacity.limit()),
        };
        if is_over || self.rounds.has_closed() || self.capacity.has_moved() {
            self.turn_rounds(is_over, control);
        }
        self.capacity.fit_to(control);
        self.apply(control);

        let mut delay = self.stall.next_check().saturating_sub(control.now());
        if let Some(end) = self.capacity.half_ends_at() {
            delay = delay.min(seconds((end - wall_time(control)).max(0.0)));
        }
        control.set_timer(delay);
    }

    /// Most events need none of this, so it is kept out of their way.
    #[inline(never)]
    fn turn_rounds(&mut self, is_over: bool, control: &mut Control) {
        let now = control.now().as_secs_f64();
        let is_full = control.waiting() > 0 && control.in_flight() >= self.capacity.limit();
        if is_over && is_full && self.rounds.is_empty() {
            self.capacity.on_starved();
        }
        if let Some(peak) = self.rounds.peak_if_ignored().filter(|_| !self.overload.is_active()) {
            self.capacity.on_ignored_round(peak);
        }
        let reading =
            if is_over { self.rounds.close(now, control.started()) } else { self.rounds.poll(now) };
        if let Some(reading) = reading {
            self.on_reading(reading, control);
        }
        let has_moved = self.capacity.take_moved();
        if has_moved {
            self.rounds.restart(now, control.started());
        }
        if has_moved || is_over {
            self.capacity.begin_half(wall_time(control), self.rounds.span());
        }
    }

    fn on_reading(&mut self, reading: Reading, control: &mut Control) {
        control.end_round(Round {
            mean_rtt: Some(Duration::from_secs_f64(reading.rtt)),
            baseline_rtt: self.capacity.usual_rtt().map(Duration::from_secs_f64),
            reached_limit: reading.held_share > 0.0,
            overloaded: mem::take(&mut self.has_failures),
        });
        self.sampling.end_round(control);
        if self.overload.is_active() {
            // It measures a rate by counting requests.
            self.sampling.time_everything(control);
        }
        self.capacity.on_reading(reading, control, self.overload.is_active());
    }

    #[inline(always)]
    fn apply(&self, control: &mut Control) {
        let (bound, spacing) = self.overload_bounds(control);
        let (reason, evidence) = if bound <= self.capacity.limit() || !spacing.is_zero() {
            self.overload.grounds()
        } else {
            self.capacity.grounds()
        };
        control.set_limit(self.capacity.limit().min(bound), reason);
        control.set_spacing(spacing, reason);
        control.set_evidence(evidence);
    }

    /// The limit and the spacing that failures call for.
    fn overload_bounds(&self, control: &Control) -> (usize, Duration) {
        if !self.overload.is_active() {
            return (usize::MAX, Duration::ZERO);
        }
        let now = control.now().as_secs_f64();
        let (bound, spacing) = (self.overload.limit(now), self.overload.spacing(now));
        if control.min_limit() > 1 && spacing > 0.0 {
            // The user wants that many in flight, whatever happens, and spacing would undercut it.
            return (bound.min((self.rounds.duration() / spacing) as usize), Duration::ZERO);
        }
        (bound, Duration::from_secs_f64(spacing))
    }
}

fn wall_time(control: &Control) -> Seconds {
    control.unix_time().as_secs_f64()
}
