//! One warm-up, as a store keeps it.

use std::{sync::Arc, time::Duration};

use crate::warmup::model::{Plan, Progress};

/// The stored state of one warm-up.
///
/// With the `serde` feature it can be serialized, in a versioned format that every later release
/// can read.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub(crate) id: u64,
    /// How many times it has been written. One that goes down shows that the store lost writes.
    pub(crate) writes: u64,
    pub(crate) plan: Arc<Plan>,
    pub(crate) progress: Progress,
    /// Units a second that all processes together are offered, as of `progress.now`.
    pub(crate) arrival_rate: f64,
}

impl Record {
    /// A random number that tells this version of the record from all others. It is below 2^53.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn new(plan: Arc<Plan>, now: Duration) -> Self {
        Self { id: 0, writes: 0, progress: Progress::new(&plan, now), plan, arrival_rate: 0.0 }
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.progress.is_blank(&self.plan)
    }
}
