//! The waiters, in a list for each state, and the moves between those lists.

use std::{
    collections::BTreeSet,
    mem,
    ops::{Index, IndexMut},
    time::Duration,
};

use slab::Slab;

use super::{
    expiries::{Expiries, Tracked},
    node::{Downstream, Node, State},
    order::Order,
};
use crate::{
    admission::{
        discipline::Exit,
        list::{KEPT_CAPACITY, Links, List, WaiterId},
        policy::Demand,
        rules::Route,
    },
    class::{Class, Priority},
    clock::Stamp,
};

#[derive(Debug, Default)]
pub(super) struct Waiters {
    nodes: Slab<Node>,
    links: Links,
    order: Order,
    returned: List,
    offered: List,
    blocked: List,
    following_count: usize,
    total: Demand,
    offered_total: Demand,
    expiries: Expiries,
    /// Those with no turn whose route is ready. They may hold something there that others need.
    ready: BTreeSet<WaiterId>,
    first_route: Option<Route>,
    /// Whether more than one route has been seen since the queue was last empty.
    has_many_routes: bool,
}

impl Waiters {
    /// Whether there are none, not even lapsed or expired ones that have yet to find out.
    #[inline]
    pub(super) fn is_vacant(&self) -> bool {
        self.nodes.is_empty()
    }

    /// All who are in the queue.
    #[inline]
    pub(super) fn total(&self) -> Demand {
        self.total
    }

    #[inline]
    pub(super) fn offered_total(&self) -> Demand {
        self.offered_total
    }

    #[inline]
    pub(super) fn offered(&self) -> List {
        self.offered
    }

    /// Whose turn is next.
    #[inline]
    pub(super) fn next(&self) -> Option<WaiterId> {
        let Some(returned) = self.returned.first() else { return self.order.queued().next() };
        // One whose route is ready may hold something there that the more urgent one needs.
        let may_be_passed = self.order.is_fair() && self[returned].downstream != Downstream::Ready;
        let queued = may_be_passed.then(|| self.order.queued().next()).flatten();
        queued.filter(|&id| self.priority(id) > self.priority(returned)).or(Some(returned))
    }

    #[inline]
    pub(super) fn order(&self) -> &Order {
        &self.order
    }

    /// From now on, tells classes apart and can serve the newest first.
    #[inline]
    pub(super) fn make_fair(&mut self) {
        if !self.order.is_fair() {
            self.order.make_fair(&self.nodes, &mut self.links);
        }
    }

    pub(super) fn upcoming(&self, count: usize) -> Vec<WaiterId> {
        let mut ids: Vec<_> = self.returned.iter(&self.links).take(count).collect();
        ids.extend(self.order.queued().upcoming(count - ids.len(), &self.links));
        ids
    }

    pub(super) fn has_followers(&self) -> bool {
        self.following_count > 0
    }

    /// Those who could be holding others up: by having a turn, or by leading a route.
    pub(super) fn holders(&self) -> Vec<WaiterId> {
        let blocked = self.blocked.iter(&self.links).filter(|_| self.has_followers());
        self.offered.iter(&self.links).chain(blocked).collect()
    }

    /// The earliest expiry. It leaves out those who are about to take their turn.
    #[inline]
    pub(super) fn next_expiry(&self) -> Option<(Duration, WaiterId)> {
        self.expiries.earliest(|id| self[id].expires).map(|(time, id)| (time.time(), id))
    }

    /// If its line has not been empty since `standing_since`, that line is served newest first.
    #[inline]
    pub(super) fn push(
        &mut self,
        node: Node,
        class: Class,
        standing_since: Option<Stamp>,
    ) -> WaiterId {
        if self.total.requests == 0 {
            (self.first_route, self.has_many_routes) = (Some(node.route), false);
        } else if Some(node.route) != self.first_route
            && !mem::replace(&mut self.has_many_routes, true)
        {
            self.holders().into_iter().for_each(|id| self.yield_if_blocked(id));
        }
        self.total = self.total + node.demand();
        let id = WaiterId::new(self.nodes.insert(node));
        self.order.push(self[id].entry(id, class), standing_since, &mut self.links);
        self.track_expiry(id);
        id
    }

    /// Forgets a waiter, in the queue or not.
    #[inline]
    pub(super) fn remove(&mut self, id: WaiterId) -> Node {
        self.dismiss(id, State::Lapsed);
        let node = self.nodes.remove(id.index());
        if self.nodes.is_empty() && self.nodes.capacity() > KEPT_CAPACITY {
            *self = Self::default();
        }
        node
    }

