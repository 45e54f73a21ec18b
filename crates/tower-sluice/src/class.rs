//! Whose request it is, and how urgent: what decides its place in a queue.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    num::NonZeroU64,
    sync::LazyLock,
};

use crate::{
    cost::Cost,
    error::{InvalidSetting, require},
};

/// How urgent a request is. While any of a higher priority waits, none of a lower one gets a turn.
///
/// A higher priority compares as greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Work that can wait for spare capacity, such as a backfill.
    Low,
    /// The priority of a request that is given none.
    #[default]
    Normal,
    /// Work that somebody is waiting for.
    High,
    /// Work that must go before all other.
    Critical,
}

/// Writes a table that is indexed by priority as a map from their names.
#[cfg(feature = "serde")]
pub(crate) fn by_priority<S: serde::Serializer>(
    counts: &[usize; Priority::ALL.len()],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(Priority::ALL.map(Priority::as_str).into_iter().zip(counts))
}

impl Priority {
    /// In the order of the discriminants, which index tables.
    pub(crate) const ALL: [Self; 4] = [Self::Low, Self::Normal, Self::High, Self::Critical];

    /// The value of the `sluice_priority` label in metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Normal => "normal",
            Self::High => "high",
            Self::Critical => "critical",
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The hash of a tenant's name, so that queues keep no text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TenantId(NonZeroU64);

impl TenantId {
    /// The hash is keyed at random, so nobody can pick a name that collides with another's.
    pub(crate) fn of(name: &str) -> Self {
        static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(NonZeroU64::new(KEYS.hash_one(name)).unwrap_or(NonZeroU64::MIN))
    }
}

/// A tenant's weight, kept as its inverse: the virtual time that one unit of cost takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Weight(u32);

impl Weight {
    pub(crate) const ONE: Self = Self(1 << 20);

    pub(crate) fn new(tenant: &str, weight: f64) -> Result<Self, InvalidSetting> {
        let is_valid = (0.001..=1_000.0).contains(&weight);
        let value = format_args!("{weight} for {tenant:?}");
        require(is_valid, "tenant_weights", value, "from 0.001 to 1,000")?;
        Ok(Self((f64::from(Self::ONE.0) / weight).round() as u32))
    }

    /// The virtual time that `cost` takes.
    pub(crate) fn time_for(self, cost: u128) -> u128 {
        cost.saturating_mul(self.0.into())
    }
}

/// A request's tenant and priority, each if it was given one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class {
    pub(crate) tenant: Option<TenantId>,
    pub(crate) weight: Weight,
    /// In a stack, the request's cost to the layer that names its tenant. Shares go by that.
    pub(crate) share_cost: Option<NonZeroU64>,
    pub(crate) priority: Option<Priority>,
}

impl Class {
    pub(crate) const NONE: Self =
        Self { tenant: None, weight: Weight::ONE, share_cost: None, priority: None };

    /// What a request that costs `cost` here counts against its tenant's share.
    #[inline]
    pub(crate) fn share_of(self, cost: Cost) -> u64 {
        self.share_cost.map_or(cost.total(), NonZeroU64::get)
    }

    #[inline]
    pub(crate) fn is_set(self) -> bool {
        self.tenant.is_some() || self.priority.is_some()
    }

    #[inline]
    pub(crate) fn priority(self) -> Priority {
        self.priority.unwrap_or_default()
    }

    /// Requests with no tenant count as one tenant.
    #[inline]
    pub(crate) fn tenant_hash(self) -> u64 {
        self.tenant.map_or(0, |tenant| tenant.0.get())
    }

    /// Takes from `other` what this doesn't have.
    #[inline]
    pub(crate) fn or(self, other: Self) -> Self {
        let named = if self.tenant.is_some() { self } else { other };
        Self { priority: self.priority.or(other.priority), ..named }
    }
}
