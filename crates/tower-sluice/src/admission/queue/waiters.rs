//! The waiters, in a list for each state, and the moves between those lists.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    mem,
    ops::{Index, IndexMut},
    time::Duration,
};

use slab::Slab;

use super::{
    expiries::{Expiries, Tracked},
    node::{Downstream, Node, State},
};
use crate::{
    admission::{
        discipline::Discipline,
        list::{Links, List, WaiterId},
        policy::Demand,
        rules::Route,
    },
    clock::Stamp,
};

/// An empty queue keeps room for this many waiters, and frees what a larger flood left behind.
const KEPT_CAPACITY: usize = 1024;

#[derive(Debug)]
pub(super) struct Waiters {
    nodes: Slab<Node>,
    links: Links,
    queued: Box<dyn Discipline>,
    returned: List,
    offered: List,
    blocked: List,
    /// Those `Following`, for each route that has a leader.
    following: BTreeMap<Route, List>,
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
    pub(super) fn new(discipline: Box<dyn Discipline>) -> Self {
        Self {
            nodes: Slab::new(),
            links: Links::default(),
            queued: discipline,
            returned: List::default(),
            offered: List::default(),
            blocked: List::default(),
            following: BTreeMap::new(),
            following_count: 0,
            total: Demand::NONE,
            offered_total: Demand::NONE,
            expiries: Expiries::default(),
            ready: BTreeSet::new(),
            first_route: None,
            has_many_routes: false,
        }
    }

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
        self.returned.first().or_else(|| self.queued.next())
    }

    pub(super) fn upcoming(&self, count: usize) -> Vec<WaiterId> {
        let mut ids: Vec<_> = self.returned.iter(&self.links).take(count).collect();
        ids.extend(self.queued.upcoming(count - ids.len(), &self.links));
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

    #[inline]
    pub(super) fn push(&mut self, node: Node) -> WaiterId {
        if self.total.requests == 0 {
            (self.first_route, self.has_many_routes) = (node.route, false);
        } else if node.route != self.first_route && !mem::replace(&mut self.has_many_routes, true) {
            self.holders().into_iter().for_each(|id| self.yield_if_blocked(id));
        }
        self.total = self.total + node.demand();
        let id = WaiterId::new(self.nodes.insert(node));
        self.queued.push(id, &mut self.links);
        self.track_expiry(id);
        id
    }

    /// Forgets a waiter, in the queue or not.
    #[inline]
    pub(super) fn remove(&mut self, id: WaiterId) -> Node {
        self.dismiss(id, State::Lapsed);
        let node = self.nodes.remove(id.index());
        if self.nodes.is_empty() && self.nodes.capacity() > KEPT_CAPACITY {
            (self.nodes, self.links, self.expiries) = Default::default();
        }
        node
    }

    /// Takes a waiter out of the queue, and keeps it for its owner to find `state` there.
    #[inline]
    pub(super) fn dismiss(&mut self, id: WaiterId, state: State) {
        if self[id].is_out() {
            return;
        }
        self.unlink(id, state);
        self.untrack_expiry(id);
        if self[id].downstream == Downstream::Ready {
            self.ready.remove(&id);
        }
        self.total = self.total - self[id].demand();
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
            while let Some(last) = self.offered.last() {
                self.return_to_front(last);
            }
            self.return_to_front(id);
        } else if self.blocked.first().is_some() {
            for id in mem::take(&mut self.ready) {
                if matches!(self[id].state, State::Queued | State::Following) {
                    self.return_in_order(id);
                }
            }
        }
    }

    /// Puts a waiter behind the leader of its route, if there is one. Returns whether it did.
    #[inline]
    pub(super) fn follow_leader(&mut self, id: WaiterId) -> bool {
        let Node { route, leads_route, downstream, .. } = self[id];
        let may_follow = !leads_route && downstream != Downstream::Ready;
        let Some(route) = route.filter(|it| may_follow && self.following.contains_key(it)) else {
            return false;
        };
        self.unlink(id, State::Following);
        self.following.entry(route).or_default().push_back(id, &mut self.links);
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

    /// With one route, nobody else could use the turn, and keeping it keeps the order.
    fn yield_if_blocked(&mut self, id: WaiterId) {
        let Node { route: Some(route), state: State::Offered, downstream, .. } = self[id] else {
            return;
        };
        if self.has_many_routes && downstream == Downstream::Pending && !self.follow_leader(id) {
            self.unlink(id, State::Blocked);
            self.blocked.push_back(id, &mut self.links);
            self.following.entry(route).or_default();
            self[id].leads_route = true;
        }
        self.track_expiry(id);
    }

    fn pass_on_lead(&mut self, leader: WaiterId) {
        let Some(Entry::Occupied(followers)) =
            self[leader].route.map(|it| self.following.entry(it))
        else {
            unreachable!("a route is listed for as long as it has a leader");
        };
        match followers.get().first() {
            None => _ = followers.remove(),
            Some(next) => {
                self.return_in_order(next);
                self[next].leads_route = true;
            }
        }
    }

    /// Takes a waiter out of the list of its state. The caller puts it in that of the `new` one.
    #[inline]
    fn unlink(&mut self, id: WaiterId, new: State) {
        let node = &mut self.nodes[id.index()];
        let list = match mem::replace(&mut node.state, new) {
            State::Queued => return self.queued.remove(id, &mut self.links),
            State::Returned => &mut self.returned,
            State::Blocked => &mut self.blocked,
            State::Offered => {
                self.offered_total = self.offered_total - node.demand();
                &mut self.offered
            }
            State::Following => {
                self.following_count -= 1;
                node.route.and_then(|it| self.following.get_mut(&it)).expect("it has a leader")
            }
            State::Lapsed | State::Expired => unreachable!("it is in no list"),
        };
        list.remove(id, &mut self.links);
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
        let mut followers = self.following.values().flat_map(|list| list.iter(&self.links));
        let following = sum(&mut followers, State::Following);
        let others = sum(&mut self.returned.iter(&self.links), State::Returned)
            + sum(&mut self.blocked.iter(&self.links), State::Blocked);
        let nodes = || self.nodes.iter().map(|(_, node)| node);
        let queued = nodes().filter(|node| node.state == State::Queued).count() as u64;
        debug_assert_eq!(offered.requests, self.offered_total.requests);
        debug_assert_eq!(following.requests, self.following_count as u64);
        debug_assert_eq!((offered + following + others).requests + queued, self.total.requests);
        debug_assert_eq!(queued > 0, self.queued.next().is_some());
        debug_assert_eq!(nodes().filter(|node| node.leads_route).count(), self.following.len());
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
