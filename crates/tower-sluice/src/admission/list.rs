//! Doubly linked lists of waiters, by index. Each operation takes constant time.

use std::{iter, num::NonZeroU32};

/// A waiter's index in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WaiterId(NonZeroU32);

impl WaiterId {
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
    previous: Option<WaiterId>,
    next: Option<WaiterId>,
}

/// The links of any number of lists, of which a waiter is in at most one.
///
/// They are kept apart from the waiters, so that those of a very long queue still fit in the cache.
#[derive(Debug, Default)]
pub(super) struct Links(Vec<Neighbours>);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct List {
    first: Option<WaiterId>,
    last: Option<WaiterId>,
}

impl List {
    #[inline]
    pub(super) fn first(&self) -> Option<WaiterId> {
        self.first
    }

    #[inline]
    pub(super) fn last(&self) -> Option<WaiterId> {
        self.last
    }

    pub(super) fn iter<'a>(&self, links: &'a Links) -> impl Iterator<Item = WaiterId> + use<'a> {
        iter::successors(self.first, |id| links.0[id.index()].next)
    }

    #[inline]
    pub(super) fn push_back(&mut self, id: WaiterId, links: &mut Links) {
        self.insert(self.last, id, None, links);
    }

    #[inline]
    pub(super) fn push_front(&mut self, id: WaiterId, links: &mut Links) {
        self.insert(None, id, self.first, links);
    }

    #[inline]
    pub(super) fn remove(&mut self, id: WaiterId, links: &mut Links) {
        let Neighbours { previous, next } = links.0[id.index()];
        debug_assert_eq!(previous.is_none(), self.first == Some(id), "it is in another list");
        self.connect(previous, next, links);
    }

    #[inline]
    fn insert(
        &mut self,
        previous: Option<WaiterId>,
        id: WaiterId,
        next: Option<WaiterId>,
        links: &mut Links,
    ) {
        if id.index() >= links.0.len() {
            links.0.resize(id.index() + 1, Neighbours::default());
        }
        self.connect(previous, Some(id), links);
        self.connect(Some(id), next, links);
    }

    #[inline]
    fn connect(&mut self, before: Option<WaiterId>, after: Option<WaiterId>, links: &mut Links) {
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
