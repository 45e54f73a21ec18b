//! Watching and changing a running bucket.

use std::{fmt::Display, sync::Arc, time::Duration};

use super::{Rate, policy::RatePolicy, schedule::Correction, settings::Settings};
use crate::{
    Cost, InvalidSetting, Observation, Priority, Quota,
    admission::{Limit, Limiter, Limiters, handle_methods},
    clock::LONGEST_SPAN,
    macros::debug_fields,
};

/// Watches and changes a bucket while traffic flows. Cheap to clone.
///
/// A method that ends in `_for` is for one key, and the others are for all. A capacity or
/// `max_wait` that was derived is derived again.
/// Requests that already wait keep their place, and at least the time that they were given.
/// A method that returns an error has changed nothing.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::{LeakyBucketLayer, leaky_bucket::Rate};
///
/// let second = Duration::from_secs(1);
/// let bucket = LeakyBucketLayer::builder().rate(10, second).build()?;
/// let handle = bucket.handle();
///
/// handle.set_rate(50, second)?;
/// assert_eq!(handle.snapshot().rates, [Rate::new(50, second)]);
///
/// handle.pause(60 * second);
/// assert!(bucket.acquire().now().is_err());
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
#[derive(Clone)]
pub struct Handle {
    pub(crate) limiters: Arc<Limiters<RatePolicy>>,
}

debug_fields!(Handle { name: |it| it.limiters.name() });

/// The state of a bucket at one moment.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The rates, as they were given for the bucket or the key.
    pub rates: Vec<Rate>,
    /// The burst of those rates that have none of their own.
    pub burst: u64,
    /// Whether the builder's `strict_windows` is on.
    pub strict_windows: bool,
    /// The bound on a debt, set or derived.
    pub max_debt: Duration,
    /// The quotas that the bucket follows, as they were last announced.
    pub quotas: Vec<Quota>,
    /// How many requests wait.
    pub waiting: usize,
    /// The capacity, set or derived. `None` in back-pressure mode.
    pub capacity: Option<usize>,
    /// The wait timeout, set or derived. `None` in back-pressure mode.
    pub max_wait: Option<Duration>,
    /// What is left of a pause that the backend asked for, or that was made by hand.
    pub paused_for: Duration,
    /// Whether the builder's `adaptive_lifo` is on.
    pub adaptive_lifo: bool,
    /// What the limit would have done since it began to only observe. `None` while it is enforced.
    pub observed: Option<Observation>,
    #[cfg_attr(feature = "serde", serde(serialize_with = "crate::class::by_priority"))]
    waiting_by_priority: [usize; Priority::ALL.len()],
}

impl Snapshot {
    /// How many of the requests that wait have `priority`.
    pub fn waiting_with(&self, priority: Priority) -> usize {
        self.waiting_by_priority[priority as usize]
    }
}

impl Handle {
    handle_methods!(snapshot);

    /// Replaces all rates by `quota` per `period`. Those who wait drain at the new rate.
    ///
    /// A rate that was added with `and_rate` is dropped too. Use [`set_rates`](Self::set_rates) to keep it.
    ///
    /// # Errors
    ///
    /// If the rate is [invalid](Rate::validate).
    pub fn set_rate(&self, quota: u64, period: Duration) -> Result<(), InvalidSetting> {
        self.set_rates([Rate::new(quota, period)])
    }

    /// Replaces all rates. Keys that have their own keep those.
    ///
    /// # Errors
    ///
    /// If there is no rate, or one is [invalid](Rate::validate) or not supported by the slot source.
    pub fn set_rates(&self, rates: impl IntoIterator<Item = Rate>) -> Result<(), InvalidSetting> {
        let rates = rates.into_iter().collect();
        self.change(|settings| settings.rates = rates)
    }

    /// Gives one key its own rates. They stay until they are cleared, even if the key is evicted.
    ///
    /// # Errors
    ///
    /// As for [`set_rates`](Self::set_rates), and if the slot source doesn't support rates per key.
    pub fn set_rates_for(
        &self,
        key: impl Display,
        rates: impl IntoIterator<Item = Rate>,
    ) -> Result<(), InvalidSetting> {
        self.limiters.set_override(key, Some(rates.into_iter().collect()))
    }

    /// Takes away what [`set_rates_for`](Self::set_rates_for) or a config gave a key.
    pub fn clear_rates_for(&self, key: impl Display) {
        let result = self.limiters.set_override(key, None);
        debug_assert!(result.is_ok(), "the settings were valid before");
    }

    /// Changes the burst of those rates that have none of their own.
    ///
    /// # Errors
    ///
    /// If `burst` is 0 or takes over 100 years to earn, or the slot source doesn't support bursts.
    pub fn set_burst(&self, burst: u64) -> Result<(), InvalidSetting> {
        self.change(|settings| settings.burst = Some(burst))
    }

