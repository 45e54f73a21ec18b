//! The waiters in order of arrival. All that a request does to the list takes constant time,
//! unless its deadline is earlier than that of one before it.

use std::{
    collections::BTreeSet,
    num::NonZeroU32,
    ops::{Index, IndexMut},
    task::Waker,
    time::Duration,
};

use slab::Slab;

use super::Demand;
use crate::clock::Stamp;

/// An empty list keeps room for this many waiters, and frees what a larger flood left behind.
const KEPT_CAPACITY: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(NonZeroU32);

impl Key {
    #[inline]
    fn of(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Neighbours {
    prev: Option<Key>,
    next: Option<Key>,
}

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
    cost: u64,
    deadline: Stamp,
    origin: u32,
    since: Stamp,
    pub(super) waker: Option<Waker>,
    /// The sweep in which it was woken, until it answers by polling.
    pub(super) called_in: Option<u16>,
    inner: Inner,
    status: Status,
    expires: Stamp,
    indexed: bool,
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
        self.expires.time()
    }

    #[inline]
    pub(super) fn since(&self) -> Duration {
        self.since.time()
    }

    #[inline]
    pub(super) fn arrival(&self) -> Arrival {
        Arrival { cost: self.cost, deadline: self.deadline.time(), origin: self.origin }
    }

    #[inline]
    pub(super) fn demand(&self) -> Demand {
        Demand::new(1, self.cost)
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
    /// Apart from the nodes, so that unlinking one in a long line misses the cache once, not twice.
    neighbours: Vec<Neighbours>,
    /// No node in the list expires later.
    latest_expiry: Stamp,
    /// Whether services of more than one origin have joined since the list was last empty.
    pub(super) is_mixed: bool,
    /// The expiries that `first_queued` doesn't speak for: out of order, or stalled on a turn.
    expiries: BTreeSet<(Stamp, Key)>,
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
    pub(super) fn after(&self, key: Key) -> Option<Key> {
        self.neighbours[key.index()].next
    }

    #[inline]
    pub(super) fn first_queued(&self) -> Option<Key> {
        self.first_queued
    }

    #[inline]
    pub(super) fn last_offered(&self) -> Option<Key> {
        self.first_queued.map_or(self.tail, |key| self.neighbours[key.index()].prev)
    }

    #[inline]
    pub(super) fn any_primed(&self) -> Option<Key> {
        self.primed.first().copied()
    }

    /// The earliest expiry, leaving out nodes that are about to take their turn.
    #[inline]
    pub(super) fn next_expiry(&self) -> Option<(Duration, Key)> {
        let in_order = self.first_queued.map(|key| (self[key].expires, key));
        let (time, key) = match self.expiries.first() {
            Some(&indexed) => in_order.map_or(indexed, |it| it.min(indexed)),
            None => in_order?,
        };
        Some((time.time(), key))
    }

    #[inline]
    pub(super) fn push(&mut self, arrival: Arrival, since: Duration, expires: Duration) -> Key {
        self.is_mixed =
            self.tail.is_some_and(|tail| self.is_mixed || self[tail].origin != arrival.origin);
        let key = Key::of(self.nodes.insert(Node {
            cost: arrival.cost,
            deadline: Stamp::of(arrival.deadline),
            origin: arrival.origin,
            since: Stamp::of(since),
            waker: None,
            called_in: None,
            inner: Inner::Unasked,
            status: Status::Queued,
            expires: Stamp::of(expires),
            indexed: false,
        }));
        if key.index() == self.neighbours.len() {
            self.neighbours.push(Neighbours::default());
        }
        self.link(self.tail, key, None);
        self.first_queued.get_or_insert(key);
        self.total = self.total + self[key].demand();
        self.track_expiry(key);
        key
    }

    /// Forgets a node, in the list or not, and returns its waker.
    #[inline]
    pub(super) fn remove(&mut self, key: Key) -> Option<Waker> {
        self.dismiss(key, Status::Lapsed);
        let waker = self.nodes.remove(key.index()).waker;
        if self.nodes.is_empty() && self.nodes.capacity() > KEPT_CAPACITY {
            (self.nodes, self.neighbours) = Default::default();
        }
        waker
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
            self.latest_expiry = Stamp::default();
        }
    }

    /// Sets a turn aside for `key`, which must be the first queued node.
    #[inline]
    pub(super) fn offer(&mut self, key: Key) {
        self[key].status = Status::Offered;
        self.offered = self.offered + self[key].demand();
        self.first_queued = self.after(key);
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
        self.link(None, key, self.head);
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
        self.latest_expiry = Stamp::default();
        let mut next = self.head;
        while let Some(key) = next {
            self.unindex(key);
            let node = &mut self[key];
            let extended = Stamp::of(node.since().saturating_add(max_wait)).min(node.deadline);
            node.expires = node.expires.max(extended);
            next = self.after(key);
            self.track_expiry(key);
        }
    }

    /// Reads all that removing `key` will write.
    #[inline]
    pub(super) fn prefetch(&self, key: Key) {
        let Neighbours { prev, next } = self.neighbours[key.index()];
        let around = [prev, next].map(|it| self.neighbours[it.unwrap_or(key).index()].next);
        std::hint::black_box((self[key].status, self[key].waker.is_some(), around));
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
        if self[key].expires != Stamp::NEVER && !std::mem::replace(&mut self[key].indexed, true) {
            self.expiries.insert((self[key].expires, key));
        }
    }

    #[inline]
    fn unindex(&mut self, key: Key) {
        if std::mem::take(&mut self[key].indexed) {
            self.expiries.remove(&(self[key].expires, key));
        }
    }

    #[inline]
    fn link(&mut self, prev: Option<Key>, key: Key, next: Option<Key>) {
        self.connect(prev, Some(key));
        self.connect(Some(key), next);
    }

    #[inline]
    fn unlink(&mut self, key: Key) {
        let Neighbours { prev, next } = self.neighbours[key.index()];
        self.connect(prev, next);
        if self.first_queued == Some(key) {
            self.first_queued = next;
        }
    }

    #[inline]
    fn connect(&mut self, before: Option<Key>, after: Option<Key>) {
        match before {
            Some(key) => self.neighbours[key.index()].next = after,
            None => self.head = after,
        }
        match after {
            Some(key) => self.neighbours[key.index()].prev = before,
            None => self.tail = before,
        }
    }
}

impl Index<Key> for List {
    type Output = Node;

    #[inline]
    fn index(&self, key: Key) -> &Node {
        &self.nodes[key.index()]
    }
}

impl IndexMut<Key> for List {
    #[inline]
    fn index_mut(&mut self, key: Key) -> &mut Node {
        &mut self.nodes[key.index()]
    }
}
