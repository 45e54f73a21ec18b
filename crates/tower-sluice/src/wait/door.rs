//! The lock-free way past a limiter, open while nobody is held back.
//!
//! One word holds the places that are taken, the fresh promises and a closed flag, so that each
//! step of a request is one atomic operation. Only the holder of the limiter's lock opens or closes
//! the door. While it is closed, the only change made without the lock is [`Door::leave`], whose
//! caller sees the flag and then takes the lock: no freed slot goes unnoticed.
//!
//! There are always [`MAX_LIMIT`] places, and a lower limit takes some of them. The word then says
//! by itself whether there is room, so nobody can enter on a limit that has since been cut.

use crate::sync::{
    AtomicU64, AtomicUsize,
    Ordering::{AcqRel, Acquire, Relaxed},
};

/// The highest concurrency limit: the promises of a whole limit must fit in their field.
pub(crate) const MAX_LIMIT: usize = 1_000_000;

const PLACE: u64 = 1;
const PROMISE: u64 = 1 << 26;
const CLOSED: u64 = 1 << 46;
/// The top field, so that it wraps around without touching the others.
const EPOCH: u64 = 1 << 47;

/// A turn that `poll_ready` promised to a service, known only by the epoch in which it was made.
///
/// Epochs wrap around. A promise that is mistaken for a fresh one takes the place of a real one,
/// which then goes as a debt: the same result as for any lapsed promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Promise(u64);

impl Promise {
    pub(super) fn precedes(self, current: Self) -> bool {
        self.0.wrapping_add(EPOCH) == current.0
    }
}

#[derive(Clone, Copy)]
struct Word(u64);

impl Word {
    #[inline]
    fn taken(self) -> usize {
        (self.0 % PROMISE) as usize
    }

    #[inline]
    fn promised(self) -> usize {
        (self.0 % CLOSED / PROMISE) as usize
    }

    #[inline]
    fn has_room(self) -> bool {
        self.taken() + self.promised() < MAX_LIMIT
    }

    #[inline]
    fn is_closed(self) -> bool {
        self.0 & CLOSED != 0
    }

    #[inline]
    fn epoch(self) -> Promise {
        Promise(self.0 & !(EPOCH - 1))
    }

    #[inline]
    fn honours(self, promise: Promise) -> bool {
        self.epoch() == promise && self.promised() > 0
    }
}

#[derive(Debug)]
pub(crate) struct Door {
    word: AtomicU64,
    /// The places that the limit takes. It is used only under the limiter's lock.
    withheld: AtomicUsize,
}

impl Door {
    pub(super) fn closed() -> Self {
        Self { word: AtomicU64::new(CLOSED), withheld: AtomicUsize::new(0) }
    }

    #[inline]
    pub(super) fn try_enter(&self) -> bool {
        self.if_open(PLACE, Word::has_room).is_some()
    }

    #[inline]
    pub(super) fn try_promise(&self) -> Option<Promise> {
        self.if_open(PROMISE, Word::has_room).map(Word::epoch)
    }

    #[inline]
    pub(super) fn try_redeem(&self, promise: Promise) -> bool {
        self.if_open(PLACE.wrapping_sub(PROMISE), |word| word.honours(promise)).is_some()
    }

    /// Ends a request. Returns whether the door is closed, in which case the line must advance.
    #[inline]
    pub(crate) fn leave(&self) -> bool {
        Word(self.word.fetch_sub(PLACE, AcqRel)).is_closed()
    }

    #[inline]
    pub(super) fn is_fresh(&self, promise: Promise) -> bool {
        self.load().honours(promise)
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.load().is_closed()
    }

    #[inline]
    fn load(&self) -> Word {
        Word(self.word.load(Acquire))
    }

    #[inline]
    fn if_open(&self, delta: u64, allowed: impl Fn(Word) -> bool) -> Option<Word> {
        let add = |bits: u64| {
            (!Word(bits).is_closed() && allowed(Word(bits))).then(|| bits.wrapping_add(delta))
        };
        self.word.fetch_update(AcqRel, Acquire, add).ok().map(Word)
    }
}

/// These need the limiter's lock.
impl Door {
    #[inline]
    pub(crate) fn in_flight(&self) -> usize {
        self.load().taken() - self.withheld.load(Relaxed)
    }

    #[inline]
    pub(super) fn promised(&self) -> usize {
        self.load().promised()
    }

    pub(super) fn epoch(&self) -> Promise {
        self.load().epoch()
    }

    /// Returns whether it was open.
    #[inline]
    pub(super) fn close(&self) -> bool {
        let was_open = !self.is_closed();
        if was_open {
            self.word.fetch_or(CLOSED, AcqRel);
        }
        was_open
    }

    pub(super) fn open(&self, limit: usize) {
        let (before, withheld) = (self.withheld.load(Relaxed), MAX_LIMIT.saturating_sub(limit));
        let change = (withheld as u64).wrapping_sub(before as u64 + (self.load().0 & CLOSED));
        if change != 0 {
            self.withheld.store(withheld, Relaxed);
            self.word.fetch_add(change, AcqRel);
        }
    }
}

/// These need the lock and a closed door.
impl Door {
    pub(crate) fn enter(&self) {
        self.word.fetch_add(PLACE, AcqRel);
    }

    /// Counts and forgets those who entered, where requests never [`leave`](Self::leave).
    pub(super) fn take_entries(&self) -> usize {
        let entries = self.in_flight();
        self.word.fetch_sub(entries as u64 * PLACE, AcqRel);
        entries
    }

    pub(super) fn promise(&self) -> Promise {
        Word(self.word.fetch_add(PROMISE, AcqRel)).epoch()
    }

    pub(super) fn withdraw_promise(&self) {
        self.word.fetch_sub(PROMISE, AcqRel);
    }

    /// Starts an epoch, and returns the number of promises that are no longer fresh.
    pub(super) fn next_epoch(&self) -> usize {
        let promised = self.promised();
        self.word.fetch_add(EPOCH - promised as u64 * PROMISE, AcqRel);
        promised
    }
}
