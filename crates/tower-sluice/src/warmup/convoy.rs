//! Routing a flood with few looks at the clock.
//!
//! When the route of the next requests is all but certain, they follow as a convoy, with one atomic
//! operation each. They are never charged, so none goes dedicated while there is a cap.

use super::Backend;
use crate::sync::{
    AtomicUsize,
    Ordering::{AcqRel, Acquire, Release},
};

/// A flood can stop at any time, and then this many later requests follow a stale decision.
pub(super) const MAX_CONVOY: usize = 15;

const DEDICATED: usize = 1;
const PLACE: usize = 2;

#[derive(Debug, Default)]
pub(super) struct Convoy(AtomicUsize);

impl Convoy {
    /// Takes a place, if there is one left.
    #[inline]
    pub(super) fn join(&self) -> Option<Backend> {
        let word = self.0.fetch_update(AcqRel, Acquire, |word| word.checked_sub(PLACE)).ok()?;
        Some(if word & DEDICATED == 0 { Backend::Shared } else { Backend::Dedicated })
    }

    /// Needs the track's lock.
    pub(super) fn open(&self, backend: Backend, places: usize) {
        self.0.store(places * PLACE + usize::from(backend == Backend::Dedicated), Release);
    }

    /// Needs the track's lock. Returns the number of places that were not taken.
    pub(super) fn close(&self) -> usize {
        self.0.swap(0, AcqRel) / PLACE
    }
}
