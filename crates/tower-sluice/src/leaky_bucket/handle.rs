//! Watching and changing a running bucket.

use std::{fmt::Display, sync::Arc, time::Duration};

use super::{
    Rate,
    gate::{BucketGate, Shape},
};
use crate::{
    InvalidSetting,
    macros::debug_fields,
    request::with_key,
    wait::{Limiter, Limiters},
};

/// Watches and changes a bucket while traffic flows. Cheap to clone.
///
/// Changes apply to every key, and a capacity or `max_wait` that was derived is derived again.
/// Requests that already wait keep their place, and at least the time that they were given.
#[derive(Clone)]
pub struct Handle {
    pub(super) limiters: Arc<Limiters<BucketGate>>,
}

debug_fields!(Handle {});

/// The state of a bucket at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The rates.
    pub rates: Vec<Rate>,
    /// How many requests wait.
    pub waiting: usize,
    /// The capacity, set or derived. `None` in back-pressure mode.
    pub capacity: Option<usize>,
    /// The wait timeout, set or derived. `None` in back-pressure mode.
    pub max_wait: Option<Duration>,
    /// What is left of a pause that the backend asked for.
    pub paused_for: Duration,
}

impl Handle {
    /// The state of the bucket. If requests have keys, use [`snapshot_for`](Self::snapshot_for).
    pub fn snapshot(&self) -> Snapshot {
        snapshot(self.limiters.main())
    }

    /// The state of one key's bucket, or `None` if the key is new or was evicted.
    pub fn snapshot_for(&self, key: impl Display) -> Option<Snapshot> {
        self.limiters.find(key).as_deref().map(snapshot)
    }

    /// How many keys have a bucket of their own.
    pub fn key_count(&self) -> usize {
        self.limiters.key_count()
    }

    /// Replaces all rates by `quota` per `period`. Those who wait drain at the new rate.
    pub fn set_rate(&self, quota: u64, period: Duration) -> Result<(), InvalidSetting> {
        self.set_rates([Rate::new(quota, period)])
    }

    /// Replaces all rates.
    pub fn set_rates(&self, rates: impl IntoIterator<Item = Rate>) -> Result<(), InvalidSetting> {
        let rates = rates.into_iter().collect();
        self.reshape(|shape| shape.rates = rates)
    }

    /// Changes the capacity. It is an error in back-pressure mode.
    pub fn set_capacity(&self, capacity: usize) -> Result<(), InvalidSetting> {
        self.reshape(|shape| shape.capacity = Some(capacity))
    }

    /// Changes the wait timeout. It is an error in back-pressure mode.
    pub fn set_max_wait(&self, max_wait: Duration) -> Result<(), InvalidSetting> {
        self.reshape(|shape| shape.max_wait = Some(max_wait))
    }

    /// Corrects the charge for a request that was sent with a cost of `estimated`.
    ///
    /// A higher cost delays the next requests. A lower one brings them forward, but never earns
    /// a burst.
    pub fn settle(&self, estimated: u64, actual: u64) {
        settle(self.limiters.main(), estimated, actual);
    }

    /// [`settle`](Self::settle), for a request with a key.
    pub fn settle_for(&self, key: impl Display, estimated: u64, actual: u64) {
        settle(&with_key(key, |key| self.limiters.for_key(key)), estimated, actual);
    }

    fn reshape(&self, change: impl FnOnce(&mut Shape)) -> Result<(), InvalidSetting> {
        self.limiters.reconfigure(|blueprint| {
            change(&mut blueprint.shape);
            blueprint.shape.validate()
        })
    }
}

fn settle(limiter: &Limiter<BucketGate>, estimated: u64, actual: u64) {
    limiter.update(|line| {
        let now = line.now();
        line.gate.schedule().settle(now, estimated, actual);
    });
}

fn snapshot(limiter: &Limiter<BucketGate>) -> Snapshot {
    limiter.update(|line| Snapshot {
        rates: line.gate.rates.clone(),
        waiting: line.waiting(),
        capacity: line.limits().map(|limits| limits.capacity),
        max_wait: line.limits().map(|limits| limits.max_wait),
        paused_for: line.gate.paused_until.saturating_sub(line.now()),
    })
}
