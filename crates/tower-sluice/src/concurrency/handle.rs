//! Watching and changing a running limit.

use std::{fmt::Display, sync::Arc, time::Duration};

use super::{Evidence, Reason, control::Bounds, gate::ConcurrencyGate};
use crate::{
    InvalidSetting,
    macros::debug_fields,
    wait::{Limiter, Limiters, QueueLimits},
};

/// Watches and changes an adaptive limit while traffic flows. Cheap to clone.
///
/// Changes apply to every key.
#[derive(Clone)]
pub struct Handle {
    pub(super) limiters: Arc<Limiters<ConcurrencyGate>>,
}

debug_fields!(Handle {});

/// The state of an adaptive limit at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Snapshot {
    /// How many requests may be in flight.
    pub limit: usize,
    /// How many are.
    pub in_flight: usize,
    /// How many wait for a slot.
    pub waiting: usize,
    /// Why the limit, the spacing or the pause last changed.
    pub reason: Reason,
    /// What [`Auto`](super::Auto) has seen that makes it hold requests back. `None` if it has no
    /// such grounds, and with any other algorithm.
    pub evidence: Option<Evidence>,
    /// The least time between two starts; zero unless the algorithm spaces requests.
    pub spacing: Duration,
    /// What is left of a pause that the backend asked for.
    pub paused_for: Duration,
}

impl Handle {
    /// The state of the limit. If requests have keys, use [`snapshot_for`](Self::snapshot_for).
    pub fn snapshot(&self) -> Snapshot {
        snapshot(self.limiters.main())
    }

    /// The state of one key's limit, or `None` if the key is new or was evicted.
    pub fn snapshot_for(&self, key: impl Display) -> Option<Snapshot> {
        self.limiters.find(key).as_deref().map(snapshot)
    }

    /// How many keys have a limit of their own.
    pub fn key_count(&self) -> usize {
        self.limiters.key_count()
    }

    /// Changes `min_concurrency` and `max_concurrency_limit`, and moves the limit inside them.
    pub fn set_bounds(&self, min: usize, max: usize) -> Result<(), InvalidSetting> {
        self.limiters.reconfigure(|blueprint| {
            blueprint.bounds = Bounds::new(min, max)?;
            Ok(())
        })
    }

    /// Changes the queue's capacity and wait timeout. It is an error in back-pressure mode.
    ///
    /// Requests that already wait keep their place, and at least the time that they were given.
    pub fn set_queue(&self, capacity: usize, max_wait: Duration) -> Result<(), InvalidSetting> {
        self.limiters.reconfigure(|blueprint| {
            let queue = blueprint.queue.as_mut().ok_or_else(|| {
                InvalidSetting::new("queue", (capacity, max_wait), "unset in back-pressure mode")
            })?;
            *queue = QueueLimits { capacity, max_wait };
            Ok(())
        })
    }
}

fn snapshot(limiter: &Limiter<ConcurrencyGate>) -> Snapshot {
    limiter.update(|line| {
        let control = &line.gate.control;
        Snapshot {
            limit: control.limit(),
            in_flight: limiter.door.in_flight(),
            waiting: line.waiting(),
            reason: control.reason,
            evidence: control.evidence,
            spacing: control.spacing(),
            paused_for: control.paused_until.saturating_sub(line.now()),
        }
    })
}
