//! Doubly linked lists, by index. Each operation takes constant time.

use std::{iter, num::NonZeroU32};

/// An empty table keeps room for this many entries, and frees what a larger flood left behind.
pub(super) const KEPT_CAPACITY: usize = 1024;

/// A waiter's index in its queue.
pub(super) type WaiterId = Id;

/// An index into a slab, with a niche.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(NonZeroU32);

impl Id {
    #[inline]
    pub(super) fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Neighbours {
    previous: Option<Id>,
    next: Option<Id>,
}

/// The links of any number of lists, of which an entry is in at most one.
///
/// They are kept apart from the entries, so that those of a very long queue still fit in the cache.
#[derive(Debug, Default)]
pub(super) struct Links(Vec<Neighbours>);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct List {
    first: Option<Id>,
    last: Option<Id>,
}

impl List {
    #[inline]
    pub(super) fn first(&self) -> Option<Id> {
        self.first
    }

    #[inline]
    pub(super) fn last(&self) -> Option<Id> {
        self.last
    }

    pub(super) fn iter<'a>(&self, links: &'a Links) -> impl Iterator<Item = Id> + use<'a> {
        iter::successors(self.first, |id| links.0[id.index()].next)
    }

    #[inline]
    pub(super) fn push_back(&mut self, id: Id, links: &mut Links) {
        self.insert(self.last, id, None, links);
    }

    #[inline]
    pub(super) fn push_front(&mut self, id: Id, links: &mut Links) {
        self.insert(None, id, self.first, links);
    }

    #[inline]
    pub(super) fn remove(&mut self, id: Id, links: &mut Links) {
        let Neighbours { previous, next } = links.0[id.index()];
        debug_assert_eq!(previous.is_none(), self.first == Some(id), "it is in another list");
        self.connect(previous, next, links);
    }

    #[inline]
    fn insert(&mut self, previous: Option<Id>, id: Id, next: Option<Id>, links: &mut Links) {
        if id.index() >= links.0.len() {
            links.0.resize(id.index() + 1, Neighbours::default());
        }
        self.connect(previous, Some(id), links);
        self.connect(Some(id), next, links);
    }

    #[inline]
    fn connect(&mut self, before: Option<Id>, after: Option<Id>, links: &mut Links) {
        match before {
            Some(id) => links.0[id.index()].next = after,
            None => self.first = after,
        }
        match after {
            Some(id) => links.0[id.index()].previous = before,
            None => self.last = before,
        }
    }
}
