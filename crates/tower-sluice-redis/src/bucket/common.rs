//! What all the keys of a fleet's bucket have in common.

use std::{
    collections::HashSet,
    sync::{Mutex, MutexGuard, PoisonError, atomic::AtomicBool},
};

use tokio::runtime::Id;
use tower_sluice::leaky_bucket::Rate;

use super::terms::Terms;
use crate::Fleet;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) fleet: Fleet,
    pub(super) name: String,
    pub(super) revision: u64,
    pub(super) fallback: Option<Rate>,
}

/// What the schedules of all the keys share.
#[derive(Debug)]
pub(super) struct Common {
    pub(super) settings: Settings,
    pub(super) terms: Mutex<Terms>,
    /// The rates that this process was last given, which it may have left for the fleet's.
    pub(super) given: Mutex<Vec<Rate>>,
    /// The handle has changed the rates, and no lease has been granted under them yet.
    pub(super) is_unannounced: AtomicBool,
    pub(super) is_up: AtomicBool,
    /// While Redis is down, one key's task on each of these runtimes keeps trying, for all the keys
    /// that have no waiters.
    pub(super) probers: Mutex<HashSet<Id>>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
