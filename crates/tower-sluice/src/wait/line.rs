//! A gate and its waiters: who may join, and who may go. The passing of time is in `turns`.

use std::{task::Waker, time::Duration};

use super::{
    Demand, Door, Gate, MAX_LIMIT, NextSlot,
    door::Promise,
    list::{Arrival, Inner, Key, List, Status},
    turns::{Sweeps, Wakeups},
};
use crate::{
    clock::{LONGEST_SPAN, NEVER},
    error::{InvalidSetting, RejectReason, Rejected, require},
    sync::unless_modelled,
};

/// Long enough for a busy runtime to poll a task that it woke, short beside most round trips.
pub(crate) const DEFAULT_GRACE: Duration = Duration::from_millis(50);

/// A longer line doesn't fit in the processor's caches. Those who leave it are taken out
/// in batches, so that their cache misses overlap.
pub(super) const LONG_LINE: usize = unless_modelled(4_096, 2);
const LEAVING_BATCH: usize = 32;

pub(crate) fn validate_grace(grace: Duration) -> Result<(), InvalidSetting> {
    // Each half of the grace needs a tick of the timer.
    let allowed = Duration::from_millis(2)..=LONGEST_SPAN;
    require(allowed.contains(&grace), "grace", grace, "from 2 ms to 100 years")
}

/// The bounds of a line in queue mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueLimits {
    pub(crate) capacity: usize,
    pub(crate) max_wait: Duration,
}

/// What a waiter does with its turn.
#[derive(Clone, Copy, Debug)]
pub(super) enum Claim {
    /// It sends its request now.
    Admit,
    /// It reports readiness, and sends a request later.
    Promise,
}

/// The result of a waiter's poll.
#[derive(Debug)]
pub(super) enum Step {
    Parked,
    /// Its turn has come, if the inner service is ready.
    AskInner,
    Through {
        waited: Duration,
        promise: Option<Promise>,
    },
    Refused(Rejected),
}

#[derive(Debug)]
pub(crate) struct Line<G> {
    pub(crate) gate: G,
    pub(super) now: Duration,
    pub(super) list: List,
    /// `None` in back-pressure mode.
    limits: Option<QueueLimits>,
    /// In strict order: the last one admitted has yet to reach its inner service's `call`.
    pub(super) departing: bool,
    /// They have left, and are taken out of the list before anyone looks at it again.
    leaving: Vec<Key>,
    pub(super) sweeps: Sweeps,
    pub(super) wakeups: Wakeups,
}

impl<G: Gate> Line<G> {
    pub(super) fn new(gate: G, limits: Option<QueueLimits>, grace: Duration) -> Self {
        Self {
            gate,
            now: Duration::ZERO,
            list: List::default(),
            limits,
            departing: false,
            leaving: Vec::new(),
            sweeps: Sweeps::new(grace),
            wakeups: Wakeups::default(),
        }
    }

    pub(crate) fn now(&self) -> Duration {
        self.now
    }

    /// Threads may bring their clock readings out of order, but the line's time never goes back.
    #[inline]
    pub(super) fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    pub(crate) fn waiting(&self) -> usize {
        self.list.len()
    }

    pub(crate) fn limits(&self) -> Option<QueueLimits> {
        self.limits
    }

    /// Those who already wait keep their place, and at least the time that they were given.
    pub(crate) fn set_limits(&mut self, limits: Option<QueueLimits>) {
        if let (Some(old), Some(new)) = (self.limits, limits)
            && new.max_wait > old.max_wait
        {
            self.list.extend_waits(new.max_wait);
        }
        self.limits = limits;
    }

    /// When a request may leave that has all promises and `ahead` before it.
    #[inline]
    pub(super) fn slot_after(&mut self, ahead: Demand, door: &Door) -> NextSlot {
        let promised = self.promised(door) as u64;
        self.gate.next_slot(self.now, ahead + Demand::new(promised, promised), door)
    }

    #[inline]
    pub(super) fn promised(&self, door: &Door) -> usize {
        door.promised() + self.sweeps.stale_promises
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.list.len() == 0 && self.sweeps.stale_promises == 0
    }

    /// How many requests the door may hold, beside the turns that are set aside here.
    ///
    /// Newcomers pass waiters that have their turn. If they had to join them, busy threads would
    /// keep each other in the line for good.
    #[inline]
    pub(super) fn express_limit(&self, door: &Door) -> usize {
        let must_queue = if G::STRICT_ORDER {
            self.list.len() > 0 || self.departing
        } else {
            self.list.first_queued().is_some()
        };
        let set_aside = self.list.len() + self.sweeps.stale_promises;
        if must_queue {
            return 0;
        }
        let limit = self.gate.express_limit(self.now).saturating_sub(set_aside);
        // The door honours every promise, so under a rate they must all fit in what is spare.
        if G::LIMITS_RATE && door.promised() > limit { 0 } else { limit }
    }

    /// Whether a newcomer may go without waiting.
    #[inline]
    pub(super) fn is_clear(&mut self, door: &Door) -> bool {
        self.list.len() == 0
            && !self.departing
            && self.slot_after(Demand::NONE, door) == NextSlot::Now
    }

    /// Promises a turn, if the door can count one more.
    pub(super) fn promise(&mut self, door: &Door) -> Option<Promise> {
        (door.promised() < MAX_LIMIT).then(|| {
            self.gate.promise(self.now);
            door.promise()
        })
    }

