//! The limit that delay calls for.
//!
//! ```text
//!             limit reached             slower
//!    Open ─────────────────> Rising ───────────────────────┐
//!    │ ^                       │ and its start was, too     v
//!    │ │ far slower            v                         Holding ──> Open, once demand is met
//!    └─┼──────> Watching ──> Falling ──────────────────────^ │
//!      └──────────┘  ^         cuts helped                   │ far slower
//!      nothing wrong └───────────────────────────────────────┘
//! ```

mod phases;
mod recheck;

use std::mem;

use self::recheck::Recheck;
use super::{
    Seconds,
    alignment::Alignment,
    backlog::Backlog,
    inflation::Inflation,
    reading::{ALIKE, Reading},
    rounds::Effort,
    wave::Wave,
};
use crate::concurrency::{Control, Evidence, Reason, Sample};

/// The slope to steer for. There, 10% more concurrency gives 3% more throughput.
const TARGET_SLOPE: f64 = 0.69;
/// While a backlog piles up, almost any throughput is worth its delay.
const BACKLOG_SLOPE: f64 = 0.95;
/// The lowest target. It is above 0, so no limit keeps falling where that makes nothing faster.
const LEAST_SLOPE: f64 = 0.1;
/// Past this much inflation, the target falls in proportion.
const MAX_INFLATION: f64 = 2.0;

/// A search ends this far above the concurrency that just fills the backend.
const MARGIN: f64 = 1.15;

/// Requests are far slower at this many times their usual duration. Independent arrivals swing
/// that much on a healthy backend, and a test costs them more, so their bar is the highest.
const FAR_SLOWER: f64 = 2.4;
const FAR_SLOWER_FOR_CALLERS: f64 = 1.6;
const FAR_SLOWER_FOR_ARRIVALS: f64 = 3.0;
/// With this many times the usual number in flight as well, that is acted on within the round.
const SWAMPED: f64 = 5.0;
/// While the usual reading has more variance than this, new ones are pooled with it.
const ROUGH: f64 = 0.0025;

#[derive(Clone, Debug)]
enum Phase {
    /// Demand is met, and the limit stays out of its way.
    Open,
    /// Doubling, until requests get slower than they were in `base`.
    Rising { base: Option<Reading> },
    /// Requests seem far slower. The limit stays where it is, to see if that lasts.
    Watching { rounds: u32, first: Option<Reading> },
    /// Cutting, while that makes requests faster. `undo` is the limit to go back to if the first
    /// cut doesn't, and `None` once one has.
    Falling { from: Reading, undo: Option<f64> },
    /// The limit holds requests back, and the wave keeps testing it.
    Holding(Wave),
}

#[derive(Clone, Debug)]
pub(super) struct Capacity {
    pub(super) target_rtt: Option<Seconds>,
    phase: Phase,
    /// Zero before the first request.
    limit: f64,
    min: f64,
    max: f64,
    reason: Reason,
    evidence: Option<Evidence>,
    /// The limit has jumped, so the rounds so far say nothing of it.
    has_moved: bool,
    latest: Option<Reading>,
    /// What readings are like when nothing is wrong. `None` until the first doubling has ended.
    usual: Option<Reading>,
    /// Whether it has only doubled so far, and so can't know if others had filled the backend.
    is_newcomer: bool,
    recheck: Option<Recheck>,
    inflation: Inflation,
    /// The mean time of the last few requests.
    recent: Seconds,
    pub(super) backlog: Backlog,
    alignment: Alignment,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            target_rtt: None,
            phase: Phase::Rising { base: None },
            limit: 0.0,
            min: 1.0,
            max: 1.0,
            reason: Reason::Initial,
            evidence: None,
            has_moved: false,
            latest: None,
            usual: None,
            is_newcomer: true,
            recheck: None,
            inflation: Inflation::default(),
            recent: 0.0,
            backlog: Backlog::default(),
            alignment: Alignment::default(),
        }
    }
}

impl Capacity {
    pub(super) fn limit(&self) -> usize {
        // Every limit fits, and this takes fewer instructions than going straight to 64 bits.
        self.limit as u32 as usize
    }

