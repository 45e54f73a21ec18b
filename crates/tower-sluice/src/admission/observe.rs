//! What a limit that only observes would have done.

use std::time::Duration;

use super::{
    policy::NextSlot,
    rules::{Request, Rules},
};
use crate::{clock::NEVER, error::RejectReason};

/// What a limit would have done with the requests that it has let through while it only observed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Observation {
    /// How many it would have sent at once.
    pub sent: u64,
    /// How many it would have kept waiting.
    pub delayed: u64,
    /// How many it would have refused.
    pub refused: u64,
}

impl Observation {
    pub(crate) fn count(&mut self, forecast: Forecast) {
        *match forecast {
            Forecast::Send => &mut self.sent,
            Forecast::Delay(_) => &mut self.delayed,
            Forecast::Refuse(_) => &mut self.refused,
        } += 1;
    }
}

/// What would have become of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Forecast {
    Send,
    /// For so long, if that is known.
    Delay(Option<Duration>),
    Refuse(RejectReason),
}

impl Forecast {
    /// For a request that would get `slot`, in a queue that would have `places_taken`.
    pub(crate) fn new(
        now: Duration,
        slot: NextSlot,
        places_taken: usize,
        request: Request,
        rules: &Rules,
    ) -> Self {
        let max_wait = rules.limits.map_or(NEVER, |limits| limits.max_wait);
        let expires = now.saturating_add(max_wait).min(request.deadline);
        if request.deadline <= now {
            Self::Refuse(RejectReason::DeadlineExceeded)
        } else if !rules.max_cost.allows(request.cost) {
            Self::Refuse(RejectReason::CostTooHigh)
        } else if slot == NextSlot::Now {
            Self::Send
        } else if rules.limits.is_some_and(|limits| places_taken >= limits.capacity) {
            Self::Refuse(RejectReason::QueueFull)
        } else if slot.time().is_some_and(|time| time > expires) {
            Self::Refuse(RejectReason::WaitTooLong)
        } else {
            Self::Delay(slot.time().map(|time| time.saturating_sub(now)))
        }
    }
}
