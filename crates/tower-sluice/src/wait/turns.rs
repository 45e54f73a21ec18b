//! How a line moves: offering turns, expiring waiters, and passing on turns that nobody takes.
//!
//! Unused turns are found by sweeps, half a grace apart, which run only while one could be in
//! somebody's way. What stays unanswered through two sweeps lapses. Counting sweeps, not time,
//! means that a stalled runtime costs nobody their place.

use std::{task::Waker, time::Duration};

use super::{
    Door, Gate, NextSlot,
    line::Line,
    list::{Inner, Key, Status},
};
use crate::clock::NEVER;

/// Timers fire late by a tick or two, which must not expire a request that was due just in time.
const TIMER_SLACK: Duration = Duration::from_millis(3);

/// Each lapse calls this many waiters ahead of their turn, so that a long run of abandoned ones
/// is cleared in a few graces, not in one each.
const ROLL_CALL: usize = 32;

#[derive(Debug)]
pub(super) struct Sweeps {
    /// Promises from before the last sweep. They lapse at the next one.
    pub(super) stale_promises: usize,
    count: u16,
    next: Duration,
    interval: Duration,
}

impl Sweeps {
    pub(super) fn new(grace: Duration) -> Self {
        Self { stale_promises: 0, count: 0, next: Duration::ZERO, interval: grace / 2 }
    }
}

/// Wakers to run, or just drop, once the lock is released. Both happen when this is dropped.
#[derive(Debug, Default)]
pub(super) struct Wakeups {
    first: Option<Waker>,
    rest: Vec<Waker>,
    discarded: Option<Waker>,
}

impl Wakeups {
    #[inline]
    fn push(&mut self, waker: Option<Waker>) {
        match self.first {
            None => self.first = waker,
            Some(_) => self.rest.extend(waker),
        }
    }

    /// Dropping a waker can drop a task, and with it a waiter that needs the lock.
    #[inline]
    pub(super) fn discard(&mut self, waker: Option<Waker>) {
        match self.discarded {
            None => self.discarded = waker,
            Some(_) => self.push(waker),
        }
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if let Some(first) = self.first.take() {
            first.wake();
            self.rest.drain(..).for_each(Waker::wake);
        }
    }
}

impl<G: Gate> Line<G> {
    /// Brings the line up to date with the gate and the time. Returns when to do that again.
    #[inline]
    pub(super) fn advance(&mut self, door: &Door) -> Duration {
        if self.is_empty() { NEVER } else { self.move_up(door) }
    }

    fn move_up(&mut self, door: &Door) -> Duration {
        let next_tick = self.gate.tick(self.now, self.list.len(), door);
        let next_slot = loop {
            self.promote_primed();
            let next_slot = self.offer_turns(door);
            if !self.expire() && !self.sweep(door) {
                break next_slot;
            }
        };

        // In strict order, nothing else can happen until the head has gone.
        let ordered_head = self.offered_head().filter(|_| G::STRICT_ORDER);
        if let Some(head) = ordered_head
            && self.list[head].inner() != Inner::Pending
            && !self.departing
        {
            self.call(head);
        }
        let next_slot = next_slot.filter(|_| ordered_head.is_none());
        let next_expiry = self.list.next_expiry().map(|(time, _)| time);
        let next_sweep = self.is_turn_in_the_way(door).then_some(self.sweeps.next);
        next_slot
            .unwrap_or(NEVER)
            .min(next_expiry.unwrap_or(NEVER))
            .min(next_sweep.unwrap_or(NEVER))
            .min(next_tick)
    }

    /// Wakes a waiter, which must answer by polling or lose its turn.
    pub(super) fn call(&mut self, key: Key) {
        self.list[key].called_in.get_or_insert(self.sweeps.count);
        self.wake(key);
    }

    /// Wakes up to `count` waiters from the front, with no duty to answer.
    pub(super) fn nudge(&mut self, count: usize) {
        self.for_each_from(self.list.head(), count, Self::wake);
    }

    fn wake(&mut self, key: Key) {
        let waker = self.list[key].waker.take();
        self.wakeups.push(waker);
    }

