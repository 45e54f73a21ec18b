//! The guard of one request in flight.

use std::{mem, sync::Arc, time::Duration};

use super::{Control, Sample, gate::ConcurrencyGate};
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
    Timed(Timing),
    Done,
}

/// The events of a timed request. One that has not happened is at [`Stamp::NEVER`].
#[derive(Clone, Copy)]
pub(super) struct Timing {
    sequence: u64,
    in_flight: usize,
    started_at: Stamp,
    /// Only a success is noted here. Any other response ends the timing.
    succeeded_at: Stamp,
    pub(super) first_data_at: Stamp,
    released_at: Stamp,
}

impl Timing {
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

impl Slot {
    /// Takes charge of a place that the limiter has just given out.
    #[inline]
    pub(super) fn start(limiter: Arc<Limiter<ConcurrencyGate>>) -> Self {
        let place = Place { limiter, is_held: true };
        place.limiter.shared.telemetry.in_flight_changed(1.0);
        if place.limiter.shared.take_skip() {
            return Self { place, report: Report::Untimed };
        }
        let report = Report::Timed(place.limiter.start_timed());
        Self { place, report }
    }

    /// Frees the place, and reports `outcome` unless a failure has been reported already.
    #[inline]
    pub fn finish(mut self, outcome: Outcome) {
        self.report(Some(outcome));
    }

    /// Reports that the first data of a stream has come. Only the first call counts.
    ///
    /// A server may send its headers before it queues a request, so this is the time that shows
    /// a queue. It also lets the algorithm learn from a stream long before that ends.
    #[inline]
    pub fn first_data(&mut self) {
        if let Report::Timed(timing) = &mut self.report
            && timing.first_data_at == Stamp::NEVER
        {
            self.place.limiter.report_first_data(timing);
        }
    }

    /// Frees the place now, and leaves the outcome open.
    #[inline]
    pub fn release(&mut self) {
        self.first_data();
        if let Report::Timed(timing) = &mut self.report {
            timing.released_at = timing.released_at.min(Stamp::of(self.place.limiter.now()));
        }
        self.place.free();
    }

    /// Notes that the response has come.
    #[inline]
    pub(super) fn answer(&mut self, outcome: Outcome) {
        if outcome != Outcome::Success {
            self.report(Some(outcome));
        } else if let Report::Timed(timing) = &mut self.report {
            timing.succeeded_at = Stamp::of(self.place.limiter.now());
        }
    }

    #[inline]
    fn report(&mut self, outcome: Option<Outcome>) {
        let limiter = &*self.place.limiter;
        match (mem::replace(&mut self.report, Report::Done), outcome) {
            (Report::Timed(timing), _) => limiter.finish_timed(&timing, outcome),
            (Report::Untimed, Some(Outcome::Overload { retry_after })) => {
                limiter.untimed_overload(retry_after);
            }
            _ => {}
        }
    }
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        if let Report::Timed(_) = self.report {
            self.report(None);
        }
    }
}

/// Decides how long a request keeps its [`Slot`] after its response of type `T` has come.
///
/// Implement it to hand the slot to a stream of your own, and call [`Slot::first_data`] when the
/// first item arrives.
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
