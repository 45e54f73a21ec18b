//! Routing a flood without the lock.
//!
//! When the route of the next requests is known, they follow as a convoy, with one atomic
//! operation each. They are not charged, so none goes dedicated while there is a cap.

use std::time::Duration;

use super::Backend;
use crate::{
    clock::Clock,
    sync::{
        AtomicU64,
        Ordering::{AcqRel, Acquire, Relaxed, Release},
    },
};

/// A convoy to shared reads no clock. If the flood stops, this many later requests still follow.
const MAX_TO_SHARED: u32 = 15;

const SHARED: u64 = 0;
const DEDICATED: u64 = 1;
const PLACE: u64 = 2;

#[derive(Debug, Default)]
pub(super) struct Convoy {
    word: AtomicU64,
    /// When a convoy to dedicated ends, since a cap can come back with time alone.
    ends_at_ms: AtomicU64,
}

/// A convoy that has been opened.
#[derive(Clone, Copy, Debug)]
pub(super) struct Opened {
    pub(super) backend: Backend,
    places: u32,
}

impl Convoy {
    /// Takes a place, if there is one.
    #[inline]
    pub(super) fn join(&self, clock: &Clock) -> Option<Backend> {
        match self.take(SHARED) {
            Ok(()) => Some(Backend::Shared),
            Err(word) if word & DEDICATED == SHARED => None,
            Err(_) => self.join_to_dedicated(clock),
        }
    }

    #[inline(never)]
    fn join_to_dedicated(&self, clock: &Clock) -> Option<Backend> {
        let is_current = (clock.now().as_millis() as u64) < self.ends_at_ms.load(Relaxed);
        (is_current && self.take(DEDICATED).is_ok()).then_some(Backend::Dedicated)
    }

    /// Returns the word if no convoy with room goes in this `direction`.
    #[inline]
    fn take(&self, direction: u64) -> Result<(), u64> {
        let take = |word: u64| word.checked_sub(PLACE).filter(|_| word & DEDICATED == direction);
        self.word.fetch_update(AcqRel, Acquire, take).map(drop)
    }
}

/// These need the track's lock.
impl Convoy {
    pub(super) fn open_to_shared(&self, places: u32) -> Opened {
        self.open(Backend::Shared, places.min(MAX_TO_SHARED))
    }

    pub(super) fn open_to_dedicated(&self, until: Duration) -> Opened {
        self.ends_at_ms.store(until.as_millis() as u64, Relaxed);
        self.open(Backend::Dedicated, u32::MAX)
    }

    /// Returns how many followed.
    pub(super) fn close(&self, opened: Opened) -> u32 {
        opened.places - (self.word.swap(0, AcqRel) / PLACE) as u32
    }

    fn open(&self, backend: Backend, places: u32) -> Opened {
        let word = u64::from(places) * PLACE + u64::from(backend == Backend::Dedicated);
        self.word.store(word, Release);
        Opened { backend, places }
    }
}
