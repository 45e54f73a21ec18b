//! The changes that the store lacks.

use std::time::Duration;

use crate::warmup::model::Change;

/// Changes of one kind are added up, so it stays short however long the store is down.
#[derive(Debug, Default)]
pub(super) struct Journal {
    /// Each has its time.
    pub(super) entries: Vec<(Duration, Change)>,
    /// Nothing is added to this many of the first entries.
    sealed: usize,
}

impl Journal {
    #[inline]
    pub(super) fn add(&mut self, at: Duration, change: Change) {
        if !self.entries[self.sealed..].iter_mut().any(|(_, earlier)| earlier.absorb(change)) {
            self.entries.push((at, change));
        }
    }

    /// Keeps what follows apart, so that a replay reaches the same verdicts in the same stages.
    pub(super) fn seal(&mut self) {
        self.sealed = self.entries.len();
    }

    pub(super) fn append(&mut self, later: Self) {
        let (sealed, open) = later.entries.split_at(later.sealed);
        if !sealed.is_empty() {
            self.entries.extend_from_slice(sealed);
            self.seal();
        }
        open.iter().for_each(|&(at, change)| self.add(at, change));
    }

    pub(super) fn has(&self, is_of_kind: impl Fn(Change) -> bool) -> bool {
        self.entries.iter().any(|&(_, change)| is_of_kind(change))
    }

    pub(super) fn drop_credits(&mut self) {
        let is_kept = |(_, change): &(Duration, Change)| !change.is_credit();
        self.sealed = self.entries[..self.sealed].iter().filter(|it| is_kept(it)).count();
        self.entries.retain(is_kept);
    }
}
