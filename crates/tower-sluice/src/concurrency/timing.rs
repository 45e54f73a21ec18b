//! The times of one request, from which its samples are made.

use std::time::Duration;

use super::{Control, Sample};
use crate::{Outcome, clock::Stamp};

/// The events of a request. One that has not happened is at [`Stamp::NEVER`].
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(super) sequence: u64,
    in_flight: usize,
    started_at: Stamp,
    /// Only a success is noted here. Any other response ends the timing.
    pub(super) succeeded_at: Stamp,
    pub(super) first_data_at: Stamp,
    pub(super) released_at: Stamp,
}

impl Timing {
    /// That of a request which the algorithm has asked not to time.
    pub(super) const UNTIMED: Self = Self {
        sequence: 0,
        in_flight: 0,
        started_at: Stamp::NEVER,
        succeeded_at: Stamp::NEVER,
        first_data_at: Stamp::NEVER,
        released_at: Stamp::NEVER,
    };

    #[inline(always)]
    pub(super) fn start(control: &Control) -> Self {
        let started_at = Stamp::of(control.now);
        Self {
            sequence: control.started,
            in_flight: control.in_flight,
            started_at,
            ..Self::UNTIMED
        }
    }

    #[inline(always)]
    pub(super) fn is_timed(&self) -> bool {
        self.started_at != Stamp::NEVER
    }

    /// With no `outcome`, a request that has had a successful response is a success.
    #[inline(always)]
    pub(super) fn sample(&self, now: Duration, outcome: Option<Outcome>) -> Sample {
        let (start, now) = (self.started_at.nanos(), Stamp::of(now));
        let until =
            |event: Stamp| Duration::from_nanos(event.min(now).nanos().saturating_sub(start));
        Sample {
            sequence: self.sequence,
            started_at: Duration::from_nanos(start),
            rtt: until(self.succeeded_at),
            outcome: outcome.or((self.succeeded_at != Stamp::NEVER).then_some(Outcome::Success)),
            first_data: (self.first_data_at != Stamp::NEVER).then(|| until(self.first_data_at)),
            held: until(self.released_at),
            in_flight: self.in_flight,
        }
    }
}
