//! The guard of one request in flight.

use std::mem;

use super::{
    policy::{ConcurrencyPolicy, Event},
    timing::Timing,
};
use crate::{
    Classify, Outcome,
    admission::{ClockUse, LimiterRef, Pass, Time},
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
    timing: Timing,
    /// Whether the algorithm has been told how the request ended.
    is_reported: bool,
    is_held: bool,
}

debug_fields!(Slot {});

impl Pass for Slot {
    type Limit = ConcurrencyPolicy;

    #[inline(always)]
    fn new(limiter: LimiterRef<ConcurrencyPolicy>, timing: Timing, _: crate::Cost) -> Self {
        Self { limiter, timing, is_reported: false, is_held: true }
    }

    fn uncharged(limiter: LimiterRef<ConcurrencyPolicy>) -> Self {
        Self { limiter, timing: Timing::UNTIMED, is_reported: true, is_held: false }
    }
}

impl Slot {
    /// Frees the place, and reports `outcome` unless a failure has been reported already.
    #[inline]
    pub fn finish(mut self, outcome: Outcome) {
        self.end(Some(outcome));
    }

    /// Reports that the first data of a stream has come. Only the first call counts.
    ///
    /// A server may send its headers before it queues a request, so this is the time that shows
    /// a queue. It also lets the algorithm learn from a stream long before that ends.
    #[inline]
    pub fn first_data(&mut self) {
        if self.is_timing() && self.timing.first_data_at == Stamp::NEVER {
            self.timing.first_data_at = self.now();
            self.report(Event::FirstData, Freeing::No, self.timing.first_data_at);
        }
    }

    /// Frees the place now, and leaves the outcome open.
    #[inline]
    pub fn release(&mut self) {
        if self.is_timing() && self.is_held {
            self.timing.released_at = self.now();
            if self.timing.first_data_at == Stamp::NEVER {
                self.timing.first_data_at = self.timing.released_at;
                self.report(Event::FirstData, Freeing::Yes, self.timing.released_at);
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
        match judge(classifier, &result) {
            Outcome::Success if self.is_timing() => self.timing.succeeded_at = self.now(),
            Outcome::Success => {}
            failure => self.report_end(Some(failure), Freeing::No),
        }
        match result {
            Ok(response) => Ok(hold.hold(response, self)),
            Err(error) => Err(error),
        }
    }

    /// Drops the slot at the time of its response, which saves reading the clock again.
    #[inline(always)]
    fn end_at_response(mut self) {
        if self.is_timing() && self.timing.succeeded_at != Stamp::NEVER {
            self.is_reported = true;
            self.report(Event::Finish(None), Freeing::Yes, self.timing.succeeded_at);
        }
    }

    #[inline]
    fn is_timing(&self) -> bool {
        self.timing.is_timed() && !self.is_reported
    }

    #[inline(always)]
    fn now(&self) -> Stamp {
        Stamp::of(self.limiter.clock().now())
    }

    fn end(&mut self, outcome: Option<Outcome>) {
        self.report_end(outcome, Freeing::Yes);
        self.free();
    }

    fn report_end(&mut self, outcome: Option<Outcome>, freeing: Freeing) {
        let event = match outcome {
            _ if mem::replace(&mut self.is_reported, true) => return,
            _ if self.timing.is_timed() => Event::Finish(outcome),
            Some(Outcome::Overload { retry_after }) => Event::UntimedOverload(retry_after),
            _ => return,
        };
        self.report(event, freeing, self.now());
    }

    /// The report and the freeing share one lock, so that a cut applies before the place is given
    /// to another.
    #[inline(always)]
    fn report(&mut self, event: Event, freeing: Freeing, now: Stamp) {
        let frees_slot = freeing == Freeing::Yes && mem::take(&mut self.is_held);
        self.limiter.update(
            Time::At(now.time()),
            #[inline(always)]
            |state| {
                let (now, waiting) = (state.queue.now(), state.queue.waiting());
                state.queue.policy().report(event, &self.timing, frees_slot, now, waiting);
            },
        );
    }

    fn free(&mut self) {
        if mem::take(&mut self.is_held) {
            let time = Time::IfNeeded(ClockUse::Always);
            self.limiter.update(time, |state| state.queue.policy().free_slot());
        }
    }
}

/// Whether a report to the algorithm also frees the slot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Freeing {
    Yes,
    No,
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        if self.is_held || self.is_timing() {
            self.end(None);
        }
    }
}

/// Decides how long a request keeps its [`Slot`] after its response of type `T` has come.
///
/// Implement it to hand the slot to a stream of your own, and call [`Slot::first_data`] when the
/// first item arrives.
///
/// This one keeps the slot for as long as the caller keeps a cursor:
///
/// ```
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_sluice::AdaptiveConcurrencyLimitLayer;
/// use tower_sluice::concurrency::{Hold, Slot};
///
/// struct Cursor;
///
/// #[derive(Clone)]
/// struct WhileOpen;
///
/// impl Hold<Cursor> for WhileOpen {
///     type Response = (Cursor, Slot);
///
///     fn hold(&self, cursor: Cursor, slot: Slot) -> (Cursor, Slot) {
///         (cursor, slot)
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let limit = AdaptiveConcurrencyLimitLayer::builder().hold(WhileOpen).build()?;
/// let database = limit.layer(service_fn(|()| async { Ok::<_, BoxError>(Cursor) }));
///
/// let open = database.oneshot(()).await?;
/// assert_eq!(limit.handle().snapshot().in_flight, 1);
/// drop(open);
/// assert_eq!(limit.handle().snapshot().in_flight, 0);
/// # Ok(()) }
/// ```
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

    #[inline(always)]
    fn hold(&self, response: T, slot: Slot) -> T {
        slot.end_at_response();
        response
    }
}
