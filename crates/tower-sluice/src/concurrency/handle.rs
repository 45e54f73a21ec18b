//! Watching and changing a running limit.

use std::{fmt::Display, ops::RangeInclusive, sync::Arc, time::Duration};

use super::{Evidence, Reason, control::Bounds, policy::ConcurrencyPolicy};
use crate::{
    InvalidSetting, Observation, Priority,
    admission::{Limit, Limiter, Limiters, QueueLimits, handle_methods},
    macros::debug_fields,
};

/// Watches and changes an adaptive limit while traffic flows. Cheap to clone.
///
/// A method that ends in `_for` is for one key, and the others are for all. A method that
/// returns an error has changed nothing.
///
/// ```
/// use tower_sluice::AdaptiveConcurrencyLimitLayer;
///
/// let limit = AdaptiveConcurrencyLimitLayer::builder().initial_concurrency(50).build()?;
/// let handle = limit.handle();
///
/// handle.set_bounds(2, 8)?;
/// let snapshot = handle.snapshot();
/// assert_eq!((snapshot.limit, snapshot.in_flight), (8, 0));
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
#[derive(Clone)]
pub struct Handle {
    pub(crate) limiters: Arc<Limiters<ConcurrencyPolicy>>,
}

debug_fields!(Handle { name: |it| it.limiters.name() });

/// The state of an adaptive limit at one moment.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// How many requests may be in flight.
    pub limit: usize,
    /// The lowest and the highest that the limit may be.
    pub bounds: RangeInclusive<usize>,
    /// How many are in flight.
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
    /// Whether the builder's `adaptive_lifo` is on.
    pub adaptive_lifo: bool,
    /// What the limit would have done since it began to only observe. `None` while it is enforced.
    pub observed: Option<Observation>,
    #[cfg_attr(feature = "serde", serde(serialize_with = "crate::class::by_priority"))]
    waiting_by_priority: [usize; Priority::ALL.len()],
}

impl Snapshot {
    /// How many of the requests that wait have `priority`.
    pub fn waiting_with(&self, priority: Priority) -> usize {
        self.waiting_by_priority[priority as usize]
    }
}

impl Handle {
    handle_methods!(snapshot);

    /// Changes `min_concurrency` and `max_concurrency_limit`, and moves the limit inside them.
    /// Keys that have their own bounds keep those.
    ///
    /// # Errors
    ///
    /// Unless `1 <= min <= max <= 1_000_000`.
    pub fn set_bounds(&self, min: usize, max: usize) -> Result<(), InvalidSetting> {
        self.limiters.reconfigure(|draft| {
            draft.settings.set_bounds(Bounds::new(min, max)?);
            Ok(())
        })
    }

    /// Gives one key its own bounds. They stay until they are cleared, even if the key is evicted.
    ///
    /// # Errors
    ///
    /// As for [`set_bounds`](Self::set_bounds).
    pub fn set_bounds_for(
        &self,
        key: impl Display,
        min: usize,
        max: usize,
    ) -> Result<(), InvalidSetting> {
        self.limiters.set_override(key, Some(Bounds { min, max }))
    }

    /// Takes away what [`set_bounds_for`](Self::set_bounds_for) or a config gave a key.
    pub fn clear_bounds_for(&self, key: impl Display) {
        let result = self.limiters.set_override(key, None);
        debug_assert!(result.is_ok(), "the settings were valid before");
    }

    /// Changes the queue's capacity and wait timeout.
    ///
    /// Requests that already wait keep their place, and at least the time that they were given.
    ///
    /// # Errors
    ///
    /// In back-pressure mode.
    pub fn set_queue(&self, capacity: usize, max_wait: Duration) -> Result<(), InvalidSetting> {
        self.limiters.reconfigure(|draft| {
            let queue = draft.settings.given.queue.as_mut().ok_or_else(|| {
                InvalidSetting::new("queue", (capacity, max_wait), "unset in back-pressure mode")
            })?;
            *queue = QueueLimits { capacity, max_wait };
            Ok(())
        })
    }
}

fn snapshot(limiter: &Limiter<ConcurrencyPolicy>) -> Snapshot {
    let state = &mut *limiter.lock();
    let (queue, adaptive_lifo) = (&mut state.queue, state.current.rules.options.adaptive_lifo);
    let (now, waiting) = (queue.now(), queue.waiting());
    let (observed, waiting_by_priority) =
        (queue.policy().observation(), queue.waiting_by_priority());
    let ConcurrencyPolicy { control, in_flight, .. } = queue.policy();
    Snapshot {
        limit: control.limit(),
        bounds: control.min_limit()..=control.max_limit(),
        in_flight: *in_flight,
        waiting,
        reason: control.reason,
        evidence: control.evidence,
        spacing: control.spacing(),
        paused_for: control.paused_until.saturating_sub(now),
        adaptive_lifo,
        observed,
        waiting_by_priority,
    }
}
