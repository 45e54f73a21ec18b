//! The waiters in order of arrival. All that a request does to the list takes constant time,
//! unless its deadline is earlier than that of one before it.

use std::{
    collections::BTreeSet,
    ops::{Index, IndexMut},
    task::Waker,
    time::Duration,
};

use slab::Slab;

use super::Demand;
use crate::clock::NEVER;

/// An empty list keeps room for this many waiters, and frees what a larger flood left behind.
const KEPT_CAPACITY: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    /// In the list, with no turn yet.
    Queued,
    /// At the front of the list, with a turn set aside.
    Offered,
    /// Out of the list, because it didn't take up its turn.
    Lapsed,
    /// Out of the list, because its deadline passed.
    Expired,
}

/// What a waiter last heard from its inner service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Inner {
    Unasked,
    Pending,
    Ready,
}

/// The facts about a request that decide how it waits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub(super) cost: u64,
    /// The request's own deadline.
    pub(super) deadline: Duration,
    /// The same for all clones of one service, and so for all that have the same inner service.
    pub(super) origin: u32,
}

#[derive(Debug)]
pub(super) struct Node {
    pub(super) arrival: Arrival,
    pub(super) since: Duration,
    pub(super) waker: Option<Waker>,
    /// The sweep in which it was woken, until it answers by polling.
    pub(super) called_in: Option<u32>,
    inner: Inner,
    status: Status,
    expires: Duration,
    indexed: bool,
    prev: Option<Key>,
    next: Option<Key>,
}

impl Node {
    #[inline]
    pub(super) fn status(&self) -> Status {
        self.status
    }

    #[inline]
    pub(super) fn inner(&self) -> Inner {
        self.inner
    }

    #[inline]
    pub(super) fn expires(&self) -> Duration {
        self.expires
    }

    #[inline]
    pub(super) fn next(&self) -> Option<Key> {
        self.next
    }

    #[inline]
    pub(super) fn demand(&self) -> Demand {
        Demand::new(1, self.arrival.cost)
    }
}

/// A linked list whose first nodes are `Offered` and whose others are `Queued`.
#[derive(Debug, Default)]
pub(super) struct List {
    total: Demand,
    offered: Demand,
    head: Option<Key>,
    tail: Option<Key>,
    first_queued: Option<Key>,
    nodes: Slab<Node>,
    /// No node in the list expires later.
    latest_expiry: Duration,
    /// Whether services of more than one origin have joined since the list was last empty.
    pub(super) is_mixed: bool,
    /// The expiries that `first_queued` doesn't speak for: out of order, or stalled on a turn.
    expiries: BTreeSet<(Duration, Key)>,
    /// Nodes whose inner service is ready, and may hold something that the head needs.
    primed: BTreeSet<Key>,
}

