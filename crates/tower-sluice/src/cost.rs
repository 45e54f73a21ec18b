//! What a request costs, and what a rate counts of that.

/// A request's cost in two parts, for an API that meters input and output apart.
///
/// A plain number converts to a cost that is all input.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::{Cost, LeakyBucketLayer, leaky_bucket::Rate};
///
/// let minute = Duration::from_secs(60);
/// let bucket = LeakyBucketLayer::builder()
///     .and_rate(Rate::input(40_000, minute))
///     .and_rate(Rate::output(8_000, minute))
///     .build()?;
/// let mut permit = bucket.acquire().costs(Cost::new(2_000, 1_024)).now()?;
/// permit.settle_costs(Cost::new(2_000, 310));
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cost {
    total: u64,
    output: u64,
}

impl Cost {
    /// That of a request of which nothing is read.
    pub(crate) const ONE: Self = Self::new(1, 0);

    /// The cost of what is sent, and of what comes back.
    pub const fn new(input: u64, output: u64) -> Self {
        Self { total: input.saturating_add(output), output }
    }

    /// The cost of what is sent.
    pub const fn input(self) -> u64 {
        self.total - self.output
    }

    /// The cost of what comes back.
    pub const fn output(self) -> u64 {
        self.output
    }

    /// Both parts together.
    pub const fn total(self) -> u64 {
        self.total
    }
}

impl From<u64> for Cost {
    #[inline]
    fn from(cost: u64) -> Self {
        Self::new(cost, 0)
    }
}

/// What a rate or a quota counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Unit {
    /// Requests, whatever they cost.
    Requests,
    /// Their whole cost.
    Cost,
    /// The input part of their [`Cost`].
    Input,
    /// The output part.
    Output,
}

impl Unit {
    /// How many units one request of `cost` is.
    #[inline(always)]
    pub(crate) fn of(self, cost: Cost) -> u64 {
        match self {
            Self::Requests => 1,
            Self::Cost => cost.total(),
            Self::Input => cost.input(),
            Self::Output => cost.output(),
        }
    }
}
