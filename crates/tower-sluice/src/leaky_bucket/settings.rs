//! A bucket's settings, and the limits that follow from them.

use std::{sync::Arc, time::Duration};

use super::{
    Rate,
    rate::validate_rates,
    source::{Feature, SlotSource},
};
use crate::{
    InvalidSetting,
    admission::{MaxCost, QueueLimits},
    cost::Unit,
    error::require,
};

/// The wait timeout when neither it nor the capacity is set, unless the period is longer.
const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(10);
const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(60);
/// The bound on a debt when none is set, unless two periods are longer.
const DEFAULT_MAX_DEBT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Settings {
    /// As they were given. See [`full_rates`](Self::full_rates).
    pub(crate) rates: Vec<Rate>,
    pub(crate) burst: Option<u64>,
    pub(crate) strict_windows: bool,
    pub(crate) capacity: Option<usize>,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) max_debt: Option<Duration>,
    pub(crate) allowance: Duration,
    pub(crate) max_pause: Option<Duration>,
    /// When a pause of all keys, made by hand, ends.
    pub(super) held_until: Duration,
    /// These are one key's settings, and it has rates of its own.
    pub(super) has_own_rates: bool,
    pub(super) has_costs: bool,
    pub(super) backpressure: bool,
    pub(super) source: Option<Arc<dyn SlotSource>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            rates: Vec::new(),
            burst: None,
            strict_windows: false,
            capacity: None,
            max_wait: None,
            max_debt: None,
            allowance: Duration::from_millis(3),
            max_pause: None,
            held_until: Duration::ZERO,
            has_own_rates: false,
            has_costs: false,
            backpressure: false,
            source: None,
        }
    }
}

impl Settings {
    /// The rates, with the bucket's burst and strictness filled in.
    pub(super) fn full_rates(&self) -> impl Iterator<Item = Rate> {
        self.rates.iter().map(|rate| rate.under(self.burst, self.strict_windows))
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidSetting> {
        validate_rates(&self.full_rates().collect::<Vec<_>>())?;
        for rate in self.full_rates() {
            let has_parts = matches!(rate.unit(), Unit::Input | Unit::Output);
            self.require_support(Feature::Burst, rate.burst() > 1)?;
            self.require_support(
                Feature::BurstWithSeveralRates,
                rate.burst() > 1 && self.rates.len() > 1,
            )?;
            self.require_support(Feature::StrictWindows, rate.is_strict())?;
            self.require_support(Feature::InputAndOutput, has_parts)?;
        }
        let allowance = self.allowance;
        require(allowance <= Duration::from_secs(1), "allowance", allowance, "at most 1 s")?;
        let unset = "unset in back-pressure mode, which refuses nothing";
        if let Some(capacity) = self.capacity {
            require(!self.backpressure, "capacity", capacity, unset)?;
            require(capacity >= 1, "capacity", capacity, "at least 1")?;
        }
        self.max_wait.map_or(Ok(()), |wait| require(!self.backpressure, "max_wait", wait, unset))
    }

    pub(super) fn require_support(
        &self,
        feature: Feature,
        is_used: bool,
    ) -> Result<(), InvalidSetting> {
        let (setting, what) = match feature {
            Feature::Burst => ("burst", "bursts"),
            Feature::BurstWithSeveralRates => ("burst", "bursts beside other rates"),
            Feature::StrictWindows => ("strict_windows", "strict windows"),
            Feature::InputAndOutput => ("rate", "rates of input or output"),
            Feature::RatesPerKey => ("rates_for", "rates per key"),
        };
        let valid = !is_used || self.source.as_ref().is_none_or(|source| source.supports(feature));
        let allowed = format_args!("one that the `slot_source` can honour, and it has no {what}");
        require(valid, setting, format_args!("set"), allowed)
    }

    /// The capacity and the wait timeout, each derived from the other if it is not set.
    pub(super) fn queue_limits(&self) -> Option<QueueLimits> {
        let longest_wait = |rate: Rate| {
            let periods = |count| Rate::new(1, rate.period()).time_for(count);
            match self.capacity.map(|places| places as u64) {
                None => rate.period().max(DEFAULT_MAX_WAIT),
                // A request may cost as much as a whole period's quota.
                Some(places) if self.has_costs && !rate.counts_requests() => periods(places),
                Some(places) if rate.is_strict() => periods(places.div_ceil(rate.quota())),
                Some(places) => rate.time_for(places),
            }
        };
        let max_wait = self.max_wait.or_else(|| self.full_rates().map(longest_wait).max())?;
        let leave_in_time = |rate: Rate| {
            let head_start = usize::try_from(rate.burst() - 1).unwrap_or(usize::MAX);
            rate.units_in(max_wait).max(1).saturating_add(head_start)
        };
        let capacity = self.capacity.or_else(|| self.full_rates().map(leave_in_time).min())?;
        (!self.backpressure).then_some(QueueLimits { capacity, max_wait })
    }

    pub(super) fn max_cost(&self) -> MaxCost {
        let of = |unit| {
            let rates = self.full_rates().filter(|rate| rate.unit() == unit);
            rates.map(Rate::max_units).min().unwrap_or(u64::MAX)
        };
        MaxCost { total: of(Unit::Cost), input: of(Unit::Input), output: of(Unit::Output) }
    }

    pub(super) fn max_pause(&self) -> Duration {
        self.max_pause.unwrap_or(DEFAULT_MAX_PAUSE)
    }

    /// The longest that a quota which resets after `reset` may hold a request back. One that is
    /// within our own period is what the user has told us to expect.
    pub(super) fn patience_for(&self, reset: Duration) -> Duration {
        let periods = self.rates.iter().map(|rate| rate.period() + Duration::from_secs(1));
        let expected = periods.max().filter(|&period| reset <= period);
        self.max_pause.unwrap_or(expected.unwrap_or_default().max(DEFAULT_MAX_PAUSE))
    }

    pub(super) fn max_debt(&self) -> Duration {
        let two_periods = self.rates.iter().map(|rate| 2 * rate.period());
        self.max_debt.unwrap_or_else(|| two_periods.fold(DEFAULT_MAX_DEBT, Duration::max))
    }
}
