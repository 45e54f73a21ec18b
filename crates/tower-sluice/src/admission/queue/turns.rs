//! How a queue moves: offering turns, expiring waiters, and passing on turns that nobody takes.
//!
//! Unused turns are found by sweeps, half a grace apart, which run only while one could be in
//! somebody's way. What stays unanswered through two sweeps lapses. Counting sweeps, not time,
//! means that a stalled runtime costs nobody their place.

use std::time::Duration;

use super::{
    capacity::Capacity,
    node::{Downstream, Node, State},
    order::Depths,
    overtaking::Overtaking,
    waiters::Waiters,
    wakeups::Wakeups,
};
use crate::{
    admission::{
        list::WaiterId,
        policy::{Kind, NextSlot, Policy},
        rules::{Request, Rules},
    },
    clock::{NEVER, Stamp},
};

/// Timers fire late by a tick or two, which must not expire a request that was due just in time.
const TIMER_SLACK: Duration = Duration::from_millis(3);

/// Each lapse wakes this many waiters ahead of their turn, so that a long run of abandoned ones
/// is cleared in a few graces, not in one each.
const PROBES_PER_LAPSE: usize = 32;

/// In a stack, thousands of keys can each have a request that holds its key's turn and waits for a
/// later limit. That is normal, so they are checked this many times less often.
const KEY_HOLDER_SLOWDOWN: u32 = 40;

/// Under adaptive LIFO, a line that stands drops those who have waited `max_wait` over this.
const STANDING_WAIT_DIVISOR: u32 = 10;

#[derive(Debug)]
pub(super) struct Turns {
    pub(super) waiters: Waiters,
    pub(super) wakeups: Wakeups,
    pub(super) overtaking: Overtaking,
    /// Under a rate: the last one admitted has yet to reach its inner service's `call`.
    pub(super) is_sending: bool,
    /// How many waiters the limiter was last told of.
    pub(super) reported: usize,
    pub(super) reported_depths: Depths,
    sweep_count: u16,
    swept_at: Option<Duration>,
    sweep_interval: Duration,
}

impl Turns {
    pub(super) fn new(rules: &Rules) -> Self {
        Self {
            waiters: Waiters::default(),
            wakeups: Wakeups::default(),
            overtaking: Overtaking::new(rules.options.grace),
            is_sending: false,
            reported: 0,
            reported_depths: Depths::default(),
            sweep_count: 0,
            swept_at: None,
            sweep_interval: rules.options.grace / 2,
        }
    }

    /// Adds a waiter that has been let in.
    ///
    /// Under adaptive LIFO, a line *stands* once it has not been empty for `max_wait`. Any shorter,
    /// and a burst would lose requests that a FIFO would have served. Newcomers are what keeps a
    /// line standing, so it is they who push out the old, with no timer.
    #[inline]
    pub(super) fn push(
        &mut self,
        node: Node,
        request: Request,
        now: Duration,
        rules: &Rules,
    ) -> WaiterId {
        let max_wait = rules.limits.filter(|_| rules.options.adaptive_lifo).map(|it| it.max_wait);
        let standing_since = max_wait.and_then(|wait| now.checked_sub(wait)).map(Stamp::of);
        let id = self.waiters.push(node, request.class, standing_since);
        while let Some(max_wait) = max_wait
            && let Some(oldest) = self.waiters.order().queued().oldest_if_standing(request.class)
            && now.saturating_sub(self.waiters[oldest].since.time())
                > max_wait / STANDING_WAIT_DIVISOR
        {
            self.dismiss(oldest, State::Displaced);
        }
        id
    }

    /// Whether a waiter has a turn that it may take now.
    #[inline]
    pub(super) fn may_go(&self, id: WaiterId, kind: Kind) -> bool {
        match kind {
            Kind::Rate => self.waiters.offered().first() == Some(id) && !self.is_sending,
            Kind::Concurrency => self.waiters[id].state == State::Offered,
        }
    }

    /// Whether a newcomer has to queue, whatever room there is.
    ///
    /// Under a concurrency limit it may pass those who have their turn. If it had to join them,
    /// busy threads would keep each other in the queue for good.
    #[inline]
    pub(super) fn has_backlog(&self, kind: Kind) -> bool {
        let waiting = self.waiters.total().requests;
        match kind {
            Kind::Rate => waiting > 0 || self.is_sending,
            Kind::Concurrency => waiting > self.waiters.offered_total().requests,
        }
    }

    /// Brings the queue up to date with the policy and the time. Returns when to do that again.
    pub(super) fn advance<P: Policy>(&mut self, capacity: &mut Capacity<P>) -> Duration {
        let (now, waiting) = (capacity.now, self.waiters.total().requests as usize);
        if waiting == 0 {
            self.overtaking.reset();
            return NEVER;
        }
        let next_tick = capacity.policy.tick(now, waiting);
        let (mut next_slot, next_sweep) = loop {
            self.waiters.promote_ready();
            let next_slot = self.offer_turns(capacity);
            if let Some(preempted) = self.waiters.preempt() {
                // In a stack, it may have to give up its places further on.
                self.summon(preempted);
                continue;
            }
            if self.expire(now) {
                continue;
            }
            let next_sweep = self.next_sweep(capacity);
            if next_sweep > now {
                break (next_slot, next_sweep);
            }
            self.sweep(capacity);
        };
        if self.waiters.total().requests == 0 {
            // The last ones have just expired or lapsed.
            return NEVER;
        }
        if let Some(head) = self.waiters.offered().first() {
            if P::KIND == Kind::Rate {
                // Nothing else can happen until the head has gone.
                next_slot = NEVER;
                // It is woken once for being at the head, and is then left to its route.
                let node = &self.waiters[head];
                if !node.has_seen_turn && !self.is_sending {
                    self.summon(head);
                }
            }
            if self.waiters[head].woken_in.is_some() {
                self.overtaking.on_unanswered(now);
            }
        }
        let next_expiry = self.waiters.next_expiry().map_or(NEVER, |(time, _)| time);
        next_slot.min(next_expiry).min(next_sweep).min(next_tick)
    }

