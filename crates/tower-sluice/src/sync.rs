//! The locks and atomics that the layers share state with.

use std::sync::{Mutex as RawMutex, PoisonError};
pub(crate) use std::sync::{
    MutexGuard,
    atomic::{AtomicU64, AtomicUsize, Ordering},
};

/// A mutex that outlives panics, so that one in a user's algorithm can't stop all traffic.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(RawMutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(RawMutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
