//! Waiters in the order in which they expire, which need not be the order of their turns.

use std::collections::BTreeSet;

use crate::{
    admission::list::{Links, List, WaiterId},
    clock::Stamp,
};

/// Where a waiter's expiry is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Tracked {
    #[default]
    No,
    InList,
    InTree,
}

/// A newcomer usually expires after all who are there, and goes to the end of a list in constant
/// time. A tree holds the exceptions.
#[derive(Debug, Default)]
pub(super) struct Expiries {
    list: List,
    links: Links,
    /// Nobody in the list expires later.
    latest: Stamp,
    tree: BTreeSet<(Stamp, WaiterId)>,
}

impl Expiries {
    #[inline]
    pub(super) fn insert(&mut self, id: WaiterId, time: Stamp) -> Tracked {
        if time == Stamp::NEVER {
            Tracked::No
        } else if time >= self.latest || self.list.first().is_none() {
            self.latest = time;
            self.list.push_back(id, &mut self.links);
            Tracked::InList
        } else {
            self.tree.insert((time, id));
            Tracked::InTree
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, id: WaiterId, time: Stamp, tracked: Tracked) {
        match tracked {
            Tracked::No => {}
            Tracked::InList => self.list.remove(id, &mut self.links),
            Tracked::InTree => _ = self.tree.remove(&(time, id)),
        }
    }

    #[inline]
    pub(super) fn earliest(
        &self,
        time_of: impl Fn(WaiterId) -> Stamp,
    ) -> Option<(Stamp, WaiterId)> {
        let listed = self.list.first().map(|id| (time_of(id), id));
        listed.into_iter().chain(self.tree.first().copied()).min()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = WaiterId> {
        self.list.iter(&self.links).chain(self.tree.iter().map(|&(_, id)| id))
    }
}
