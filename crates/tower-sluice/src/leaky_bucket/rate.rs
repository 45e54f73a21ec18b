//! A rate.

use std::time::Duration;

use crate::{InvalidSetting, clock::LONGEST_SPAN, error::require};

/// So much per period: one of a bucket's limits.
///
/// It may be up to 1,000,000,000 a second, and the period up to 100 years.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    quota: u64,
    period: Duration,
    counts_requests: bool,
}

impl Rate {
    /// `quota` units of cost per `period`. A request costs 1 unless the bucket has a `cost`.
    pub const fn new(quota: u64, period: Duration) -> Self {
        Self { quota, period, counts_requests: false }
    }

    /// `quota` requests per `period`, whatever they cost.
    pub const fn requests(quota: u64, period: Duration) -> Self {
        Self { quota, period, counts_requests: true }
    }

    /// How much is allowed per period.
    pub const fn quota(self) -> u64 {
        self.quota
    }

    /// The period.
    pub const fn period(self) -> Duration {
        self.period
    }

    /// Whether it counts requests, not their cost.
    pub const fn counts_requests(self) -> bool {
        self.counts_requests
    }

    /// Checks that the rate is in the allowed range.
    pub fn validate(self) -> Result<(), InvalidSetting> {
        let Self { quota, period, .. } = self;
        let valid = quota >= 1 && u128::from(quota) <= period.as_nanos() && period <= LONGEST_SPAN;
        let allowed = "at least 1 per period, at most 1,000,000,000 a second, \
                       and over a period of at most 100 years";
        require(valid, "rate", format_args!("{quota} per {period:?}"), allowed)
    }

    /// How long `units` take, rounded up.
    pub(super) fn time_for(self, units: usize) -> Duration {
        let nanos = (self.period.as_nanos() * units as u128).div_ceil(self.quota.into());
        u64::try_from(nanos).map_or(Duration::MAX, Duration::from_nanos)
    }

    /// How many whole units fit in `span`.
    pub(crate) fn units_in(self, span: Duration) -> usize {
        let units = span.as_nanos().saturating_mul(self.quota.into()) / self.period.as_nanos();
        usize::try_from(units).unwrap_or(usize::MAX)
    }
}

pub(super) fn validate_rates(rates: &[Rate]) -> Result<(), InvalidSetting> {
    if rates.is_empty() {
        return Err(InvalidSetting::new("rate", format_args!("missing"), "set"));
    }
    rates.iter().try_for_each(|rate| rate.validate())
}
