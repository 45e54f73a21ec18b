//! The times of one request, from which its samples are made.

use std::time::Duration;

use super::{Control, Sample};
use crate::{Outcome, clock::Stamp};

/// The events of a timed request. One that has not happened is at [`Stamp::NEVER`].
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    sequence: u64,
    in_flight: usize,
    started_at: Stamp,
    /// Only a success is noted here. Any other response ends the timing.
    pub(super) succeeded_at: Stamp,
    pub(super) first_data_at: Stamp,
    pub(super) released_at: Stamp,
}

impl Timing {
    #[inline]
    pub(super) fn start(control: &Control) -> Self {
        Self {
            sequence: control.started,
            in_flight: control.in_flight,
            started_at: Stamp::of(control.now),
            succeeded_at: Stamp::NEVER,
            first_data_at: Stamp::NEVER,
            released_at: Stamp::NEVER,
        }
    }

    /// With no `outcome`, a request that has had a successful response is a success.
    #[inline]
    pub(super) fn sample(&self, now: Duration, outcome: Option<Outcome>) -> Sample {
        let started_at = self.started_at.time();
        let until = |event: Stamp| event.time().min(now).saturating_sub(started_at);
        Sample {
            sequence: self.sequence,
            started_at,
            rtt: until(self.succeeded_at),
            outcome: outcome.or((self.succeeded_at != Stamp::NEVER).then_some(Outcome::Success)),
            first_data: (self.first_data_at != Stamp::NEVER).then(|| until(self.first_data_at)),
            held: until(self.released_at),
            in_flight: self.in_flight,
        }
    }
}
