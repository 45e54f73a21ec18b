//! Telling when the dedicated backend needs a rest.

use std::time::Duration;

use super::stage::HOUR;
use crate::{InvalidSetting, clock::LONGEST_SPAN, error::require};

/// The failure share is taken over this many of the latest outcomes.
const RECENT_OUTCOMES: u32 = 20;

/// Fewer failures or signals than these are chance, whatever their share.
const MIN_FAILURES: u32 = 5;
const MIN_SIGNALS: u64 = 3;

/// This many probes in a row must succeed to end a rest.
const PROBES_TO_RECOVER: u8 = 3;

/// Rests double while probes fail, up to this many times the first.
const MAX_REST_GROWTH: u32 = 16;

/// Bad news that comes after the response. See [`Handle::report`](crate::warmup::Handle::report).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// A unit was accepted, and failed later.
    Bounce,
    /// A recipient objected to a unit.
    Complaint,
}

/// When the dedicated backend counts as unhealthy, and what follows.
///
/// An unhealthy backend is rested, and then probed one request at a time until three in a row
/// succeed. Meanwhile the stage is held.
///
/// ```
/// use tower_sluice::warmup::Health;
///
/// let for_a_rollout = Health::default().judge_against_shared().roll_back_after(3);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Health {
    pub(super) max_failure_share: f64,
    max_bounce_share: f64,
    max_complaint_share: f64,
    rest: Duration,
    pub(super) step_back_after: Duration,
    pub(crate) judges_against_shared: bool,
    pub(super) max_failure_ratio: f64,
    pub(super) max_latency_ratio: f64,
    pub(super) roll_back_after: Option<u32>,
    pub(crate) watches_after_end: bool,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            max_failure_share: 0.4,
            max_bounce_share: 0.05,
            max_complaint_share: 0.003,
            rest: Duration::from_secs(30),
            step_back_after: 6 * HOUR,
            judges_against_shared: false,
            max_failure_ratio: 1.25,
            max_latency_ratio: 1.2,
            roll_back_after: None,
            watches_after_end: false,
        }
    }
}

impl Health {
    /// The share of the last 20 outcomes that may be overload; fewer than 5 are always allowed.
    /// 1 turns the check off. Default: 0.4.
    pub fn max_failure_share(self, max_failure_share: f64) -> Self {
        Self { max_failure_share, ..self }
    }

    /// The share of recent units that may bounce; fewer than 3 are always allowed. Default: 0.05.
    pub fn max_bounce_share(self, max_bounce_share: f64) -> Self {
        Self { max_bounce_share, ..self }
    }

    /// The same for complaints. Default: 0.003.
    pub fn max_complaint_share(self, max_complaint_share: f64) -> Self {
        Self { max_complaint_share, ..self }
    }

    /// The first rest. It doubles while probes fail, up to 16 times this. Default: 30 s.
    pub fn rest(self, rest: Duration) -> Self {
        Self { rest, ..self }
    }

    /// The plan steps back by a stage each time that trouble has lasted this long. Default: 6 hours.
    pub fn step_back_after(self, step_back_after: Duration) -> Self {
        Self { step_back_after, ..self }
    }

    /// Compares the failures and latency of dedicated with those of shared at the same time.
    ///
    /// While dedicated looks worse, the stage is held. Once that is beyond chance, the plan steps
    /// back a stage and the backend rests. Failures that shared has too don't rest it.
    pub fn judge_against_shared(self) -> Self {
        Self { judges_against_shared: true, ..self }
    }

    /// When it is [judged against shared](Self::judge_against_shared), dedicated may fail this many
    /// times as often. Infinity turns the check off. Default: 1.25.
    pub fn max_failure_ratio(self, max_failure_ratio: f64) -> Self {
        Self { max_failure_ratio, ..self }
    }

    /// The same for the latency of a typical success. Default: 1.2.
    pub fn max_latency_ratio(self, max_latency_ratio: f64) -> Self {
        Self { max_latency_ratio, ..self }
    }

    /// Ends the rollout as rolled back at this many setbacks: all traffic then goes to shared until
    /// [`Handle::restart`](crate::warmup::Handle::restart). Default: never.
    ///
    /// Each rest is a setback, also one that follows a failed probe. They are forgotten when the
    /// plan gets past the highest stage that had one.
    pub fn roll_back_after(self, setbacks: u32) -> Self {
        Self { roll_back_after: Some(setbacks), ..self }
    }

