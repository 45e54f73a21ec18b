//! What the queue asks of a limit: when a request may leave, and to charge it when it does.

use std::{
    ops::{Add, Sub},
    time::Duration,
};

use crate::{
    clock::NEVER,
    cost::{Cost, Unit},
};

/// Some requests, and their total cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Demand {
    /// The number of requests.
    pub requests: u64,
    /// The sum of their costs.
    pub cost: u64,
    /// How much of that is [output](Cost::output).
    pub output: u64,
}

impl Demand {
    /// No requests.
    pub const NONE: Self = Self::new(0, 0);

    /// `requests` requests that cost `cost` together.
    pub const fn new(requests: u64, cost: u64) -> Self {
        Self { requests, cost, output: 0 }
    }

    /// One request.
    #[inline]
    pub(crate) const fn of(cost: Cost) -> Self {
        Self { requests: 1, cost: cost.total(), output: cost.output() }
    }

    /// How much it is for a rate that counts `unit`.
    #[inline(always)]
    pub fn count(self, unit: Unit) -> u64 {
        match unit {
            Unit::Requests => self.requests,
            Unit::Cost => self.cost,
            Unit::Input => self.cost.saturating_sub(self.output),
            Unit::Output => self.output,
        }
    }

    /// `count` requests that cost what these do on average, or 1 if there are none.
    pub(crate) fn typical(self, count: u64) -> Self {
        let scaled =
            |sum: u64, usual| count.saturating_mul(sum.checked_div(self.requests).unwrap_or(usual));
        Self { requests: count, cost: scaled(self.cost, 1), output: scaled(self.output, 0) }
    }
}

impl Add for Demand {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            requests: self.requests.saturating_add(other.requests),
            cost: self.cost.saturating_add(other.cost),
            output: self.output.saturating_add(other.output),
        }
    }
}

impl Sub for Demand {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self {
            requests: self.requests.saturating_sub(other.requests),
            cost: self.cost.saturating_sub(other.cost),
            output: self.output.saturating_sub(other.output),
        }
    }
}

/// When a request may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NextSlot {
    /// At once.
    Now,
    /// Not before this time, which lies in the future and counts from the layer's `build()`.
    At(Duration),
    /// After some event, whose time isn't known.
    Unknown,
    /// Not in the foreseeable future. Queue mode refuses new requests; back-pressure waits.
    Unavailable,
}

impl NextSlot {
    #[inline]
    pub(crate) fn at(time: Duration, now: Duration) -> Self {
        if time <= now { Self::Now } else { Self::At(time) }
    }

    pub(crate) fn time(self) -> Option<Duration> {
        match self {
            Self::At(time) => Some(time),
            _ => None,
        }
    }
}

/// What a policy limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// Requests over time. Those that are due together still leave one after the other.
    Rate,
    /// Requests in flight.
    Concurrency,
}

/// Which of a policy's answers depend on the time just now. Reading the clock is most of what a
/// request costs, so the limiter leaves that out where it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ClockUse {
    Never,
    ToCharge,
    Always,
}

/// A limit, as a state machine that is handed the time. It runs under the limiter's lock.
pub(crate) trait Policy {
    const KIND: Kind;

    /// What the policy needs to be given back when a request ends.
    type Receipt;

    /// When a request of `cost` may leave, if `ahead` leaves before it.
    fn next_slot(&mut self, now: Duration, ahead: Demand, cost: Cost) -> NextSlot;

    /// Charges a request that leaves now, whether or not its slot has come, while `waiting` others
    /// stay behind.
    fn charge(&mut self, now: Duration, cost: Cost, waiting: usize) -> Self::Receipt;

    /// Whether a new policy in place of this one would let nothing through early.
    fn is_idle(&mut self, now: Duration) -> bool;

    /// Lets nothing leave before `time`.
    fn hold_until(&mut self, time: Duration);

    /// `last_seen` is the latest time that the policy was handed.
    fn clock_use(&self, _last_seen: Duration) -> ClockUse {
        ClockUse::Always
    }

    /// Acts on the time while requests wait or are refused. Returns when to do that again.
    fn tick(&mut self, _now: Duration, _waiting: usize) -> Duration {
        NEVER
    }

    /// A service was told that it is ready, and will call soon.
    fn on_reserve(&mut self, _now: Duration) {}

    /// A stack is about to charge a request, behind which `count` more wait for this limit in the
    /// queues of earlier ones.
    fn on_upstream_backlog(&mut self, _count: usize) {}

    /// A request has found no room, and waits until `until` at most, which may be `now`.
    fn on_demand(&mut self, _now: Duration, _until: Duration) {}

    /// The number of waiters has changed.
    fn on_waiting(&mut self, _now: Duration, _waiting: Demand) {}
}
