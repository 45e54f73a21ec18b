//! The guard of one request in flight.

use std::{mem, sync::Arc, time::Duration};

use super::{Sample, gate::ConcurrencyGate};
use crate::{Outcome, macros::debug_fields, wait::Limiter};

/// One request's place under the limit. Dropping it frees the place.
///
/// A [`Hold`] receives it with the response, when the round-trip time is already taken. A failure
/// has been reported by then. A success is reported when the slot is dropped, so until then
/// [`Slot::finish`] can still overrule it.
pub struct Slot {
    limiter: Arc<Limiter<ConcurrencyGate>>,
    report: Report,
    occupied: bool,
}

debug_fields!(Slot { occupied });

/// What the algorithm has still to be told.
#[derive(Clone, Copy)]
enum Report {
    Untimed,
    Timed { sequence: u64, started_at: Duration, answered_at: Option<Duration> },
    Done,
}

impl Slot {
    /// Takes charge of a place that the limiter has just given out.
    #[inline]
    pub(super) fn start(limiter: Arc<Limiter<ConcurrencyGate>>) -> Self {
        // The guard comes first, in case the algorithm panics.
        let mut slot = Self { limiter, report: Report::Untimed, occupied: true };
        slot.limiter.shared.telemetry.in_flight_changed(1.0, &slot.limiter.door);
        if !slot.limiter.shared.take_skip() {
            let (sequence, started_at) = slot.limiter.start_timed();
            slot.report = Report::Timed { sequence, started_at, answered_at: None };
        }
        slot
    }

    /// Frees the place, and reports `outcome` unless a failure has been reported already.
    #[inline]
    pub fn finish(mut self, outcome: Outcome) {
        self.report(Some(outcome));
    }

    /// Frees the place now, and leaves the outcome open.
    #[inline]
    pub fn release(&mut self) {
        if mem::take(&mut self.occupied) {
            if self.limiter.door.leave() {
                self.limiter.update(|_| ());
            }
            self.limiter.shared.telemetry.in_flight_changed(-1.0, &self.limiter.door);
        }
    }

    /// Notes that the response has come.
    pub(super) fn answer(&mut self, outcome: Outcome) {
        if outcome != Outcome::Success {
            self.report(Some(outcome));
        } else if let Report::Timed { answered_at, .. } = &mut self.report {
            *answered_at = Some(self.limiter.now());
        }
    }

    #[inline]
    fn report(&mut self, outcome: Option<Outcome>) {
        match (mem::replace(&mut self.report, Report::Done), outcome) {
            (Report::Timed { sequence, started_at, answered_at }, _) => {
                self.limiter.finish_timed(|now| Sample {
                    sequence,
                    started_at,
                    rtt: answered_at.unwrap_or(now).saturating_sub(started_at),
                    outcome: outcome.or(answered_at.map(|_| Outcome::Success)),
                });
            }
            (Report::Untimed, Some(Outcome::Overload { retry_after })) => {
                self.limiter.consult(|algorithm, control| {
                    algorithm.on_untimed_overload(retry_after, control)
                });
            }
            _ => {}
        }
    }
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        /// Frees the place even if the algorithm panics.
        struct Release<'a>(&'a mut Slot);

        impl Drop for Release<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.release();
            }
        }

        // The report comes first, so that a cut applies before the place is given to another.
        Release(self).0.report(None);
    }
}

/// Decides how long a request keeps its [`Slot`] after its response of type `T` has come.
///
/// Implement it to hand the slot to a stream of your own.
pub trait Hold<T>: Clone {
    /// The response that the caller gets.
    type Response;

    /// Passes the response on, with the slot or without.
    fn hold(&self, response: T, slot: Slot) -> Self::Response;

    /// Classified responses come here first, so that the default can skip a reading of the clock.
    #[doc(hidden)]
    #[inline]
    fn answer(&self, response: T, outcome: Outcome, mut slot: Slot) -> Self::Response {
        slot.answer(outcome);
        self.hold(response, slot)
    }
}

/// The slot is freed when the response future completes: for HTTP, at the headers.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct UntilResponse;

impl<T> Hold<T> for UntilResponse {
    type Response = T;

    fn hold(&self, response: T, _slot: Slot) -> T {
        response
    }

    #[inline]
    fn answer(&self, response: T, outcome: Outcome, slot: Slot) -> T {
        slot.finish(outcome);
        response
    }
}
