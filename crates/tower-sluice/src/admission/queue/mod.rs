//! The wait queue, as a pure state machine: it is handed events and the time, and answers with
//! admit, wait or reject, and with whom to wake. It has no lock, clock or timer.

mod capacity;
mod expiries;
#[cfg(feature = "http")]
mod headroom;
mod node;
mod order;
mod overtaking;
mod refusal;
#[cfg(test)]
mod tests;
mod turns;
mod waiters;
mod wakeups;

use std::{mem, task::Waker, time::Duration};

use self::{
    capacity::Capacity,
    node::{Node, State},
    order::Depths,
    refusal::{Crowd, Place},
    turns::Turns,
};
pub(super) use self::{capacity::Reservation, node::Downstream, wakeups::Wakeups};
use super::{
    list::WaiterId,
    policy::{Demand, Kind, NextSlot, Policy},
    rules::{Request, Rules},
};
use crate::{
    class::Class,
    clock::NEVER,
    cost::Cost,
    error::{RejectReason, Rejected},
};

/// What a waiter will do with its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    /// Send its request now.
    Send,
    /// Report readiness, and send a request later.
    Reserve,
}

/// The answer to a waiter's poll.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// Its waker is kept, and is woken when there is news.
    Wait,
    /// Its turn has come. It should ask its route, and poll again.
    AskDownstream,
    /// It has a turn and its route is ready, so it may be [admitted](WaitQueue::admit).
    Admit,
    /// It may take a turn that others are leaving unused. It has not asked its route.
    Overtake,
    /// It is no longer in the queue.
    Reject(Rejected),
}

/// What is left to do after a change, outside the queue.
#[derive(Debug)]
pub(super) struct Settled {
    /// When to settle again, or `NEVER`.
    pub(super) next_at: Duration,
    /// How many waited when the queue last settled.
    pub(super) waited_before: usize,
    /// The depths by priority then and now, if they differ.
    pub(super) depths: Option<(Depths, Depths)>,
}

#[derive(Debug)]
pub(crate) struct WaitQueue<P> {
    capacity: Capacity<P>,
    /// Made for the first waiter, since most keys never have one.
    turns: Option<Box<Turns>>,
    /// From the first waiter's arrival until the queue has settled with none.
    is_active: bool,
}

impl<P: Policy> WaitQueue<P> {
    pub(super) fn new(policy: P) -> Self {
        Self { capacity: Capacity::new(policy), turns: None, is_active: false }
    }

    #[inline]
    pub(crate) fn policy(&mut self) -> &mut P {
        &mut self.capacity.policy
    }

    #[inline]
    pub(crate) fn now(&self) -> Duration {
        self.capacity.now
    }

