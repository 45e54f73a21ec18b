//! Where a bucket gets its slots. Replace the source to share one rate between processes.
//!
//! The bucket keeps the queue, the timeouts and the metrics; a [`Schedule`] only says when the
//! next request may leave. Times count from the layer's `build()`, on tokio's clock.

use std::{task::Waker, time::Duration};

use tokio::time::Instant;

use super::Rate;
pub use super::{
    pacer::Pacer,
    schedule::{Correction, Schedule},
};
use crate::InvalidSetting;
pub use crate::admission::{Demand, NextSlot};

/// Makes the [`Schedule`] of a bucket, or of each of its keys. Closures implement it.
///
/// This one uses the usual pacer, and lets nothing leave in the first minute:
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::LeakyBucketLayer;
/// use tower_sluice::leaky_bucket::source::{Schedule, Setup};
///
/// fn after_a_minute(setup: Setup<'_>) -> Box<dyn Schedule> {
///     let mut pacer = setup.pacer();
///     pacer.pause(Duration::from_secs(60));
///     Box::new(pacer)
/// }
///
/// let builder = LeakyBucketLayer::builder().rate(10, Duration::from_secs(1));
/// let bucket = builder.slot_source(after_a_minute).build()?;
/// assert!(bucket.acquire().now().is_err());
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
pub trait SlotSource: Send + Sync + 'static {
    /// Makes one schedule. It may be called outside a runtime.
    fn open(&self, setup: Setup<'_>) -> Box<dyn Schedule>;

    /// Checks the source's settings, for `build()`.
    ///
    /// # Errors
    ///
    /// If one is out of its range. `build()` then fails with that error.
    fn validate(&self) -> Result<(), InvalidSetting> {
        Ok(())
    }

    /// Whether its schedules honour `feature`. If not, a bucket that is given it fails to build.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }
}

/// What a bucket can ask of a [`Schedule`], beyond even rates. A [`Pacer`] has them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// Rates with a [`burst`](Rate::burst) above 1.
    Burst,
    /// The same, beside other rates.
    BurstWithSeveralRates,
    /// Rates that are [strict](Rate::is_strict).
    StrictWindows,
    /// Rates that count [input](Rate::input) or [output](Rate::output).
    InputAndOutput,
    /// Keys whose rates differ.
    RatesPerKey,
}

impl<F> SlotSource for F
where
    F: Fn(Setup<'_>) -> Box<dyn Schedule> + Send + Sync + 'static,
{
    fn open(&self, setup: Setup<'_>) -> Box<dyn Schedule> {
        self(setup)
    }
}

/// What a [`SlotSource`] is told about the bucket.
#[derive(Debug)]
#[non_exhaustive]
pub struct Setup<'a> {
    /// The key that the schedule is for, if requests have keys.
    pub key: Option<&'a str>,
    /// The rates of the bucket or the key, already validated.
    pub rates: &'a [Rate],
    /// Whether those are the key's own.
    pub has_own_rates: bool,
    /// How late a release may be without restarting the schedule.
    pub allowance: Duration,
    /// The instant from which all times count.
    pub origin: Instant,
    /// Makes the bucket call [`Schedule::next_slot`] again, as it must when that would now answer
    /// with an earlier time. It takes the bucket's lock, so never use it from a schedule's methods.
    pub waker: Waker,
}

impl Setup<'_> {
    /// The in-process schedule that the bucket has by default.
    pub fn pacer(&self) -> Pacer {
        Pacer::unchecked(self.rates, self.allowance)
    }
}
