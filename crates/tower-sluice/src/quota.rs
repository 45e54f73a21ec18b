//! What a provider says is left of a quota.

use std::time::Duration;

use crate::cost::Unit;

/// One quota, as a response announces it. A [classifier](crate::Classify::quotas) finds these, and
/// a bucket follows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Quota {
    /// What it counts.
    pub unit: Unit,
    /// How much it holds when it is full, if that is known. A provider's `limit` header says so, and
    /// a [`Rate`](crate::leaky_bucket::Rate::quota) that matches it has this as its `quota`.
    pub limit: Option<u64>,
    /// How much is left.
    pub remaining: u64,
    /// The time until it is full again.
    pub reset: Duration,
    /// Whether it refills steadily, and not all at once at the reset.
    pub refills: bool,
}

impl Quota {
    /// A quota that comes back all at once, after `reset`.
    pub fn window(unit: Unit, limit: Option<u64>, remaining: u64, reset: Duration) -> Self {
        Self { unit, limit, remaining, reset, refills: false }
    }

    /// A quota that refills steadily, and would be full after `reset` if nobody used it.
    pub fn refilling(unit: Unit, limit: u64, remaining: u64, reset: Duration) -> Self {
        Self { unit, limit: Some(limit), remaining, reset, refills: true }
    }

    pub(crate) fn is_consistent(self) -> bool {
        self.limit.is_none_or(|limit| limit >= self.remaining.max(1))
    }
}
