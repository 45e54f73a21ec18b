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

/// Bad news that comes after the response. See [`Handle::report`](super::Handle::report).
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
#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    max_failure_share: f64,
    max_bounce_share: f64,
    max_complaint_share: f64,
    rest: Duration,
    pub(super) step_back_after: Duration,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            max_failure_share: 0.4,
            max_bounce_share: 0.05,
            max_complaint_share: 0.003,
            rest: Duration::from_secs(30),
            step_back_after: 6 * HOUR,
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

    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        for (name, share) in [
            ("max_failure_share", self.max_failure_share),
            ("max_bounce_share", self.max_bounce_share),
            ("max_complaint_share", self.max_complaint_share),
        ] {
            require((0.0..=1.0).contains(&share), name, share, "from 0 to 1")?;
        }
        require(self.rest <= LONGEST_SPAN, "rest", self.rest, "at most 100 years")?;
        let patience = self.step_back_after;
        require(!patience.is_zero(), "step_back_after", patience, "longer than 0")
    }

    /// The next rest, when trouble has lasted for `trouble`.
    pub(super) fn rest_after(&self, trouble: Duration) -> Duration {
        (trouble + self.rest).min((self.rest * MAX_REST_GROWTH).min(LONGEST_SPAN))
    }
}

/// The backend is unhealthy: it gets nothing before `until`, and probes from then on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rest {
    pub(super) since: Duration,
    pub(super) until: Duration,
}

/// Recent sends, and the late signals about them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Signals {
    pub(super) sent: u64,
    pub(super) bounces: u64,
    pub(super) complaints: u64,
    /// When they were first too many in this stage.
    pub(super) bad_since: Option<Duration>,
}

impl Signals {
    /// Returns whether they are now too many, and if so counts them afresh.
    pub(super) fn add(&mut self, signal: Signal, count: u64, health: &Health) -> bool {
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
    pub(super) fn start_next_stage(&mut self) {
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
pub(super) struct Watch {
    /// One bit for each outcome, the newest lowest, and set for a failure.
    failures: u32,
    outcomes: u32,
    good_probes: u8,
    /// A probe is in flight, and no other starts before this.
    pub(super) next_probe_at: Duration,
}

impl Watch {
    /// Returns whether the backend is now unhealthy.
    #[inline]
    pub(super) fn note(&mut self, failed: bool, health: &Health) -> bool {
        self.failures = (self.failures << 1 | u32::from(failed)) & ((1 << RECENT_OUTCOMES) - 1);
        self.outcomes = (self.outcomes + 1).min(RECENT_OUTCOMES);
        let failures = self.failures.count_ones();
        failed
            && failures >= MIN_FAILURES
            && f64::from(failures) > health.max_failure_share * f64::from(self.outcomes)
    }

    /// A probe that never ends must not block the next for good.
    pub(super) fn start_probe(&mut self, now: Duration, health: &Health) {
        self.next_probe_at = now + health.rest;
    }

    /// Returns whether the backend has now recovered.
    pub(super) fn note_good_probe(&mut self) -> bool {
        self.good_probes += 1;
        self.good_probes >= PROBES_TO_RECOVER
    }
}
