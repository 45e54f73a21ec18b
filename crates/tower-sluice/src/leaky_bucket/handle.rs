//! Watching and changing a running bucket.

use std::{fmt::Display, sync::Arc, time::Duration};

use super::{Rate, policy::RatePolicy, settings::Settings};
use crate::{
    InvalidSetting, Observation, Priority,
    admission::{Limit, Limiter, Limiters, handle_methods},
    macros::debug_fields,
};

/// Watches and changes a bucket while traffic flows. Cheap to clone.
///
/// Changes apply to every key, and a capacity or `max_wait` that was derived is derived again.
/// Requests that already wait keep their place, and at least the time that they were given.
#[derive(Clone)]
pub struct Handle {
    pub(crate) limiters: Arc<Limiters<RatePolicy>>,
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
    /// Whether the builder's `adaptive_lifo` is on.
    pub adaptive_lifo: bool,
    /// What the limit would have done since it began to only observe. `None` while it is enforced.
    pub observed: Option<Observation>,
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

    /// Replaces all rates by `quota` per `period`. Those who wait drain at the new rate.
    pub fn set_rate(&self, quota: u64, period: Duration) -> Result<(), InvalidSetting> {
        self.set_rates([Rate::new(quota, period)])
    }

    /// Replaces all rates.
    pub fn set_rates(&self, rates: impl IntoIterator<Item = Rate>) -> Result<(), InvalidSetting> {
        let rates = rates.into_iter().collect();
        self.change(|settings| settings.rates = rates)
    }

    /// Changes the capacity. It is an error in back-pressure mode.
    pub fn set_capacity(&self, capacity: usize) -> Result<(), InvalidSetting> {
        self.change(|settings| settings.capacity = Some(capacity))
    }

    /// Changes the wait timeout. It is an error in back-pressure mode.
    pub fn set_max_wait(&self, max_wait: Duration) -> Result<(), InvalidSetting> {
        self.change(|settings| settings.max_wait = Some(max_wait))
    }

    /// Corrects the charge for a request that was sent with a cost of `estimated`.
    ///
    /// A higher cost delays the next requests. A lower one brings them forward, but never earns
    /// a burst.
    pub fn settle(&self, estimated: u64, actual: u64) {
        self.limiters.main().settle_cost(estimated, actual);
    }

    /// [`settle`](Self::settle), for a request with a key.
    pub fn settle_for(&self, key: impl Display, estimated: u64, actual: u64) {
        self.limiters.for_key(key).settle_cost(estimated, actual);
    }

    fn change(&self, change: impl FnOnce(&mut Settings)) -> Result<(), InvalidSetting> {
        self.limiters.reconfigure(|settings, _| {
            change(settings);
            settings.validate()
        })
    }
}

fn snapshot(limiter: &Limiter<RatePolicy>) -> Snapshot {
    let state = &mut *limiter.lock();
    let limits = state.current.rules.limits;
    Snapshot {
        rates: state.current.settings.rates.clone(),
        waiting: state.queue.waiting(),
        capacity: limits.map(|limits| limits.capacity),
        max_wait: limits.map(|limits| limits.max_wait),
        paused_for: state.queue.policy().paused_until().saturating_sub(state.queue.now()),
        adaptive_lifo: state.current.rules.options.adaptive_lifo,
        observed: state.queue.policy().observation(),
        waiting_by_priority: state.queue.waiting_by_priority(),
    }
}