impl List {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.total.requests as usize
    }

    #[inline]
    pub(super) fn total(&self) -> Demand {
        self.total
    }

    #[inline]
    pub(super) fn offered(&self) -> Demand {
        self.offered
    }

    #[inline]
    pub(super) fn head(&self) -> Option<Key> {
        self.head
    }

    #[inline]
    pub(super) fn first_queued(&self) -> Option<Key> {
        self.first_queued
    }

    #[inline]
    pub(super) fn last_offered(&self) -> Option<Key> {
        self.first_queued.map_or(self.tail, |key| self[key].prev)
    }

    #[inline]
    pub(super) fn any_primed(&self) -> Option<Key> {
        self.primed.first().copied()
    }

    /// The earliest expiry, leaving out nodes that are about to take their turn.
    #[inline]
    pub(super) fn next_expiry(&self) -> Option<(Duration, Key)> {
        let in_order = self.first_queued.map(|key| (self[key].expires, key));
        match self.expiries.first() {
            Some(&indexed) => Some(in_order.map_or(indexed, |it| it.min(indexed))),
            None => in_order,
        }
    }

    #[inline]
    pub(super) fn push(&mut self, arrival: Arrival, since: Duration, expires: Duration) -> Key {
        self.is_mixed = self
            .tail
            .is_some_and(|tail| self.is_mixed || self[tail].arrival.origin != arrival.origin);
        let key = Key(self.nodes.insert(Node {
            arrival,
            since,
            waker: None,
            called_in: None,
            inner: Inner::Unasked,
            status: Status::Queued,
            expires,
            indexed: false,
            prev: self.tail,
            next: None,
        }) as u32);
        self.link(key);
        self.first_queued.get_or_insert(key);
        self.total = self.total + self[key].demand();
        self.track_expiry(key);
        key
    }

    /// Forgets a node, in the list or not.
    #[inline]
    pub(super) fn remove(&mut self, key: Key) -> Node {
        self.dismiss(key, Status::Lapsed);
        let node = self.nodes.remove(key.0 as usize);
        if self.nodes.is_empty() && self.nodes.capacity() > KEPT_CAPACITY {
            self.nodes = Slab::new();
        }
        node
    }

    /// Takes a node out of the list, and keeps it for its owner to find `status` there.
    #[inline]
    pub(super) fn dismiss(&mut self, key: Key, status: Status) {
        match self[key].status {
            Status::Lapsed | Status::Expired => return,
            Status::Offered => self.offered = self.offered - self[key].demand(),
            Status::Queued => {}
        }
        self.unlink(key);
        self.unindex(key);
        self.set_inner(key, Inner::Unasked);
        self.total = self.total - self[key].demand();
        self[key].status = status;
        if self.head.is_none() {
            self.latest_expiry = Duration::ZERO;
        }
    }

    /// Sets a turn aside for `key`, which must be the first queued node.
    #[inline]
    pub(super) fn offer(&mut self, key: Key) {
        self[key].status = Status::Offered;
        self.offered = self.offered + self[key].demand();
        self.first_queued = self[key].next;
    }

    /// Takes the turn back from `key`, which must be the last offered node.
    #[inline]
    pub(super) fn retract(&mut self, key: Key) {
        self[key].status = Status::Queued;
        self.offered = self.offered - self[key].demand();
        self.first_queued = Some(key);
    }

    /// Makes `key` the head, with a turn.
    #[inline]
    pub(super) fn promote(&mut self, key: Key) {
        self.unlink(key);
        if self[key].status == Status::Queued {
            self[key].status = Status::Offered;
            self.offered = self.offered + self[key].demand();
        }
        self[key].prev = None;
        self[key].next = self.head;
        self.link(key);
    }

    #[inline]
    pub(super) fn set_inner(&mut self, key: Key, inner: Inner) {
        if std::mem::replace(&mut self[key].inner, inner) == Inner::Ready {
            self.primed.remove(&key);
        }
        match inner {
            Inner::Ready => drop(self.primed.insert(key)),
            Inner::Pending => self.index_expiry(key),
            Inner::Unasked => {}
        }
    }

    /// Lets everyone in the list wait for at least `max_wait`, within their own deadlines.
    #[inline]
    pub(super) fn extend_waits(&mut self, max_wait: Duration) {
        self.latest_expiry = Duration::ZERO;
        let mut next = self.head;
        while let Some(key) = next {
            self.unindex(key);
            let node = &mut self[key];
            let extended = node.since.saturating_add(max_wait).min(node.arrival.deadline);
            node.expires = node.expires.max(extended);
            next = node.next;
            self.track_expiry(key);
        }
    }

    #[inline]
    fn track_expiry(&mut self, key: Key) {
        if self[key].expires < self.latest_expiry || self[key].inner == Inner::Pending {
            self.index_expiry(key);
        }
        self.latest_expiry = self.latest_expiry.max(self[key].expires);
    }

    #[inline]
    fn index_expiry(&mut self, key: Key) {
        if self[key].expires != NEVER && !std::mem::replace(&mut self[key].indexed, true) {
            self.expiries.insert((self[key].expires, key));
        }
    }

    #[inline]
    fn unindex(&mut self, key: Key) {
        if std::mem::take(&mut self[key].indexed) {
            self.expiries.remove(&(self[key].expires, key));
        }
    }

    /// Points the neighbours that the node names at it.
    #[inline]
    fn link(&mut self, key: Key) {
        let Node { prev, next, .. } = self[key];
        self.connect(prev, Some(key));
        self.connect(Some(key), next);
    }

    #[inline]
    fn unlink(&mut self, key: Key) {
        let Node { prev, next, .. } = self[key];
        self.connect(prev, next);
        if self.first_queued == Some(key) {
            self.first_queued = next;
        }
    }

    #[inline]
    fn connect(&mut self, before: Option<Key>, after: Option<Key>) {
        match before {
            Some(key) => self[key].next = after,
            None => self.head = after,
        }
        match after {
            Some(key) => self[key].prev = before,
            None => self.tail = before,
        }
    }
}

impl Index<Key> for List {
    type Output = Node;

    #[inline]
    fn index(&self, key: Key) -> &Node {
        &self.nodes[key.0 as usize]
    }
}

impl IndexMut<Key> for List {
    #[inline]
    fn index_mut(&mut self, key: Key) -> &mut Node {
        &mut self.nodes[key.0 as usize]
    }
}