    /// Takes a waiter out of the queue, and keeps it for its owner to find `state` there.
    #[inline]
    pub(super) fn dismiss(&mut self, id: WaiterId, state: State) {
        if self[id].is_out() {
            return;
        }
        if state == State::Expired && !matches!(self[id].state, State::Queued | State::Following) {
            self.order.take_back_turn(id, &self.nodes);
        }
        self.unlink(id, state);
        self.untrack_expiry(id);
        if self[id].downstream == Downstream::Ready {
            self.ready.remove(&id);
        }
        self.total = self.total - self[id].demand();
        self.order.count_out(id);
        if mem::take(&mut self[id].leads_route) {
            self.pass_on_lead(id);
        }
    }

    #[inline]
    pub(super) fn offer(&mut self, id: WaiterId) {
        self.unlink(id, State::Offered);
        self.offered.push_back(id, &mut self.links);
        self.offered_total = self.offered_total + self[id].demand();
        self.untrack_expiry(id);
    }

    /// Puts a waiter first among those with no turn.
    pub(super) fn return_to_front(&mut self, id: WaiterId) {
        self.unlink(id, State::Returned);
        self.returned.push_front(id, &mut self.links);
        self.track_expiry(id);
    }

    /// Puts a waiter ahead of the discipline, behind others who were there before.
    pub(super) fn return_in_order(&mut self, id: WaiterId) {
        self.unlink(id, State::Returned);
        self.returned.push_back(id, &mut self.links);
    }

    /// A blocked waiter wants a turn again. In a key's queue, one that has its later turns gives
    /// them up unless it can go at once. So it takes the turn from any other: if it waited behind
    /// that one, they could hand their later turns to each other without end.
    pub(super) fn unblock(&mut self, id: WaiterId, downstream: Downstream) {
        if downstream == Downstream::Ready && self[id].route.is_after_key() {
            self.set_downstream(id, downstream);
            self.put_before_offered(id);
        } else {
            self.return_in_order(id);
        }
    }

    /// Notes what a waiter that goes on waiting has heard from its route.
    #[inline]
    pub(super) fn set_downstream(&mut self, id: WaiterId, downstream: Downstream) {
        if mem::replace(&mut self[id].downstream, downstream) == Downstream::Ready {
            self.ready.remove(&id);
        }
        match downstream {
            Downstream::Unasked => {}
            Downstream::Ready => _ = self.ready.insert(id),
            Downstream::Pending => {
                self.track_expiry(id);
                self.yield_if_blocked(id);
            }
        }
    }

    /// A waiter that is stuck on its route may need what a later one has reserved there, such as
    /// the permit of an inner limit. That one goes first, or neither ever would.
    #[inline]
    pub(super) fn promote_ready(&mut self) {
        let Some(&id) = self.ready.first() else { return };
        let head = self.offered.first();
        if head.is_some_and(|head| self[head].downstream == Downstream::Pending) {
            self.ready.remove(&id);
            self.put_before_offered(id);
        } else if self.blocked.first().is_some() {
            for id in mem::take(&mut self.ready) {
                if matches!(self[id].state, State::Queued | State::Following) {
                    self.return_in_order(id);
                }
            }
        }
    }

    /// Takes the turn from a waiter that is stuck on its route, if a more urgent one is next.
    /// Otherwise that one would wait for as long as the route keeps the other waiting. Returns who
    /// has lost its turn.
    #[inline]
    pub(super) fn preempt(&mut self) -> Option<WaiterId> {
        let head = self.offered.first().filter(|_| self.order.is_fair())?;
        let is_stuck = self[head].downstream == Downstream::Pending;
        let next = self.next().filter(|&id| is_stuck && self.priority(id) > self.priority(head))?;
        self.put_before_offered(next);
        Some(head)
    }

    /// Puts a waiter behind the leader of its route, if there is one. Returns whether it did.
    #[inline]
    pub(super) fn follow_leader(&mut self, id: WaiterId) -> bool {
        let Node { route, leads_route, downstream, .. } = self[id];
        let may_follow = !leads_route && downstream != Downstream::Ready;
        if !(may_follow && self.order.has_leader(route)) {
            return false;
        }
        self.unlink(id, State::Following);
        let entry = self[id].entry(id, self.order.class(id));
        self.order.followers(route).push(entry, None, &mut self.links);
        self.following_count += 1;
        true
    }

    /// Lets everyone wait for at least `max_wait`, within their own deadlines.
    pub(super) fn extend_waits(&mut self, max_wait: Duration) {
        let tracked: Vec<_> = mem::take(&mut self.expiries).ids().collect();
        for (_, node) in &mut self.nodes {
            let extended = Stamp::of(node.since.time().saturating_add(max_wait));
            (node.expires, node.tracked) =
                (node.expires.max(extended.min(node.deadline)), Tracked::No);
        }
        tracked.into_iter().for_each(|id| self.track_expiry(id));
    }