    /// Keeps these rules in force after the plan has ended. Shared then takes the traffic while
    /// dedicated is unhealthy or not ready.
    pub fn watch_after_end(self) -> Self {
        Self { watches_after_end: true, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidSetting> {
        for (name, share) in [
            ("max_failure_share", self.max_failure_share),
            ("max_bounce_share", self.max_bounce_share),
            ("max_complaint_share", self.max_complaint_share),
        ] {
            require((0.0..=1.0).contains(&share), name, share, "from 0 to 1")?;
        }
        for (name, ratio) in [
            ("max_failure_ratio", self.max_failure_ratio),
            ("max_latency_ratio", self.max_latency_ratio),
        ] {
            require(ratio > 1.0, name, ratio, "above 1")?;
        }
        require(self.roll_back_after != Some(0), "roll_back_after", 0, "at least 1")?;
        require(self.rest <= LONGEST_SPAN, "rest", self.rest, "at most 100 years")?;
        let patience = self.step_back_after;
        require(!patience.is_zero(), "step_back_after", patience, "longer than 0")
    }

    /// The next rest, when trouble has lasted for `trouble`.
    pub(crate) fn rest_after(&self, trouble: Duration) -> Duration {
        (trouble + self.rest).min((self.rest * MAX_REST_GROWTH).min(LONGEST_SPAN))
    }
}

/// The backend is unhealthy: it gets nothing before `until`, and probes from then on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rest {
    pub(crate) since: Duration,
    pub(crate) until: Duration,
}

/// The rests that count toward a rollback.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Setbacks {
    pub(crate) count: u32,
    /// The highest stage that had one.
    pub(crate) stage: u32,
}

/// Recent sends, and the late signals about them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Signals {
    pub(crate) sent: u64,
    pub(crate) bounces: u64,
    pub(crate) complaints: u64,
    /// When they were first too many in this stage.
    pub(crate) bad_since: Option<Duration>,
}

impl Signals {
    /// Returns whether they are now too many, and if so counts them afresh.
    pub(crate) fn add(&mut self, signal: Signal, count: u64, health: &Health) -> bool {
        let (total, max_share) = match signal {
            Signal::Bounce => (&mut self.bounces, health.max_bounce_share),
            Signal::Complaint => (&mut self.complaints, health.max_complaint_share),
        };
        *total = total.saturating_add(count);
        let too_many = *total >= MIN_SIGNALS && *total as f64 > max_share * self.sent as f64;
        if too_many {
            *total = 0;
        }
        too_many
    }

    /// Signals about the last stage's sends are still to come, so those fade and don't vanish.
    pub(crate) fn start_next_stage(&mut self) {
        let Self { sent, bounces, complaints, .. } = *self;
        *self = Self {
            sent: sent / 2,
            bounces: bounces / 2,
            complaints: complaints / 2,
            bad_since: None,
        };
    }
}

/// What this process has lately seen of the dedicated backend.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RecentOutcomes {
    /// One bit for each outcome, the newest lowest, and set for a failure.
    failures: u32,
    outcomes: u32,
    good_probes: u8,
    /// A probe is in flight, and no other starts before this.
    pub(crate) next_probe_at: Duration,
}

impl RecentOutcomes {
    /// Returns whether the backend is now unhealthy.
    #[inline]
    pub(crate) fn note(&mut self, failed: bool, health: &Health) -> bool {
        self.failures = (self.failures << 1 | u32::from(failed)) & ((1 << RECENT_OUTCOMES) - 1);
        self.outcomes = (self.outcomes + 1).min(RECENT_OUTCOMES);
        let failures = self.failures.count_ones();
        failed
            && failures >= MIN_FAILURES
            && f64::from(failures) > health.max_failure_share * f64::from(self.outcomes)
    }

    pub(crate) fn has_failures(&self) -> bool {
        self.failures != 0
    }

    /// A probe that never ends must not block the next for good.
    pub(crate) fn start_probe(&mut self, now: Duration, health: &Health) {
        self.next_probe_at = now + health.rest;
    }

    /// Returns whether the backend has now recovered.
    pub(crate) fn note_good_probe(&mut self) -> bool {
        self.good_probes += 1;
        self.good_probes >= PROBES_TO_RECOVER
    }
}
