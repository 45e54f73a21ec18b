//! A rate.

use std::time::Duration;

use crate::{InvalidSetting, clock::LONGEST_SPAN, cost::Unit, error::require};

/// So much per period: one of a bucket's limits.
///
/// It may be up to 1,000,000,000 a second, and the period up to 100 years.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::{LeakyBucketLayer, leaky_bucket::Rate};
///
/// let bucket = LeakyBucketLayer::builder()
///     .and_rate(Rate::new(10, Duration::from_secs(1)))
///     .and_rate(Rate::new(5_000, Duration::from_secs(3_600)).with_burst(500))
///     .build()?;
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
///
/// # As text
///
/// A rate prints and parses in the syntax of config files, in upper or lower case.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::leaky_bucket::Rate;
///
/// let rate: Rate = "500 requests per minute, burst 20".parse()?;
/// assert_eq!(rate, Rate::requests(500, Duration::from_secs(60)).with_burst(20));
/// assert_eq!(rate.to_string(), "500 requests/min burst 20");
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
///
/// | Part | Examples |
/// |---|---|
/// | the quota | `100`, `1_000`, `0.5` |
/// | what it counts, optionally | `requests`, `input`, `output`; `tokens` or `units` for the whole cost |
/// | the period, after `/` or `per` | `s`, `minute`, `250ms`, `1h 30m` |
/// | the burst, optionally | `burst 20` |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Rate {
    quota: u64,
    period: Duration,
    unit: Unit,
    burst: Option<u64>,
    is_strict: bool,
}

impl Rate {
    /// `quota` units of cost per `period`. A request costs 1 unless the bucket has a `cost`.
    pub const fn new(quota: u64, period: Duration) -> Self {
        Self { quota, period, unit: Unit::Cost, burst: None, is_strict: false }
    }

    /// `quota` requests per `period`, whatever they cost.
    pub const fn requests(quota: u64, period: Duration) -> Self {
        Self::new(quota, period).counting(Unit::Requests)
    }

    /// `quota` units of the input part of a [`Cost`](crate::Cost) per `period`.
    pub const fn input(quota: u64, period: Duration) -> Self {
        Self::new(quota, period).counting(Unit::Input)
    }

    /// `quota` units of the output part of a [`Cost`](crate::Cost) per `period`.
    pub const fn output(quota: u64, period: Duration) -> Self {
        Self::new(quota, period).counting(Unit::Output)
    }

    /// Gives this rate a burst of its own, in place of [the bucket's](super::Builder::burst).
    #[must_use]
    pub const fn with_burst(self, burst: u64) -> Self {
        Self { burst: Some(burst), ..self }
    }

    /// How much is allowed per period.
    pub const fn quota(self) -> u64 {
        self.quota
    }

    /// The period.
    pub const fn period(self) -> Duration {
        self.period
    }

    /// What it counts.
    pub const fn unit(self) -> Unit {
        self.unit
    }

    /// Whether it counts requests, not their cost.
    pub const fn counts_requests(self) -> bool {
        matches!(self.unit, Unit::Requests)
    }

    /// How many units may leave at once after idling. It is 1 unless a burst was set.
    pub fn burst(self) -> u64 {
        self.burst.unwrap_or(1)
    }

    /// Whether it is held to [strict windows](super::Builder::strict_windows). A bucket sets that
    /// on the rates that it hands to its schedule.
    pub const fn is_strict(self) -> bool {
        self.is_strict
    }

    /// Checks that the rate is in the allowed range.
    ///
    /// # Errors
    ///
    /// If the quota or the burst is 0, the rate is above 1,000,000,000 a second, or the period or
    /// the time to earn the burst is over 100 years.
    pub fn validate(self) -> Result<(), InvalidSetting> {
        let Self { quota, period, .. } = self;
        let valid = quota >= 1 && u128::from(quota) <= period.as_nanos() && period <= LONGEST_SPAN;
        let allowed = "at least 1 per period, at most 1,000,000,000 a second, \
                       and over a period of at most 100 years";
        require(valid, "rate", format_args!("{quota} per {period:?}"), allowed)?;
        let valid = self.burst() >= 1 && self.time_for(self.burst()) <= LONGEST_SPAN;
        require(valid, "burst", self.burst(), "at least 1, and earned within 100 years")
    }

    pub(crate) const fn counting(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    pub(super) fn own_burst(self) -> Option<u64> {
        self.burst
    }

    /// This rate in a bucket with these settings.
    pub(super) fn under(self, burst: Option<u64>, is_strict: bool) -> Self {
        Self { burst: self.burst.or(burst), is_strict, ..self }
    }

    /// The most units that one request may have.
    pub(super) fn max_units(self) -> u64 {
        if self.is_strict { self.quota } else { self.quota.max(self.burst()) }
    }

    /// How long `units` take, rounded up.
    pub(super) fn time_for(self, units: u64) -> Duration {
        let nanos = (self.period.as_nanos() * u128::from(units)).div_ceil(self.quota.into());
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
