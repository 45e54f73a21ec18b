//! A bucket's settings, and the queue limits that follow from them.

use std::{sync::Arc, time::Duration};

use super::{Rate, rate::validate_rates, source::SlotSource};
use crate::{InvalidSetting, admission::QueueLimits, error::require};

/// The wait timeout when neither it nor the capacity is set, unless the period is longer.
const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) rates: Vec<Rate>,
    pub(crate) capacity: Option<usize>,
    pub(crate) max_wait: Option<Duration>,
    pub(super) has_costs: bool,
    pub(super) backpressure: bool,
    pub(super) source: Option<Arc<dyn SlotSource>>,
    pub(super) allowance: Duration,
    pub(super) max_pause: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            rates: Vec::new(),
            capacity: None,
            max_wait: None,
            has_costs: false,
            backpressure: false,
            source: None,
            allowance: Duration::from_millis(3),
            max_pause: Duration::from_secs(60),
        }
    }
}

impl Settings {
    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        validate_rates(&self.rates)?;
        let allowance = self.allowance;
        require(allowance <= Duration::from_secs(1), "allowance", allowance, "at most 1 s")?;
        let unset = "unset in back-pressure mode, which refuses nothing";
        if let Some(capacity) = self.capacity {
            require(!self.backpressure, "capacity", capacity, unset)?;
            require(capacity >= 1, "capacity", capacity, "at least 1")?;
        }
        self.max_wait.map_or(Ok(()), |wait| require(!self.backpressure, "max_wait", wait, unset))
    }

    /// The capacity and the wait timeout, each derived from the other if it is not set.
    pub(super) fn queue_limits(&self) -> Option<QueueLimits> {
        let rates = || self.rates.iter().copied();
        let longest_wait = |rate: Rate| match self.capacity {
            None => rate.period().max(DEFAULT_MAX_WAIT),
            // A request may cost as much as a whole period's quota.
            Some(places) if self.has_costs && !rate.counts_requests() => {
                Rate::new(1, rate.period()).time_for(places)
            }
            Some(places) => rate.time_for(places),
        };
        let max_wait = self.max_wait.or_else(|| rates().map(longest_wait).max())?;
        let capacity =
            self.capacity.or_else(|| rates().map(|rate| rate.units_in(max_wait)).min())?;
        (!self.backpressure).then_some(QueueLimits { capacity: capacity.max(1), max_wait })
    }

    pub(super) fn max_cost(&self) -> u64 {
        let by_cost = self.rates.iter().filter(|rate| !rate.counts_requests());
        by_cost.map(|rate| rate.quota()).min().unwrap_or(u64::MAX)
    }
}