    /// Wakes a waiter, which must answer by polling or lose its place.
    #[inline]
    pub(super) fn summon(&mut self, id: WaiterId) {
        let node = &mut self.waiters[id];
        node.woken_in.get_or_insert(self.sweep_count);
        self.wakeups.push(node.waker.take());
    }

    /// Makes the offered turns as many as the policy allows. Returns when the next one is due.
    fn offer_turns<P: Policy>(&mut self, capacity: &mut Capacity<P>) -> Duration {
        while let Some(last) = self.waiters.offered().last()
            && !capacity.has_room_after(
                self.waiters.offered_total() - self.waiters[last].demand(),
                self.waiters[last].cost,
            )
        {
            self.waiters.return_to_front(last);
        }
        let mut lapsed = 0;
        let next_slot = loop {
            let Some(id) = self.waiters.next() else { break NEVER };
            // Under a rate only the head can go. If it is held up, others who had been given their
            // turns early would all stay ahead of a more deserving newcomer.
            if P::KIND == Kind::Rate
                && self.waiters.order().is_fair()
                && self.waiters.offered().first().is_some()
            {
                break NEVER;
            }
            let slot = capacity.slot_after(self.waiters.offered_total(), self.waiters[id].cost);
            if slot != NextSlot::Now {
                break slot.time().unwrap_or(NEVER);
            } else if self.waiters[id].expires.time().saturating_add(TIMER_SLACK) < capacity.now {
                self.dismiss(id, State::Expired);
            } else if self.lapse_if_silent(id) {
                lapsed += 1;
            } else if !self.waiters.follow_leader(id) {
                self.waiters.offer(id);
                self.summon(id);
            }
        };
        self.probe_upcoming(lapsed);
        next_slot
    }

    /// Returns whether anyone expired.
    #[inline]
    fn expire(&mut self, now: Duration) -> bool {
        let mut any = false;
        while let Some((time, id)) = self.waiters.next_expiry()
            && time <= now
        {
            self.dismiss(id, State::Expired);
            any = true;
        }
        any
    }

    /// `NEVER` unless an unused turn could be in somebody's way.
    #[inline]
    fn next_sweep<P: Policy>(&self, capacity: &Capacity<P>) -> Duration {
        let offered = self.waiters.offered_total().requests;
        let is_needed = (offered + capacity.reserved() > 0 && self.waiters.next().is_some())
            || (P::KIND == Kind::Rate && offered > 1)
            || self.waiters.has_followers();
        if !is_needed {
            return NEVER;
        }
        let is_held_for_stack = self.waiters.offered().first().is_some_and(|head| {
            let node = &self.waiters[head];
            node.route.is_after_key() && node.woken_in.is_none()
        });
        let interval =
            self.sweep_interval * if is_held_for_stack { KEY_HOLDER_SLOWDOWN } else { 1 };
        self.swept_at.map_or(Duration::ZERO, |time| time + interval)
    }

    /// A request that is refused never waits, so no timer would take back what it was refused for.
    pub(super) fn sweep_if_due<P: Policy>(&mut self, capacity: &mut Capacity<P>) {
        if self.swept_at.is_none_or(|time| time + self.sweep_interval <= capacity.now) {
            self.sweep(capacity);
        }
    }

    fn sweep<P: Policy>(&mut self, capacity: &mut Capacity<P>) {
        self.swept_at = Some(capacity.now);
        self.sweep_count = self.sweep_count.wrapping_add(1);
        capacity.next_epoch();
        let mut lapsed = 0;
        for id in self.waiters.holders() {
            if self.lapse_if_silent(id) {
                lapsed += 1;
            } else if self.waiters[id].downstream != Downstream::Unasked {
                // It waits for something else, and has to show that it is still being polled.
                self.summon(id);
            }
        }
        self.probe_upcoming(lapsed);
    }

    #[inline]
    fn lapse_if_silent(&mut self, id: WaiterId) -> bool {
        let woken_in = self.waiters[id].woken_in;
        let is_silent = woken_in.is_some_and(|sweep| self.sweep_count.wrapping_sub(sweep) >= 2);
        if is_silent {
            self.dismiss(id, State::Lapsed);
        }
        is_silent
    }

    #[inline]
    fn probe_upcoming(&mut self, lapsed: usize) {
        if lapsed > 0 {
            let upcoming = self.waiters.upcoming(lapsed * PROBES_PER_LAPSE);
            upcoming.into_iter().for_each(|id| self.summon(id));
        }
    }

    pub(super) fn dismiss(&mut self, id: WaiterId, state: State) {
        self.waiters.dismiss(id, state);
        self.wakeups.push(self.waiters[id].waker.take());
    }
}
