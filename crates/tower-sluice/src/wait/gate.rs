//! What a limiter tells the wait list, and what it hears back.

use std::{
    ops::{Add, Sub},
    sync::Arc,
    time::Duration,
};

use super::{Door, Limiter, Line, LineMetrics, Scope};
use crate::clock::NEVER;

/// Some requests, and their total cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Demand {
    /// The number of requests.
    pub requests: u64,
    /// The sum of their costs.
    pub cost: u64,
}

impl Demand {
    /// No requests.
    pub const NONE: Self = Self::new(0, 0);

    /// `requests` requests that cost `cost` together.
    pub const fn new(requests: u64, cost: u64) -> Self {
        Self { requests, cost }
    }
}

impl Add for Demand {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self::new(
            self.requests.saturating_add(other.requests),
            self.cost.saturating_add(other.cost),
        )
    }
}

impl Sub for Demand {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self::new(
            self.requests.saturating_sub(other.requests),
            self.cost.saturating_sub(other.cost),
        )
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

/// The resource that a line waits for. Its methods run under the limiter's lock.
pub(crate) trait Gate: Send + Sized + 'static {
    /// Whether requests that are due together must still leave one after the other.
    const STRICT_ORDER: bool;
    /// Whether it counts departures over time, and not requests in flight.
    const LIMITS_RATE: bool;

    /// State that is read without the lock.
    type Shared: Observer + Send + Sync;

    /// What an admitted request carries until it ends.
    type Pass;

    /// The layer's settings, from which each key's limiter is made.
    type Blueprint: Clone + Send;

    fn build(blueprint: &Self::Blueprint, scope: Scope<'_>) -> Arc<Limiter<Self>>;

    /// Applies changed settings to a running limiter.
    fn reconfigure(line: &mut Line<Self>, blueprint: &Self::Blueprint);

    /// When a request may leave, if `ahead` leaves before it.
    fn next_slot(&mut self, now: Duration, ahead: Demand, door: &Door) -> NextSlot;

    /// Lets the gate act on the time while requests wait. Returns when to do that again.
    fn tick(&mut self, _now: Duration, _waiting: usize, _door: &Door) -> Duration {
        NEVER
    }

    /// Charges a request that leaves now, whether or not its slot has come.
    fn admit(&mut self, now: Duration, cost: u64, door: &Door);

    /// Makes the pass of a request that was just admitted. The lock is not held.
    fn pass(limiter: &Arc<Limiter<Self>>) -> Self::Pass;

    /// Whether replacing the gate with a new one would let nothing through early.
    fn is_at_rest(&mut self, now: Duration) -> bool;

    /// How many requests of cost 1 the door may hold without asking the gate. With 0, each asks.
    fn express_limit(&self, now: Duration) -> usize;

    /// Charges a rate for `count` requests that came through the door, at unknown times.
    fn charge_express(&mut self, _now: Duration, _count: usize) {}

    /// A service was told that it is ready, and will call soon.
    fn promise(&mut self, _now: Duration) {}

    /// The highest cost that one request may have.
    fn max_cost(&self) -> u64 {
        u64::MAX
    }

    /// How much of the queue's capacity is in use, when `offered` of the `waiting` have a turn.
    fn places_taken(&mut self, now: Duration, waiting: usize, offered: usize) -> usize;

    /// Reports who waits, after each change.
    fn observe(&mut self, _now: Duration, _waiting: Demand) {}
}

/// Receives a line's events, for metrics and logs.
pub(crate) trait Observer {
    fn line_metrics(&self) -> &LineMetrics;

    /// The line's length changed, and some in it have no turn yet.
    fn held_back(&self, _now: Duration, _waiting: usize) {}
}