    pub(super) fn grounds(&self) -> (Reason, Option<Evidence>) {
        let is_late = self.latest.is_some_and(|it| self.lateness(&it) > 0.0);
        let reason =
            if is_late && self.reason == Reason::Latency { Reason::TargetRtt } else { self.reason };
        (reason, self.evidence)
    }

    pub(super) fn usual_rtt(&self) -> Option<Seconds> {
        self.usual.map(|it| it.rtt)
    }

    pub(super) fn is_starting(&self) -> bool {
        self.usual.is_none() && matches!(self.phase, Phase::Rising { .. })
    }

    pub(super) fn has_moved(&self) -> bool {
        self.has_moved
    }

    pub(super) fn take_moved(&mut self) -> bool {
        mem::take(&mut self.has_moved)
    }

    /// How thorough the next round should be, unless the wave sets its length.
    pub(super) fn effort(&self) -> Effort {
        match self.phase {
            Phase::Rising { .. } if self.backlog.is_piling_up() => Effort::Hasty,
            Phase::Rising { .. } => Effort::Quick,
            _ => Effort::Thorough,
        }
    }

    fn wave(&mut self) -> Option<&mut Wave> {
        if let Phase::Holding(wave) = &mut self.phase { Some(wave) } else { None }
    }

    /// On the wall clock.
    pub(super) fn half_ends_at(&self) -> Option<Seconds> {
        if let Phase::Holding(wave) = &self.phase { Some(wave.ends_at) } else { None }
    }

    pub(super) fn begin_half(&mut self, wall_time: Seconds, span: Seconds) {
        if let Phase::Holding(wave) = &mut self.phase {
            wave.stay_above(self.min);
            wave.begin_half(wall_time, span, &mut self.alignment);
            (self.limit, self.reason) = (wave.level(), Reason::Latency);
        }
    }

    /// Takes on the user's initial limit and bounds.
    pub(super) fn fit_to(&mut self, control: &Control) {
        (self.min, self.max) = (control.min_limit() as f64, control.max_limit() as f64);
        if !(self.min..=self.max).contains(&self.limit) {
            let limit = if self.limit == 0.0 { control.limit() as f64 } else { self.limit };
            self.limit = limit.clamp(self.min, self.max);
        }
    }

    pub(super) fn make_room(&mut self, room: usize) {
        if room as f64 > self.limit {
            (self.limit, self.reason) = (room as f64, Reason::NoAnswer);
            self.wave().into_iter().for_each(|wave| wave.make_room(room as f64));
        }
    }

    /// No request could start in a whole half, as long ones had every slot. In a low half that says
    /// nothing: those of the high half may only have been slow to leave.
    pub(super) fn on_starved(&mut self) {
        let max = self.max;
        if let Some(wave) = self.wave().filter(|it| it.is_high()) {
            wave.centre = (MARGIN * wave.centre).min(max);
        }
    }

    /// With nothing against it, a surge gets more room at once.
    pub(super) fn on_limit_reached(&mut self) {
        if matches!(self.phase, Phase::Open) && self.limit < self.max {
            self.enter(Phase::Rising { base: self.latest }, 2.0 * self.limit, Reason::Growth);
        }
    }

    /// Results such as 404s are no grounds for a limit, so doubling goes on without a reading.
    pub(super) fn on_ignored_round(&mut self, peak: usize) {
        if let Phase::Rising { base } = self.phase
            && peak >= self.limit()
            && self.limit < self.max
        {
            self.enter(Phase::Rising { base }, 2.0 * self.limit, Reason::Growth);
        }
    }

    pub(super) fn on_success(&mut self, sample: &Sample, time: Seconds, control: &Control) {
        let in_flight = control.in_flight();
        self.recent += (time - self.recent) / 32.0;
        match (&self.phase, self.usual) {
            (Phase::Holding(_), _) => {
                let started_at = control.unix_time() - (control.now() - sample.started_at);
                self.alignment.on_success(started_at.as_secs_f64(), time);
            }
            (Phase::Open | Phase::Rising { .. }, Some(usual))
                if usual.variance <= ROUGH
                    && self.recent > FAR_SLOWER * usual.duration()
                    && in_flight as f64 > SWAMPED * (usual.in_flight + 2.0) =>
            {
                self.watch(MARGIN * in_flight as f64);
            }
            _ => {}
        }
    }

