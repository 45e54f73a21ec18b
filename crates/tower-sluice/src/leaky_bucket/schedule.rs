//! The trait for schedules.

use std::time::Duration;

use super::Rate;
use crate::{
    admission::{Demand, NextSlot},
    cost::Cost,
};

/// What a request turned out to cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Correction {
    /// What it was charged.
    pub estimated: Cost,
    /// What it should have been charged.
    pub actual: Cost,
    /// When it was charged. A permit knows that, and a handle doesn't.
    pub charged_at: Option<Duration>,
}

impl Correction {
    /// For a request of which it isn't known when it left.
    pub(super) fn new(estimated: Cost, actual: Cost) -> Self {
        Self { estimated, actual, charged_at: None }
    }
}

/// Says when requests may leave. Its methods run under the bucket's lock, and must not block.
///
/// The bucket calls [`next_slot_for_cost`](Self::next_slot_for_cost), [`charge_cost`](Self::charge_cost) and
/// [`correct`](Self::correct). By default these pass on to the simpler methods, which are all that
/// an even rate needs. For more, see [`Feature`](super::source::Feature).
///
/// This one keeps the usual pace, and lets nothing leave once a budget is spent:
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::leaky_bucket::source::{Demand, NextSlot, Pacer, Schedule, Setup};
/// use tower_sluice::{LeakyBucketLayer, leaky_bucket::Rate};
///
/// struct Budget {
///     pacer: Pacer,
///     left: u64,
/// }
///
/// impl Schedule for Budget {
///     fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
///         if ahead.cost < self.left { self.pacer.next_slot(now, ahead) } else { NextSlot::Unavailable }
///     }
///
///     fn charge(&mut self, now: Duration, cost: u64) {
///         self.left = self.left.saturating_sub(cost);
///         self.pacer.charge(now, cost);
///     }
///
///     fn settle(&mut self, now: Duration, estimated: u64, actual: u64) {
///         self.left = self.left.saturating_add(estimated).saturating_sub(actual);
///         self.pacer.settle(now, estimated, actual);
///     }
///
///     fn set_rates(&mut self, now: Duration, rates: &[Rate]) {
///         self.pacer.set_rates(now, rates);
///     }
///
///     fn pause(&mut self, until: Duration) {
///         self.pacer.pause(until);
///     }
/// }
///
/// fn two_in_all(setup: Setup<'_>) -> Box<dyn Schedule> {
///     Box::new(Budget { pacer: setup.pacer(), left: 2 })
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let builder = LeakyBucketLayer::builder().rate(10, Duration::from_secs(1));
/// let bucket = builder.slot_source(two_in_all).build()?;
/// bucket.acquire().await?;
/// bucket.acquire().await?;
/// assert!(bucket.acquire().await.is_err());
/// # Ok(()) }
/// ```
pub trait Schedule: Send {
    /// When a request may leave if `ahead` leaves before it. This charges nothing.
    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot;

    /// Charges a request that leaves now. In back-pressure mode its slot may not have come.
    fn charge(&mut self, now: Duration, cost: u64);

    /// Corrects an earlier charge of `estimated` to `actual`.
    fn settle(&mut self, now: Duration, estimated: u64, actual: u64);

    /// [`next_slot`](Self::next_slot), for a schedule to which the request's own cost matters.
    fn next_slot_for_cost(&mut self, now: Duration, ahead: Demand, _cost: Cost) -> NextSlot {
        self.next_slot(now, ahead)
    }

    /// [`charge`](Self::charge), with both parts of the cost.
    fn charge_cost(&mut self, now: Duration, cost: Cost) {
        self.charge(now, cost.total());
    }

    /// [`settle`](Self::settle), with all that is known of the request.
    fn correct(&mut self, now: Duration, correction: Correction) {
        self.settle(now, correction.estimated.total(), correction.actual.total());
    }

    /// Takes back the latest charge, whose request was refused further in and never sent.
    fn refund(&mut self, now: Duration, cost: Cost, _charged_at: Duration) {
        self.settle(now, cost.total(), 0);
    }

    /// Forgets what has been charged, which is no more than `most_owed`. A pause stays.
    fn clear_debt(&mut self, now: Duration, most_owed: u64) {
        self.settle(now, most_owed, 0);
    }

    /// Changes the rates, which are already validated.
    fn set_rates(&mut self, now: Duration, rates: &[Rate]);

    /// Gives this key rates of its own, until the next [`set_rates`](Self::set_rates).
    fn set_own_rates(&mut self, now: Duration, rates: &[Rate]) {
        self.set_rates(now, rates);
    }

    /// Lets nothing leave before `until`, and resumes evenly then.
    fn pause(&mut self, until: Duration);

    /// Whether a new schedule in place of this one would let nothing through early.
    fn is_idle(&mut self, now: Duration) -> bool {
        self.next_slot(now, Demand::NONE) == NextSlot::Now
    }

    /// A service in back-pressure mode was told that it is ready, and will call soon.
    fn promise(&mut self, _now: Duration) {}

    /// A request has found no slot, and waits for one until `until` at most. That is `now` if it
    /// doesn't wait, and `Duration::MAX` if it has no limit.
    fn expect(&mut self, _now: Duration, _until: Duration) {}

    /// Reports who waits, after each change.
    fn observe(&mut self, _now: Duration, _waiting: Demand) {}
}
