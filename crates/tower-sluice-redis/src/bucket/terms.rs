//! A bucket's rates, and the revision that they have in the fleet.

use std::time::Duration;

use tower_sluice::leaky_bucket::{Rate, source::Demand};

/// Ten years, which keeps the script's microseconds exact.
pub(super) const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Terms {
    pub(super) revision: u64,
    pub(super) rates: Vec<Rate>,
}

impl Terms {
    pub(super) fn new(revision: u64, rates: &[Rate]) -> Self {
        // Only what Redis stores, so that a burst of 1 is no change of the rates.
        let stored = |rate: &Rate| match rate.counts_requests() {
            true => Rate::requests(rate.quota(), rate.period()),
            false => Rate::new(rate.quota(), rate.period()),
        };
        let mut rates: Vec<_> = rates.iter().map(stored).collect();
        rates.sort_by_key(|rate| (rate.counts_requests(), rate.period(), rate.quota()));
        Self { revision, rates }
    }

    /// The part of the timeline that `demand` occupies: as much as its slowest rate needs.
    pub(super) fn span_of(&self, demand: Demand) -> Duration {
        let nanos = self.rates.iter().map(|rate| {
            let units = if rate.counts_requests() { demand.requests } else { demand.cost };
            (rate.period().as_nanos() * u128::from(units)).div_ceil(rate.quota().into())
        });
        Duration::from_nanos(nanos.max().unwrap_or(0).min(LONGEST.as_nanos()) as u64)
    }

    /// Such as `cost:100/1000000000,requests:5/60000000000`, with the periods in nanoseconds.
    pub(super) fn encode_rates(&self) -> String {
        let encode = |rate: &Rate| {
            let kind = if rate.counts_requests() { "requests" } else { "cost" };
            format!("{kind}:{}/{}", rate.quota(), rate.period().as_nanos())
        };
        self.rates.iter().map(encode).collect::<Vec<_>>().join(",")
    }

    pub(super) fn decode(revision: u64, rates: &str) -> Option<Self> {
        let decode = |text: &str| {
            let (kind, rate) = text.split_once(':')?;
            let (quota, nanos) = rate.split_once('/')?;
            let (quota, period) = (quota.parse().ok()?, Duration::from_nanos(nanos.parse().ok()?));
            let rate = match kind {
                "requests" => Rate::requests(quota, period),
                "cost" => Rate::new(quota, period),
                _ => return None,
            };
            rate.validate().is_ok().then_some(rate)
        };
        Some(Self::new(revision, &rates.split(',').map(decode).collect::<Option<Vec<_>>>()?))
    }
}