    fn offered_head(&self) -> Option<Key> {
        self.list.head().filter(|&head| self.list[head].status() == Status::Offered)
    }

    /// Makes the offered turns as many as the gate allows. Returns when the next one is due.
    fn offer_turns(&mut self, door: &Door) -> Option<Duration> {
        while let Some(last) = self.list.last_offered()
            && self.slot_after(self.list.offered() - self.list[last].demand(), door)
                != NextSlot::Now
        {
            self.list.retract(last);
        }
        let mut lapsed = 0;
        let next_slot = loop {
            let Some(key) = self.list.first_queued() else { break None };
            let slot = self.slot_after(self.list.offered(), door);
            if slot != NextSlot::Now {
                break slot.time();
            } else if self.list[key].expires().saturating_add(TIMER_SLACK) < self.now {
                self.dismiss(key, Status::Expired);
            } else if self.lapse_if_silent(key) {
                lapsed += 1;
            } else {
                self.list.offer(key);
                self.call(key);
            }
        };
        self.roll_call(lapsed);
        next_slot
    }

    /// A head that waits for its inner service may be waiting for a permit that a later waiter's
    /// clone of that service holds. That waiter goes first, or neither ever would.
    fn promote_primed(&mut self) {
        if let Some(primed) = self.list.any_primed()
            && let Some(head) = self.offered_head()
            && self.list[head].inner() == Inner::Pending
        {
            self.list.promote(primed);
            self.call(primed);
        }
    }

    /// Returns whether anyone expired.
    fn expire(&mut self) -> bool {
        let before = self.list.len();
        while let Some((time, key)) = self.list.next_expiry()
            && time <= self.now
        {
            self.dismiss(key, Status::Expired);
        }
        self.list.len() < before
    }

    fn is_turn_in_the_way(&self, door: &Door) -> bool {
        let offered = self.list.offered().requests as usize;
        let blocks_queued = self.list.first_queued().is_some() && offered + self.promised(door) > 0;
        blocks_queued || (G::STRICT_ORDER && offered > 1)
    }

    /// Returns whether a sweep was due.
    fn sweep(&mut self, door: &Door) -> bool {
        let needed = self.sweeps.stale_promises > 0 || self.is_turn_in_the_way(door);
        if !needed || self.now < self.sweeps.next {
            return false;
        }
        self.sweeps.next = self.now + self.sweeps.interval;
        self.sweeps.count = self.sweeps.count.wrapping_add(1);
        self.sweeps.stale_promises = door.next_epoch();

        let before = self.list.len();
        self.for_each_from(self.list.head(), self.list.offered().requests as usize, |line, key| {
            if line.lapse_if_silent(key) || line.list[key].inner() != Inner::Pending {
                return;
            }
            if line.list.is_mixed && line.limits().is_none() {
                // Others may wrap a service that is ready, and no timeout would ever let them by.
                line.dismiss(key, Status::Lapsed);
            } else {
                // It waits for its inner service, and has to show that it is still being polled.
                line.call(key);
            }
        });
        self.roll_call(before - self.list.len());
        true
    }

    fn lapse_if_silent(&mut self, key: Key) -> bool {
        let called_in = self.list[key].called_in;
        let silent = called_in.is_some_and(|sweep| self.sweeps.count.wrapping_sub(sweep) >= 2);
        if silent {
            self.dismiss(key, Status::Lapsed);
        }
        silent
    }

    fn roll_call(&mut self, lapsed: usize) {
        self.for_each_from(self.list.first_queued(), lapsed * ROLL_CALL, Self::call);
    }

    fn dismiss(&mut self, key: Key, status: Status) {
        self.list.dismiss(key, status);
        self.wake(key);
    }

    fn for_each_from(
        &mut self,
        mut next: Option<Key>,
        count: usize,
        mut visit: impl FnMut(&mut Self, Key),
    ) {
        for _ in 0..count {
            let Some(key) = next else { break };
            next = self.list.after(key);
            visit(self, key);
        }
    }
}
