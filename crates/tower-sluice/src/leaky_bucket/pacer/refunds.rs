//! Refunds that are kept for those who wait.
//!
//! A refund mostly comes after its request's slots have passed, so there is nothing left to shorten.
//! It is kept as credit, and each later request gets as much off as requests have lately been
//! refunded. They then leave as evenly as if their estimates had been right.

/// The usual refund is a mean over about this many requests.
const MEMORY_IN_REQUESTS: f64 = 4.0;
/// No one request, however large, counts for more in that mean.
const MAX_WEIGHT: f64 = 0.5;
/// The credit is at most this many usual estimates: enough to even out when answers come.
const MAX_CREDIT_IN_REQUESTS: f64 = 16.0;
/// Refunds that have yet to come count for this much at most, or a whole queue could seem to be due.
const MAX_HOPED_SHARE: f64 = 0.95;

#[derive(Clone, Debug, Default)]
pub(super) struct Refunds {
    credit: u64,
    /// The part of an estimate that usually comes back.
    share: f64,
    mean_estimate: f64,
    /// The estimate of the latest request to leave, and how much it has had off.
    running: Option<(u64, u64)>,
}

impl Refunds {
    pub(super) fn is_empty(&self) -> bool {
        self.mean_estimate == 0.0
    }

    /// What requests with these estimates are likely to pay.
    pub(super) fn likely_price(&self, units: u64) -> u64 {
        let hoped_for = self.credit.max((units as f64 * MAX_HOPED_SHARE) as u64);
        units - self.usual_refund(units).min(hoped_for)
    }

    /// What the latest request has paid, if its estimate was `units`.
    pub(super) fn latest_price(&self, units: u64) -> u64 {
        units.saturating_sub(self.running.map_or(0, |(_, discount)| discount))
    }

    /// What a request that leaves now pays.
    pub(super) fn pay(&mut self, units: u64) -> u64 {
        let discount = self.usual_refund(units).min(self.credit);
        self.credit -= discount;
        self.running = Some((units, discount));
        units - discount
    }

    pub(super) fn on_extra_charge(&mut self, units: u64) {
        self.running.iter_mut().for_each(|(cost, _)| *cost = cost.saturating_add(units));
    }

    /// Keeps a refund. Returns the part of it, up to `most`, that shortens the running slots.
    pub(super) fn keep(&mut self, estimated: u64, refund: u64, most: u64) -> u64 {
        let (size, share) = (estimated as f64, refund as f64 / estimated as f64);
        // A first refund that is in time to shorten its own slots doesn't show that others are late.
        let is_in_time =
            self.running.is_none_or(|(cost, _)| cost == estimated) && most >= refund / 2;
        let max_weight = if self.is_empty() && is_in_time { 0.0 } else { MAX_WEIGHT };
        let mean = if self.is_empty() { size } else { self.mean_estimate };
        self.mean_estimate = mean + (size - mean) / MEMORY_IN_REQUESTS;
        let weight = size / (MEMORY_IN_REQUESTS * self.mean_estimate);
        self.share += weight.min(max_weight) * (share - self.share);

        let mut at_once = refund.min(most);
        if let Some((cost, discount)) = &mut self.running {
            let deserved = (*cost as f64 * share).round() as u64;
            at_once = at_once.min(deserved.saturating_sub(*discount));
            *discount += at_once;
        }
        let max_credit = (MAX_CREDIT_IN_REQUESTS * self.mean_estimate) as u64;
        self.credit = self.credit.saturating_add(refund - at_once).min(max_credit);
        at_once
    }

    fn usual_refund(&self, units: u64) -> u64 {
        ((units as f64 * self.share).round() as u64).min(units)
    }
}
