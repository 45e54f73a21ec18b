//! What an algorithm can see and set.

use std::time::Duration;

use super::{Evidence, Reason, Round};
use crate::{
    InvalidSetting,
    clock::{LONGEST_SPAN, NEVER},
    error::require,
};

/// The highest concurrency limit.
pub(super) const MAX_LIMIT: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bounds {
    pub(crate) min: usize,
    pub(crate) max: usize,
}

impl Bounds {
    pub(crate) fn new(min: usize, max: usize) -> Result<Self, InvalidSetting> {
        let range = format_args!("from 1 to {MAX_LIMIT}");
        require((1..=MAX_LIMIT).contains(&max), "max_concurrency_limit", max, range)?;
        let range = format_args!("from 1 to the maximum, {max}");
        require((1..=max).contains(&min), "min_concurrency", min, range)?;
        Ok(Self { min, max })
    }
}

/// An [`Algorithm`](super::Algorithm)'s view of its limiter: the time, the counts, and the
/// settings that it may change. Tests get one from a [`TestControl`](super::TestControl).
#[derive(Debug)]
pub struct Control {
    pub(super) now: Duration,
    wall_origin: Duration,
    pub(super) in_flight: usize,
    /// How many more are in flight that count only against the highest limit.
    pub(super) excused: usize,
    pub(super) waiting: usize,
    pub(super) started: u64,
    pub(super) bounds: Bounds,
    pub(super) reason: Reason,
    pub(super) evidence: Option<Evidence>,
    pub(super) paused_until: Duration,
    pub(super) timer: Duration,
    /// How many more requests go untimed.
    pub(super) skip: usize,
    pub(super) round: Option<Round>,
    limit: usize,
    spacing: Duration,
}

impl Control {
    pub(super) fn new(limit: usize, bounds: Bounds, wall_origin: Duration) -> Self {
        Self {
            wall_origin,
            now: Duration::ZERO,
            in_flight: 0,
            excused: 0,
            waiting: 0,
            started: 0,
            bounds,
            reason: Reason::Initial,
            evidence: None,
            paused_until: Duration::ZERO,
            timer: NEVER,
            skip: 0,
            round: None,
            limit: limit.clamp(bounds.min, bounds.max),
            spacing: Duration::ZERO,
        }
    }

    /// Clears what an algorithm has set, for a new one. A pause is the backend's wish, and stays.
    pub(super) fn restart(&mut self, limit: usize) {
        self.set_limit(limit, Reason::Initial);
        self.set_spacing(Duration::ZERO, Reason::Initial);
        (self.evidence, self.timer, self.skip, self.excused) = (None, NEVER, 0, 0);
    }

    /// The time since the layer was built. It never goes back.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The time since the Unix epoch, by which clients on different machines can act together.
    pub fn unix_time(&self) -> Duration {
        self.wall_origin + self.now
    }

    /// The number of requests in flight.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The number of requests waiting for a slot.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// How many timed requests have started before now.
    ///
    /// Note this when you change the limit: a [`Sample`](super::Sample) with at least this
    /// `sequence` was started under the new one.
    pub fn started(&self) -> u64 {
        self.started
    }

    /// The current limit. It can change between calls, when the user changes the bounds.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The lowest limit that may be set.
    pub fn min_limit(&self) -> usize {
        self.bounds.min
    }

    /// The highest limit that may be set.
    pub fn max_limit(&self) -> usize {
        self.bounds.max
    }

    /// Sets the limit, clamped to the bounds. Requests that are in flight above it go on.
    pub fn set_limit(&mut self, limit: usize, reason: Reason) {
        let limit = limit.clamp(self.bounds.min, self.bounds.max);
        if limit != self.limit {
            (self.limit, self.reason) = (limit, reason);
        }
    }

    /// The least time from one start to the next.
    pub fn spacing(&self) -> Duration {
        self.spacing
    }

    /// Spaces the starts of requests, for a backend that even the lowest limit overloads.
    /// Zero, the initial value, turns that off.
    pub fn set_spacing(&mut self, spacing: Duration, reason: Reason) {
        let spacing = spacing.min(LONGEST_SPAN);
        if spacing != self.spacing {
            (self.spacing, self.reason) = (spacing, reason);
        }
    }

    /// Starts no request for `delay` from now. It never shortens a pause.
    pub fn pause(&mut self, delay: Duration, reason: Reason) {
        let until = self.now + delay.min(LONGEST_SPAN);
        if until > self.paused_until.max(self.now) {
            (self.paused_until, self.reason) = (until, reason);
        }
    }

    /// Sets what the [snapshot](super::Snapshot::evidence) gives as the grounds for the limit.
    pub(super) fn set_evidence(&mut self, evidence: Option<Evidence>) {
        self.evidence = evidence;
    }

    /// Asks for one call of [`on_timer`](super::Algorithm::on_timer), `delay` from now or as soon
    /// after that as a request waits. It replaces any earlier request.
    pub fn set_timer(&mut self, delay: Duration) {
        self.timer = self.now.saturating_add(delay);
    }

    /// Leaves the next `requests` requests untimed: they read no clock, and give no
    /// sample. For very high rates, where a few samples say as much as all.
    pub fn skip(&mut self, requests: usize) {
        self.skip = requests;
    }

    /// Reports a round of measurement to the layer's histograms, with the limit that it led to.
    pub fn end_round(&mut self, round: Round) {
        self.round = Some(round);
    }
}