    /// Lets nothing leave for `duration`, under any key. It replaces an earlier pause by this method.
    ///
    /// Queue mode refuses those whose wait is then too long. In a fleet, it holds this process only.
    /// A service in back-pressure mode that was ready before still makes that one call.
    pub fn pause(&self, duration: Duration) {
        let until = self.time_after(duration);
        let result = self.change(|settings| settings.held_until = until);
        debug_assert!(result.is_ok(), "the settings were valid before");
    }

    /// Ends a [`pause`](Self::pause). Those of single keys, and those that the backend asked for, stay.
    pub fn resume(&self) {
        self.pause(Duration::ZERO);
    }

    /// [`pause`](Self::pause), for one key. It gets a bucket of its own, even past `max_keys`.
    pub fn pause_for(&self, key: impl Display, duration: Duration) {
        let until = self.time_after(duration);
        self.limiters.own_limiter(key).lock().queue.policy().hold_key_until(until);
    }

    /// Ends a [`pause_for`](Self::pause_for).
    pub fn resume_for(&self, key: impl Display) {
        if let Some(limiter) = self.limiters.find(key) {
            limiter.lock().queue.policy().hold_key_until(Duration::ZERO);
        }
    }

    /// Changes the capacity.
    ///
    /// # Errors
    ///
    /// If `capacity` is 0, and in back-pressure mode.
    pub fn set_capacity(&self, capacity: usize) -> Result<(), InvalidSetting> {
        self.change(|settings| settings.capacity = Some(capacity))
    }

    /// Changes the wait timeout.
    ///
    /// # Errors
    ///
    /// In back-pressure mode.
    pub fn set_max_wait(&self, max_wait: Duration) -> Result<(), InvalidSetting> {
        self.change(|settings| settings.max_wait = Some(max_wait))
    }

    /// Corrects the charge for a request that was sent with a cost of `estimated`.
    ///
    /// A higher cost delays the next requests, by up to [`max_debt`](super::Builder::max_debt). What a
    /// lower one gives back goes to those who wait, evenly.
    pub fn settle(&self, estimated: u64, actual: u64) {
        self.settle_costs(estimated.into(), actual.into());
    }

    /// [`settle`](Self::settle), for a request with a key.
    pub fn settle_for(&self, key: impl Display, estimated: u64, actual: u64) {
        self.settle_costs_for(key, estimated.into(), actual.into());
    }

    /// [`settle`](Self::settle), with input and output apart.
    pub fn settle_costs(&self, estimated: Cost, actual: Cost) {
        self.limiters.main().correct(Correction::new(estimated, actual));
    }

    /// [`settle_costs`](Self::settle_costs), for a request with a key.
    pub fn settle_costs_for(&self, key: impl Display, estimated: Cost, actual: Cost) {
        self.limiters.for_key(key).correct(Correction::new(estimated, actual));
    }

    /// Forgets all that has been charged, as after a wrong `settle`. The bucket is then as if it had
    /// been idle, with its burst and its strict windows free. Pauses stay.
    pub fn clear_debt(&self) {
        self.limiters.all().for_each(|limiter| clear_debt(&limiter));
    }

    /// [`clear_debt`](Self::clear_debt), for one key.
    pub fn clear_debt_for(&self, key: impl Display) {
        self.limiters.find(key).iter().for_each(|limiter| clear_debt(limiter));
    }

    fn time_after(&self, duration: Duration) -> Duration {
        self.limiters.main().clock().now() + duration.min(LONGEST_SPAN)
    }

    fn change(&self, change: impl FnOnce(&mut Settings)) -> Result<(), InvalidSetting> {
        self.limiters.reconfigure(|draft| {
            change(&mut draft.settings);
            draft.settings.validate()
        })
    }
}

fn clear_debt(limiter: &Limiter<RatePolicy>) {
    let state = &mut *limiter.lock();
    let now = state.queue.now();
    state.queue.policy().clear_debt(now, &state.current.settings);
}

fn snapshot(limiter: &Limiter<RatePolicy>) -> Snapshot {
    let state = &mut *limiter.lock();
    let (settings, limits) = (&state.current.settings, state.current.rules.limits);
    let paused_until = state.queue.policy().paused_until().max(state.queue.policy().held_until());
    Snapshot {
        rates: settings.rates.clone(),
        burst: settings.burst.unwrap_or(1),
        strict_windows: settings.strict_windows,
        max_debt: settings.max_debt(),
        quotas: state.queue.policy().quotas(),
        waiting: state.queue.waiting(),
        capacity: limits.map(|limits| limits.capacity),
        max_wait: limits.map(|limits| limits.max_wait),
        paused_for: paused_until.saturating_sub(state.queue.now()),
        adaptive_lifo: state.current.rules.options.adaptive_lifo,
        observed: state.queue.policy().observation(),
        waiting_by_priority: state.queue.waiting_by_priority(),
    }
}