    /// Ends a promise, kept or not. One that has lapsed is already gone.
    pub(super) fn end_promise(&mut self, promise: Promise, door: &Door) {
        if door.is_fresh(promise) {
            door.withdraw_promise();
        } else if promise.precedes(door.epoch()) {
            self.sweeps.stale_promises = self.sweeps.stale_promises.saturating_sub(1);
        }
    }

    /// Puts a request that has waited `since` then at the back of the line.
    pub(super) fn join(
        &mut self,
        arrival: Arrival,
        since: Duration,
        door: &Door,
    ) -> Result<Key, Rejected> {
        let Some(limits) = self.limits else {
            return Ok(self.list.push(arrival, since, NEVER));
        };
        let expires = since.saturating_add(limits.max_wait).min(arrival.deadline);
        if expires < self.now || arrival.deadline <= self.now {
            return Err(self.expiry(arrival));
        }
        if arrival.cost > self.gate.max_cost() {
            return Err(Rejected::new(RejectReason::CostTooHigh, None));
        }

        // With no room to wait, this is the only time that the gate sees a request held back.
        self.gate.tick(self.now, self.list.len() + 1, door);
        let slot = self.slot_after(self.list.total(), door);
        let excess = slot.time().filter(|&time| time > expires).map(|time| time - expires);
        let offered = self.list.offered().requests as usize;
        let taken = self.gate.places_taken(self.now, self.list.len(), offered);
        if slot == NextSlot::Unavailable {
            Err(Rejected::new(RejectReason::Unavailable, None))
        } else if taken >= limits.capacity && (self.list.len() > 0 || slot != NextSlot::Now) {
            let retry_after = self.time_to_free(taken - limits.capacity, door).max(excess);
            Err(Rejected::new(RejectReason::QueueFull, retry_after))
        } else if excess.is_some() {
            Err(Rejected::new(RejectReason::WaitTooLong, excess))
        } else {
            Ok(self.list.push(arrival, since, expires))
        }
    }

    /// How long until a place is free, in a queue that holds `surplus` more than its capacity.
    fn time_to_free(&mut self, surplus: usize, door: &Door) -> Option<Duration> {
        let total = self.list.total();
        let mean_cost = total.cost.checked_div(total.requests).unwrap_or(1);
        // If the head is due already, a place frees when the slot that it is about to take ends.
        let time = (surplus as u64..).take(2).find_map(|count| {
            self.slot_after(Demand::new(count, count.saturating_mul(mean_cost)), door).time()
        })?;
        Some(time.saturating_sub(self.now))
    }

    fn expiry(&self, arrival: Arrival) -> Rejected {
        let own = arrival.deadline <= self.now;
        Rejected::new(
            if own { RejectReason::DeadlineExceeded } else { RejectReason::TimedOut },
            None,
        )
    }

    pub(super) fn leave(&mut self, key: Key) {
        let waker = self.list.remove(key);
        self.wakeups.discard(waker);
    }

    /// Puts off a [`leave`](Self::leave) that would give nobody a turn. Returns whether it did.
    pub(super) fn leave_later(&mut self, key: Key) -> bool {
        let is_unnoticed = self.list.len() > LONG_LINE
            && self.list.offered().requests == 0
            && self.leaving.len() < LEAVING_BATCH;
        self.leaving.extend(is_unnoticed.then_some(key));
        is_unnoticed
    }

    #[inline]
    pub(super) fn finish_leaving(&mut self) {
        self.leaving.iter().for_each(|&key| self.list.prefetch(key));
        while let Some(key) = self.leaving.pop() {
            self.leave(key);
        }
    }

    /// Handles a poll by the waiter at `key`. After `Through` or `Refused`, the key is gone.
    pub(super) fn step(
        &mut self,
        key: &mut Key,
        inner: Inner,
        claim: Claim,
        waker: &Waker,
        door: &Door,
    ) -> Step {
        // It is being polled, so it needs no wake-up and must not lapse.
        self.list[*key].called_in = None;
        let old_waker = self.list[*key].waker.take();
        self.wakeups.discard(old_waker);
        self.advance(door);

        let (arrival, since) = (self.list[*key].arrival(), self.list[*key].since());
        if self.list[*key].status() == Status::Lapsed {
            if inner == Inner::Pending && self.limits.is_none() {
                // It has no use for a turn until its inner service wakes it.
                return Step::Parked;
            }
            self.leave(*key);
            match self.join(arrival, since, door) {
                Ok(rejoined) => *key = rejoined,
                Err(rejected) => return Step::Refused(rejected),
            }
            self.advance(door);
        }

        let status = self.list[*key].status();
        if status == Status::Expired || arrival.deadline <= self.now {
            self.leave(*key);
            return Step::Refused(self.expiry(arrival));
        }
        let is_next = self.list.head() == Some(*key) && !self.departing;
        if status == Status::Offered && (is_next || !G::STRICT_ORDER) {
            match inner {
                Inner::Pending => {}
                Inner::Unasked => {
                    self.call(*key);
                    return Step::AskInner;
                }
                Inner::Ready => {
                    self.leave(*key);
                    let promise = match claim {
                        Claim::Promise => self.promise(door),
                        Claim::Admit => {
                            self.gate.admit(self.now, arrival.cost, door);
                            self.departing = G::STRICT_ORDER;
                            None
                        }
                    };
                    return Step::Through { waited: self.now.saturating_sub(since), promise };
                }
            }
        }
        self.list.set_inner(*key, inner);
        self.list[*key].called_in = None;
        self.list[*key].waker = Some(waker.clone());
        Step::Parked
    }
}