    fn priority(&self, id: WaiterId) -> Priority {
        self.order.class(id).priority()
    }

    fn put_before_offered(&mut self, id: WaiterId) {
        while let Some(last) = self.offered.last() {
            self.return_to_front(last);
        }
        self.return_to_front(id);
    }

    /// With one route, nobody else could use the turn, and keeping it keeps the order.
    fn yield_if_blocked(&mut self, id: WaiterId) {
        let Node { route, state: State::Offered, downstream, .. } = self[id] else {
            return;
        };
        if self.has_many_routes && downstream == Downstream::Pending && !self.follow_leader(id) {
            self.unlink(id, State::Blocked);
            self.blocked.push_back(id, &mut self.links);
            self.order.followers(route);
            self[id].leads_route = true;
        }
        self.track_expiry(id);
    }

    fn pass_on_lead(&mut self, leader: WaiterId) {
        if let Some(next) = self.order.next_leader(self[leader].route) {
            self.return_in_order(next);
            self[next].leads_route = true;
        }
    }

    /// Takes a waiter out of the list of its state. The caller puts it in that of the `new` one.
    #[inline]
    fn unlink(&mut self, id: WaiterId, new: State) {
        let Self { nodes, links, order, .. } = self;
        let node = &mut nodes[id.index()];
        let old = mem::replace(&mut node.state, new);
        let exit = if node.is_out() { Exit::Dropped } else { Exit::Turn };
        match old {
            State::Queued => order.remove(id, None, exit, nodes, links),
            State::Returned => self.returned.remove(id, links),
            State::Blocked => self.blocked.remove(id, links),
            State::Offered => {
                self.offered_total = self.offered_total - node.demand();
                self.offered.remove(id, links);
            }
            State::Following => {
                self.following_count -= 1;
                order.remove(id, Some(node.route), exit, nodes, links);
            }
            State::Lapsed | State::Expired | State::Displaced => unreachable!("it is in no list"),
        }
    }

    #[inline]
    fn track_expiry(&mut self, id: WaiterId) {
        if self[id].tracked == Tracked::No {
            self[id].tracked = self.expiries.insert(id, self[id].expires);
        }
    }

    #[inline]
    fn untrack_expiry(&mut self, id: WaiterId) {
        let tracked = mem::take(&mut self[id].tracked);
        self.expiries.remove(id, self[id].expires, tracked);
    }

    /// Checks that each waiter is in the list of its state, and that the totals agree.
    /// It visits them all, so longer queues are passed over.
    #[cfg(debug_assertions)]
    pub(super) fn check_invariants(&self) {
        const LONGEST_CHECKED: usize = 16;
        if self.nodes.capacity() > LONGEST_CHECKED {
            return;
        }
        let sum = |ids: &mut dyn Iterator<Item = WaiterId>, state: State| {
            ids.inspect(|&id| debug_assert_eq!(self[id].state, state))
                .fold(Demand::NONE, |sum, id| sum + self[id].demand())
        };
        let offered = sum(&mut self.offered.iter(&self.links), State::Offered);
        let followers = self.order.all_followers(&self.links);
        let following = sum(&mut followers.iter().flatten().copied(), State::Following);
        let others = sum(&mut self.returned.iter(&self.links), State::Returned)
            + sum(&mut self.blocked.iter(&self.links), State::Blocked);
        let nodes = || self.nodes.iter().map(|(_, node)| node);
        let queued = nodes().filter(|node| node.state == State::Queued).count() as u64;
        debug_assert_eq!(offered.requests, self.offered_total.requests);
        debug_assert_eq!(following.requests, self.following_count as u64);
        debug_assert_eq!((offered + following + others).requests + queued, self.total.requests);
        debug_assert_eq!(queued > 0, self.order.queued().next().is_some());
        debug_assert_eq!(nodes().filter(|node| node.leads_route).count(), followers.len());
        debug_assert!(nodes().all(|node| {
            let is_exempt = node.is_out() || node.state == State::Offered;
            is_exempt || node.tracked != Tracked::No || node.expires == Stamp::NEVER
        }));
    }
}

impl Index<WaiterId> for Waiters {
    type Output = Node;

    #[inline]
    fn index(&self, id: WaiterId) -> &Node {
        &self.nodes[id.index()]
    }
}

impl IndexMut<WaiterId> for Waiters {
    #[inline]
    fn index_mut(&mut self, id: WaiterId) -> &mut Node {
        &mut self.nodes[id.index()]
    }
}
