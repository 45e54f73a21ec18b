//! The lock-free way past a limiter, open while nobody waits.
//!
//! One word holds the in-flight count, the fresh promises and a closed flag, so that each step of
//! a request is one atomic operation. Only the holder of the limiter's lock opens or closes the
//! door. While it is closed, the only change made without the lock is [`Door::leave`], whose
//! caller sees the flag and then takes the lock: no freed slot goes unnoticed.

use crate::sync::{
    AtomicU64, AtomicUsize,
    Ordering::{AcqRel, Acquire, Release},
};

/// The highest concurrency limit: the promises of a whole limit must fit in their field.
pub(crate) const MAX_LIMIT: usize = 1_000_000;

const IN_FLIGHT: u64 = 1;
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
    fn in_flight(self) -> usize {
        (self.0 % PROMISE) as usize
    }

    fn promised(self) -> usize {
        (self.0 % CLOSED / PROMISE) as usize
    }

    fn is_closed(self) -> bool {
        self.0 & CLOSED != 0
    }

    fn epoch(self) -> Promise {
        Promise(self.0 & !(EPOCH - 1))
    }

    fn honours(self, promise: Promise) -> bool {
        self.epoch() == promise && self.promised() > 0
    }
}

#[derive(Debug)]
pub(crate) struct Door {
    word: AtomicU64,
    limit: AtomicUsize,
}

impl Door {
    pub(super) fn closed() -> Self {
        Self { word: AtomicU64::new(CLOSED), limit: AtomicUsize::new(0) }
    }

    #[inline]
    pub(super) fn try_enter(&self) -> bool {
        self.if_open(IN_FLIGHT, |word| self.has_room(word)).is_some()
    }

    #[inline]
    pub(super) fn try_promise(&self) -> Option<Promise> {
        self.if_open(PROMISE, |word| self.has_room(word)).map(Word::epoch)
    }

    #[inline]
    pub(super) fn try_redeem(&self, promise: Promise) -> bool {
        self.if_open(IN_FLIGHT.wrapping_sub(PROMISE), |word| word.honours(promise)).is_some()
    }

    /// Ends a request. Returns whether the door is closed, in which case the line must advance.
    #[inline]
    pub(crate) fn leave(&self) -> bool {
        Word(self.word.fetch_sub(IN_FLIGHT, AcqRel)).is_closed()
    }

    #[inline]
    pub(crate) fn in_flight(&self) -> usize {
        self.load().in_flight()
    }

    #[inline]
    pub(super) fn promised(&self) -> usize {
        self.load().promised()
    }

    #[inline]
    pub(super) fn is_fresh(&self, promise: Promise) -> bool {
        self.load().honours(promise)
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.load().is_closed()
    }

    pub(super) fn epoch(&self) -> Promise {
        self.load().epoch()
    }

    #[inline]
    fn load(&self) -> Word {
        Word(self.word.load(Acquire))
    }

    #[inline]
    fn has_room(&self, word: Word) -> bool {
        word.in_flight() + word.promised() < self.limit.load(Acquire)
    }

    #[inline]
    fn if_open(&self, delta: u64, allowed: impl Fn(Word) -> bool) -> Option<Word> {
        let add = |bits: u64| {
            (!Word(bits).is_closed() && allowed(Word(bits))).then(|| bits.wrapping_add(delta))
        };
        self.word.fetch_update(AcqRel, Acquire, add).ok().map(Word)
    }
}

/// These need the limiter's lock, and all but the first two a closed door.
impl Door {
    #[inline]
    pub(super) fn close(&self) {
        if !self.is_closed() {
            self.word.fetch_or(CLOSED, AcqRel);
        }
    }

    pub(super) fn open(&self, limit: usize) {
        self.limit.store(limit, Release);
        if self.is_closed() {
            self.word.fetch_and(!CLOSED, AcqRel);
        }
    }

    pub(crate) fn enter(&self) {
        self.word.fetch_add(IN_FLIGHT, AcqRel);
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
