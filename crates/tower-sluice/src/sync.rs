//! The locks and atomics that the layers share state with. The models swap in loom's.

#[cfg(not(sluice_loom))]
use std::sync as primitives;
use std::sync::PoisonError;

#[cfg(sluice_loom)]
use loom::sync as primitives;
use primitives::Mutex as RawMutex;
pub(crate) use primitives::{
    MutexGuard,
    atomic::{AtomicBool, AtomicU64, Ordering},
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
