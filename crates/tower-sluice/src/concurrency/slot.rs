//! The guard of one request in flight.

use std::{mem, time::Duration};

use super::{
    policy::{ConcurrencyPolicy, Event},
    timing::Timing,
};
use crate::{
    Classify, Outcome,
    admission::{ClockUse, LimiterRef, Pass},
    classify::judge,
    clock::Stamp,
    macros::debug_fields,
};

/// One request's place under the limit. Dropping it frees the place.
///
/// A [`Hold`] receives it with the response, when the round-trip time is already taken. A failure
/// has been reported by then. A success is reported when the slot is dropped, so until then
/// [`Slot::finish`] can still overrule it.
pub struct Slot {
    limiter: LimiterRef<ConcurrencyPolicy>,
    report: Report,
    is_held: bool,
}

debug_fields!(Slot {});

/// What the algorithm has still to be told.
#[derive(Clone, Copy)]
enum Report {
    Untimed,
    Timed(Timing),
    Done,
}

impl Pass for Slot {
    type Limit = ConcurrencyPolicy;

    #[inline]
    fn new(limiter: LimiterRef<ConcurrencyPolicy>, timing: Option<Timing>) -> Self {
        Self { limiter, report: timing.map_or(Report::Untimed, Report::Timed), is_held: true }
    }
}

impl Slot {
    /// Frees the place, and reports `outcome` unless a failure has been reported already.
    #[inline]
    pub fn finish(mut self, outcome: Outcome) {
        self.end(Some(outcome), None);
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
            let now = self.limiter.clock().now();
            timing.first_data_at = Stamp::of(now);
            report(&self.limiter, Event::FirstData(timing), false, now);
        }
    }

    /// Frees the place now, and leaves the outcome open.
    #[inline]
    pub fn release(&mut self) {
        if let Report::Timed(timing) = &mut self.report
            && self.is_held
        {
            let now = self.limiter.clock().now();
            timing.released_at = Stamp::of(now);
            if timing.first_data_at == Stamp::NEVER {
                (timing.first_data_at, self.is_held) = (timing.released_at, false);
                report(&self.limiter, Event::FirstData(timing), true, now);
            }
        }
        self.free();
    }

    /// Warns if a response of type `T` is more than the classifier `C` can judge.
    pub(crate) fn check_classifier<C, T>(&self) {
        self.limiter.telemetry.check_classifier::<C, T>();
    }

    /// Judges the request's result, and passes the slot on with a response.
    #[inline(always)]
    pub(crate) fn conclude<T, E: 'static, H: Hold<T>>(
        mut self,
        result: Result<T, E>,
        classifier: &impl Classify<T, E>,
        hold: &H,
    ) -> Result<H::Response, E> {
        match (judge(classifier, &result), &mut self.report) {
            (Outcome::Success, Report::Timed(timing)) => {
                timing.succeeded_at = Stamp::of(self.limiter.clock().now());
            }
            (Outcome::Success, _) => {}
            (failure, _) => self.tell_outcome(Some(failure), false, None),
        }
        result.map(|response| hold.hold(response, self))
    }

    /// Drops the slot at the time of its response, which saves reading the clock again.
    #[inline(always)]
    fn end_at_response(mut self) {
        let now = match &self.report {
            Report::Timed(timing) if timing.succeeded_at != Stamp::NEVER => {
                Some(timing.succeeded_at.time())
            }
            _ => None,
        };
        self.end(None, now);
    }

    /// The report and the freeing share one lock, so that a cut applies before the place is given
    /// to another.
    #[inline(always)]
    fn end(&mut self, outcome: Option<Outcome>, now: Option<Duration>) {
        self.tell_outcome(outcome, self.is_held, now);
        self.free();
    }

    #[inline(always)]
    fn tell_outcome(&mut self, outcome: Option<Outcome>, frees_slot: bool, now: Option<Duration>) {
        let pending = mem::replace(&mut self.report, Report::Done);
        let event = match (&pending, outcome) {
            (Report::Timed(timing), _) => Event::Finish(timing, outcome),
            (Report::Untimed, Some(Outcome::Overload { retry_after })) => {
                Event::UntimedOverload(retry_after)
            }
            _ => return,
        };
        self.is_held &= !frees_slot;
        report(&self.limiter, event, frees_slot, now.unwrap_or_else(|| self.limiter.clock().now()));
    }

    #[inline(always)]
    fn free(&mut self) {
        if mem::take(&mut self.is_held) {
            self.limiter.lock_for(ClockUse::Always).queue.policy().free_slot();
        }
    }
}

fn report(
    limiter: &LimiterRef<ConcurrencyPolicy>,
    event: Event<'_>,
    frees_slot: bool,
    now: Duration,
) {
    let queue = &mut limiter.lock_at(now).queue;
    let (now, waiting) = (queue.now(), queue.waiting());
    queue.policy().report(event, frees_slot, now, waiting);
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        if self.is_held || matches!(self.report, Report::Timed(_)) {
            self.end(None, None);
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
    fn hold(&self, response: T, slot: Slot) -> T {
        slot.end_at_response();
        response
    }
}
