//! The trait for schedules.

use std::time::Duration;

use super::Rate;
use crate::admission::{Demand, NextSlot};

/// Says when requests may leave. Its methods run under the bucket's lock, and must not block.
pub trait Schedule: Send {
    /// When a request may leave if `ahead` leaves before it. This charges nothing.
    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot;

    /// Charges a request that leaves now. In back-pressure mode its slot may not have come.
    fn charge(&mut self, now: Duration, cost: u64);

    /// Corrects an earlier charge of `estimated` to `actual`.
    fn settle(&mut self, now: Duration, estimated: u64, actual: u64);

    /// Takes back the latest charge, whose request was refused further in and never sent.
    fn refund(&mut self, now: Duration, cost: u64) {
        self.settle(now, cost, 0);
    }

    /// Changes the rates, which are already validated.
    fn set_rates(&mut self, now: Duration, rates: &[Rate]);

    /// Lets nothing leave before `until`, and resumes evenly then.
    fn pause(&mut self, until: Duration);

    /// Whether a new schedule in place of this one would let nothing through early.
    fn is_idle(&mut self, now: Duration) -> bool {
        self.next_slot(now, Demand::NONE) == NextSlot::Now
    }

    /// A service in back-pressure mode was told that it is ready, and will call soon.
    fn promise(&mut self, _now: Duration) {}

    /// Reports who waits, after each change.
    fn observe(&mut self, _now: Duration, _waiting: Demand) {}
}
