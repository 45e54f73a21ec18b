//! The guard of one request in flight.

use std::{mem, sync::Arc};

use super::gate::ConcurrencyGate;
use crate::{Outcome, clock::Stamp, macros::debug_fields, wait::Limiter};

/// One request's place under the limit. Dropping it frees the place.
///
/// A [`Hold`] receives it with the response, when the round-trip time is already taken. A failure
/// has been reported by then. A success is reported when the slot is dropped, so until then
/// [`Slot::finish`] can still overrule it.
pub struct Slot {
    place: Place,
    report: Report,
}

debug_fields!(Slot {});

/// Frees the place when dropped: after the slot's report, so that a cut applies before the place is
/// given to another, and even if the algorithm panics.
struct Place {
    limiter: Arc<Limiter<ConcurrencyGate>>,
    is_held: bool,
}

impl Place {
    #[inline]
    fn free(&mut self) {
        if mem::take(&mut self.is_held) {
            self.limiter.free_place();
        }
    }
}

impl Drop for Place {
    #[inline]
    fn drop(&mut self) {
        self.free();
    }
}

/// What the algorithm has still to be told.
#[derive(Clone, Copy)]
#[repr(u64)] // Whole words, for the same reason as `Stamp`.
enum Report {
    Untimed,
    Timed { sequence: u64, started_at: Stamp },
    Answered { sequence: u64, started_at: Stamp, answered_at: Stamp },
    Done,
}

impl Slot {
    /// Takes charge of a place that the limiter has just given out.
    #[inline]
    pub(super) fn start(limiter: Arc<Limiter<ConcurrencyGate>>) -> Self {
        let place = Place { limiter, is_held: true };
        place.limiter.shared.telemetry.in_flight_changed(1.0);
        if place.limiter.shared.take_skip() {
            return Self { place, report: Report::Untimed };
        }
        let (sequence, started_at) = place.limiter.start_timed();
        Self { place, report: Report::Timed { sequence, started_at } }
    }

    /// Frees the place, and reports `outcome` unless a failure has been reported already.
    #[inline]
    pub fn finish(mut self, outcome: Outcome) {
        self.report(Some(outcome));
    }

    /// Frees the place now, and leaves the outcome open.
    #[inline]
    pub fn release(&mut self) {
        self.place.free();
    }

    /// Notes that the response has come.
    #[inline]
    pub(super) fn answer(&mut self, outcome: Outcome) {
        if outcome != Outcome::Success {
            self.report(Some(outcome));
        } else if let Report::Timed { sequence, started_at } = self.report {
            let answered_at = Stamp::of(self.place.limiter.now());
            self.report = Report::Answered { sequence, started_at, answered_at };
        }
    }

    #[inline]
    fn report(&mut self, outcome: Option<Outcome>) {
        let limiter = &*self.place.limiter;
        match mem::replace(&mut self.report, Report::Done) {
            Report::Timed { sequence, started_at } => {
                limiter.finish_timed(sequence, started_at, None, outcome)
            }
            Report::Answered { sequence, started_at, answered_at } => {
                let outcome = outcome.or(Some(Outcome::Success));
                limiter.finish_timed(sequence, started_at, Some(answered_at), outcome);
            }
            Report::Untimed => {
                if let Some(Outcome::Overload { retry_after }) = outcome {
                    limiter.untimed_overload(retry_after);
                }
            }
            Report::Done => {}
        }
    }
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        if let Report::Timed { .. } | Report::Answered { .. } = self.report {
            self.report(None);
        }
    }
}

/// Decides how long a request keeps its [`Slot`] after its response of type `T` has come.
///
/// Implement it to hand the slot to a stream of your own.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't hold a slot in a response of type `{T}`",
    note = "`BodyHold` takes an `http::Response`, or with the feature `reqwest` a `reqwest::Response`"
)]
pub trait Hold<T>: Clone {
    /// The response that the caller gets.
    type Response;

    /// Passes the response on, with the slot or without.
    fn hold(&self, response: T, slot: Slot) -> Self::Response;
}

/// The slot is freed when the response future completes: for HTTP, at the headers.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct UntilResponse;

impl<T> Hold<T> for UntilResponse {
    type Response = T;

    #[inline]
    fn hold(&self, response: T, _slot: Slot) -> T {
        response
    }
}