    /// Threads may bring their clock readings out of order, but the queue's time never goes back.
    #[inline]
    pub(super) fn set_time(&mut self, now: Duration) {
        self.capacity.now = self.capacity.now.max(now);
    }

    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.is_active
    }

    #[inline]
    fn active(&self) -> Option<&Turns> {
        self.turns.as_deref().filter(|_| self.is_active)
    }

    #[inline]
    fn total(&self) -> Demand {
        self.active().map_or(Demand::NONE, |turns| turns.waiters.total())
    }

    #[inline]
    fn offered(&self) -> Demand {
        self.active().map_or(Demand::NONE, |turns| turns.waiters.offered_total())
    }

    #[inline]
    pub(crate) fn waiting(&self) -> usize {
        self.total().requests as usize
    }

    /// Whether the limit only observes, and lets all through.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.capacity.is_open
    }

    pub(super) fn set_open(&mut self, is_open: bool) {
        self.capacity.is_open = is_open;
    }

    /// What a waiter joined with.
    #[inline]
    pub(super) fn request(&mut self, id: WaiterId) -> Request {
        let waiters = &self.parts().0.waiters;
        waiters[id].request(waiters.order().class(id))
    }

    /// Whether a waiter has left its turn to others, while it waits for its route.
    pub(super) fn is_blocked(&mut self, id: WaiterId) -> bool {
        self.parts().0.waiters[id].state == State::Blocked
    }

    /// How many wait with each priority. Those with none count as `Normal`.
    pub(crate) fn waiting_by_priority(&self) -> Depths {
        let mut depths = self.active().map_or_else(Depths::default, |it| it.waiters.order().depths);
        depths[Class::NONE.priority() as usize] += self.waiting() - depths.iter().sum::<usize>();
        depths
    }

    /// Whether a newcomer has to queue, whatever room there is.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.active().is_some_and(|turns| turns.has_backlog(P::KIND))
    }

    /// Whether the limit itself keeps anyone waiting.
    pub(super) fn holds_back(&self) -> bool {
        self.active().is_some_and(|turns| turns.waiters.next().is_some())
    }

    /// When a newcomer could leave.
    pub(crate) fn next_slot(&mut self) -> NextSlot {
        self.capacity.slot_after(self.total(), Cost::ONE)
    }

    /// Whether a newcomer may go without waiting.
    #[inline(always)]
    pub(super) fn is_clear(&mut self, cost: Cost) -> bool {
        !self.has_backlog() && self.capacity.has_room_after(self.offered(), cost)
    }

    /// Whether a request may be admitted now: a waiter, or with `None` a newcomer.
    #[inline(always)]
    pub(super) fn may_admit(
        &mut self,
        waiter: Option<WaiterId>,
        request: &Request,
        rules: &Rules,
    ) -> bool {
        match waiter {
            Some(id) => self.parts().0.may_go(id, P::KIND),
            None => {
                let is_valid = rules.max_cost.allows(request.cost) && request.deadline > self.now();
                (is_valid || self.is_open()) && self.is_clear(request.cost)
            }
        }
    }

    /// Charges a newcomer that leaves now.
    #[inline(always)]
    pub(super) fn charge(&mut self, cost: Cost) -> P::Receipt {
        let waiting = self.waiting();
        self.capacity.policy.charge(self.capacity.now, cost, waiting)
    }

    /// Charges and forgets a waiter whose turn it is. Also returns how long it waited.
    ///
    /// Under a rate nobody follows until [`sent`](Self::sent), which keeps the order across threads.
    pub(super) fn admit(&mut self, id: WaiterId) -> (P::Receipt, Duration) {
        let (turns, capacity) = self.parts();
        debug_assert!(turns.may_go(id, P::KIND));
        let (cost, others) = (turns.waiters[id].cost, turns.waiters.total().requests - 1);
        // First, so that the waiter is still there for its owner to cancel if this panics.
        let receipt = capacity.policy.charge(capacity.now, cost, others as usize);
        turns.is_sending = P::KIND == Kind::Rate;
        (receipt, self.remove(id))
    }

    /// The request that was last admitted has reached its inner service.
    pub(super) fn sent(&mut self) {
        self.turns.iter_mut().for_each(|turns| turns.is_sending = false);
    }

    /// Reserves a turn for a newcomer, if it need not wait.
    #[inline(always)]
    pub(super) fn try_reserve(&mut self) -> Option<Reservation> {
        (self.is_clear(Cost::ONE) || self.may_overtake()).then(|| self.capacity.reserve())
    }

    /// Turns a waiter's turn into a reservation. Also returns how long it waited.
    pub(super) fn reserve(&mut self, id: WaiterId) -> (Reservation, Duration) {
        (self.capacity.reserve(), self.remove(id))
    }

    /// Whether a reservation is sure to last for another half of the grace.
    pub(super) fn is_fresh(&self, reservation: Reservation) -> bool {
        self.capacity.is_fresh(reservation)
    }

    /// Ends a reservation, used or not. Returns whether it was still valid.
    #[inline]
    pub(super) fn release(&mut self, reservation: Reservation) -> bool {
        self.capacity.release(reservation)
    }

    /// Whether the limit has room for one more, if no waiter counts.
    pub(super) fn has_room(&mut self) -> bool {
        self.capacity.has_room_after(Demand::NONE, Cost::ONE)
    }

    /// Adds a waiter, or refuses it.
    pub(super) fn join(&mut self, request: Request, rules: &Rules) -> Result<WaiterId, Rejected> {
        self.age_reservations(rules);
        self.advance();
        self.join_since(self.now(), request, rules)
    }

    /// Why a request that will not wait at all is refused.
    pub(super) fn refuse(&mut self, request: Request, rules: &Rules) -> Rejected {
        self.age_reservations(rules);
        self.capacity.policy.on_demand(self.capacity.now, self.capacity.now);
        let crowd = self.crowd(request, rules);
        refusal::without_waiting(&mut self.capacity, crowd, request, rules)
    }

    /// Forgets a waiter, and returns how long it waited.
    pub(super) fn remove(&mut self, id: WaiterId) -> Duration {
        let (turns, capacity) = self.parts();
        let node = turns.waiters.remove(id);
        turns.wakeups.discard(node.waker);
        capacity.now.saturating_sub(node.since.time())
    }

    /// Handles a poll by a waiter. One that had lapsed joins again, under a new `id`.
    pub(super) fn poll(
        &mut self,
        id: &mut WaiterId,
        downstream: Downstream,
        claim: Claim,
        waker: &Waker,
        rules: &Rules,
    ) -> Verdict {
        let (turns, capacity) = self.parts();
        // It is being polled, so it needs no wake-up and must not lapse.
        let node = &mut turns.waiters[*id];
        let (was_woken, state) = (node.woken_in.take().is_some(), node.state);
        turns.wakeups.discard(node.waker.take());
        if state == State::Blocked && downstream != Downstream::Pending {
            turns.waiters.unblock(*id, downstream);
        } else if was_woken && state == State::Returned && turns.waiters.next() == Some(*id) {
            turns.overtaking.on_late_answer(*id);
        }
        turns.advance(capacity);

        let (since, state) = (turns.waiters[*id].since.time(), turns.waiters[*id].state);
        let request = self.request(*id);
        if state == State::Lapsed {
            self.remove(*id);
            match self.join_since(since, request, rules) {
                Ok(rejoined) => *id = rejoined,
                Err(rejected) => return Verdict::Reject(rejected),
            }
            self.advance();
        }
        let (id, now) = (*id, self.now());
        let node = &self.parts().0.waiters[id];
        let rejected = match node.state {
            State::Displaced => Rejected::new(RejectReason::Displaced, None),
            State::Expired => refusal::expired(request, now),
            _ if node.deadline.time() <= now => refusal::expired(request, now),
            _ => return self.decide(id, downstream, claim, waker),
        };
        self.remove(id);
        Verdict::Reject(rejected)
    }

    fn decide(
        &mut self,
        id: WaiterId,
        downstream: Downstream,
        claim: Claim,
        waker: &Waker,
    ) -> Verdict {
        let may_go = self.parts().0.may_go(id, P::KIND);
        let wants_any_turn = claim == Claim::Reserve && downstream == Downstream::Unasked;
        if !may_go && wants_any_turn && self.may_overtake() {
            return Verdict::Overtake;
        }
        let turns = self.parts().0;
        if may_go {
            turns.overtaking.reset();
        }
        turns.waiters[id].has_seen_turn = may_go;
        match downstream {
            Downstream::Ready if may_go => Verdict::Admit,
            Downstream::Unasked if may_go => {
                turns.summon(id);
                Verdict::AskDownstream
            }
            _ => {
                self.park(id, downstream, waker);
                Verdict::Wait
            }
        }
    }

    /// Keeps a waiter's waker, and any turn that it has.
    pub(super) fn park(&mut self, id: WaiterId, downstream: Downstream, waker: &Waker) {
        let waiters = &mut self.parts().0.waiters;
        waiters.set_downstream(id, downstream);
        (waiters[id].woken_in, waiters[id].waker) = (None, Some(waker.clone()));
    }

    /// Those who already wait keep their place, and at least the time that they were given.
    pub(super) fn change_rules(&mut self, old: &Rules, new: &Rules) {
        if let (Some(turns), Some(old), Some(new)) = (&mut self.turns, old.limits, new.limits)
            && new.max_wait > old.max_wait
        {
            turns.waiters.extend_waits(new.max_wait);
        }
    }

    /// Offers the turns that are due, and expires whoever is overdue. It must follow every change
    /// to an [active](Self::is_active) queue, and be followed by [`take_wakeups`](Self::take_wakeups).
    pub(super) fn settle(&mut self) -> Settled {
        let (turns, capacity) = self.parts();
        let next_at = turns.advance(capacity);
        debug_assert!(next_at > capacity.now, "the timer would spin");
        debug_assert!(turns.waiters.total().requests > 0 || next_at == NEVER);
        #[cfg(debug_assertions)]
        turns.waiters.check_invariants();
        let total = turns.waiters.total();
        let waited_before = mem::replace(&mut turns.reported, total.requests as usize);
        if waited_before != turns.reported {
            capacity.policy.on_waiting(capacity.now, total);
        }
        let depths = turns.waiters.order().depths;
        let depths = (depths != turns.reported_depths)
            .then(|| (mem::replace(&mut turns.reported_depths, depths), depths));
        self.is_active = !turns.waiters.is_vacant() || turns.is_sending;
        Settled { next_at, waited_before, depths }
    }

    pub(super) fn take_wakeups(&mut self) -> Wakeups {
        self.turns.as_mut().map(|turns| mem::take(&mut turns.wakeups)).unwrap_or_default()
    }

    /// Frees the memory of a queue that is not active.
    pub(super) fn shrink(&mut self) {
        debug_assert!(!self.is_active);
        self.turns = None;
    }

    /// While there are waiters, their sweeps do this.
    #[inline]
    fn age_reservations(&mut self, rules: &Rules) {
        if self.capacity.reserved() > 0 && !self.is_active {
            let turns = self.turns.get_or_insert_with(|| Box::new(Turns::new(rules)));
            turns.sweep_if_due(&mut self.capacity);
        }
    }

    fn advance(&mut self) {
        if let Some(turns) = &mut self.turns {
            turns.advance(&mut self.capacity);
        }
    }

    #[inline]
    fn may_overtake(&mut self) -> bool {
        self.active().is_some_and(|turns| turns.overtaking.is_allowed(self.now()))
            && self.has_room()
    }

    fn join_since(
        &mut self,
        since: Duration,
        mut request: Request,
        rules: &Rules,
    ) -> Result<WaiterId, Rejected> {
        let place = if self.is_open() {
            // It waits only for its route, as it would with no limiter.
            request.deadline = NEVER;
            Place { expires: NEVER, displaced: None }
        } else {
            self.find_place(since, request, rules)?
        };
        self.capacity.policy.on_demand(self.capacity.now, place.expires);
        self.is_active = true;
        let turns = self.turns.get_or_insert_with(|| Box::new(Turns::new(rules)));
        place.displaced.into_iter().for_each(|id| turns.dismiss(id, State::Displaced));
        if needs_fair_order(request, rules) {
            turns.waiters.make_fair();
        }
        Ok(turns.push(Node::new(request, since, place.expires), request, self.capacity.now, rules))
    }

    fn find_place(
        &mut self,
        since: Duration,
        request: Request,
        rules: &Rules,
    ) -> Result<Place, Rejected> {
        let crowd = self.crowd(request, rules);
        let to_displace = || self.turns.as_ref()?.waiters.order().displaced_by(request.class);
        refusal::check(&mut self.capacity, crowd, to_displace, since, request, rules)
    }

    #[inline]
    fn crowd(&mut self, request: Request, rules: &Rules) -> Crowd {
        let Some(Turns { waiters, .. }) = self.turns.as_deref_mut() else {
            return Crowd::default();
        };
        if needs_fair_order(request, rules) {
            waiters.make_fair();
        }
        let (waiting, offered) = (waiters.total(), waiters.offered_total());
        let passed = waiters.order().passed_by(request.class, request.class.share_of(request.cost));
        Crowd { waiting, offered, ahead: waiting - passed }
    }

    #[inline]
    fn parts(&mut self) -> (&mut Turns, &mut Capacity<P>) {
        (self.turns.as_mut().expect("a waiter has joined"), &mut self.capacity)
    }
}

#[inline]
fn needs_fair_order(request: Request, rules: &Rules) -> bool {
    request.class.is_set() || rules.options.adaptive_lifo
}