    /// `is_overloaded` says that failures, and not this limit, may be what holds requests back.
    pub(super) fn on_reading(
        &mut self,
        mut reading: Reading,
        control: &Control,
        is_overloaded: bool,
    ) {
        self.backlog.look(control);
        self.inflation.count(&reading);
        if self.backlog.is_piling_up() && control.waiting() > 0 && !is_overloaded {
            reading.held_share = 1.0;
        }
        if self
            .latest
            .replace(reading)
            .is_some_and(|it| it.includes_bodies != reading.includes_bodies)
        {
            self.usual = self.usual.map(|it| it.revised_by(&reading));
            self.inflation.start_over(self.usual);
            self.wave().into_iter().for_each(Wave::forget_readings);
        }
        if is_overloaded {
            // A failing backend's times are no baseline, and would hold it back once it has healed.
            self.inflation.start_over(None);
        }
        if is_overloaded && matches!(self.phase, Phase::Open) {
            // Or all the unused room would be let loose at once when the overload's bound lifts.
            self.limit = self.limit.min(reading.peak);
        }
        match self.phase {
            Phase::Open if self.is_far_slower(&reading) => {
                self.watch(MARGIN * ALIKE * reading.peak)
            }
            Phase::Open => self.stay_open(reading),
            Phase::Rising { base } => self.rise(base, reading),
            Phase::Watching { rounds, first } => {
                self.go_on_watching(rounds, first.unwrap_or(reading), reading)
            }
            Phase::Falling { from, undo } => self.fall(from.revised_by(&reading), undo, reading),
            Phase::Holding(Wave { centre, .. }) if self.is_far_slower(&reading) => {
                self.watch(centre)
            }
            Phase::Holding(ref mut wave) if is_overloaded && !reading.is_held() => {
                wave.forget_readings()
            }
            Phase::Holding(_) => self.steer(reading),
        }
    }
}

/// Judging a reading.
impl Capacity {
    /// From 0 well below the user's target RTT, to 1 just above it.
    fn lateness(&self, reading: &Reading) -> f64 {
        self.target_rtt.map_or(0.0, |target| (5.0 * (reading.rtt / target - 0.85)).clamp(0.0, 1.0))
    }

    fn target_slope(&self, reading: &Reading) -> f64 {
        let inflation = self.usual.map_or(1.0, |it| self.inflation.by_queue(&it));
        let slope = if self.backlog.is_piling_up() {
            BACKLOG_SLOPE
        } else {
            (TARGET_SLOPE * (MAX_INFLATION / inflation).min(1.0)).max(LEAST_SLOPE)
        };
        slope + self.lateness(reading) * (LEAST_SLOPE - slope)
    }

    /// Whether a longer duration has cost throughput, as no more were in flight to make up for it.
    fn has_lost_throughput(&self, reading: &Reading) -> bool {
        let is_no_more = self.usual.is_some_and(|it| reading.in_flight < ALIKE * it.in_flight);
        reading.is_held() || (reading.is_level() && is_no_more)
    }

    fn is_far_slower(&self, reading: &Reading) -> bool {
        let bar = match self.phase {
            Phase::Holding(_) => FAR_SLOWER,
            _ if self.lateness(reading) == 1.0 => MARGIN,
            _ if self.has_lost_throughput(reading) && !self.backlog.is_piling_up() => {
                FAR_SLOWER_FOR_CALLERS
            }
            _ => FAR_SLOWER_FOR_ARRIVALS,
        };
        let is_slower = |usual: Reading| usual.rise_to(reading).at_least(2.0) > bar.ln();
        reading.in_flight >= 2.0 && self.usual.is_some_and(is_slower)
    }
}
