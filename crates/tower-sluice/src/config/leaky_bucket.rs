//! The bucket's config.

use std::{collections::BTreeMap, time::Duration};

use super::{apply_limiter, assign, read::table};
use crate::{
    InvalidSetting, Unit,
    admission::BuilderSettings,
    error::require_unchanged,
    leaky_bucket::{Builder, Handle, Rate, Settings},
};

table! {
    /// Settings for a [`LeakyBucketLayer`](crate::LeakyBucketLayer). Each is the builder's method
    /// of the same name, except where it says otherwise.
    pub struct LeakyBucketConfig {
        /// The name in metrics and logs.
        pub name: String,
        /// More labels for the metrics.
        pub labels: BTreeMap<String, String>,
        /// The rate, such as `100/s`, `100/s burst 20` or `8000 output/min`.
        pub rate: Rate,
        /// More rates, such as `["5000/h"]`.
        pub rates: Vec<Rate>,
        /// A rate that counts requests, whatever they cost.
        pub request_rate: Rate,
        /// The rates of single keys: one or a list, by the key's text.
        pub key_rates: BTreeMap<String, Vec<Rate>>,
        /// How many units may leave at once after idling.
        pub burst: u64,
        /// Whether no span of one period may hold more than the quota.
        pub strict_windows: bool,
        /// The longest that settled costs can hold up the next request.
        pub max_debt: Duration,
        /// How many requests the bucket holds.
        pub capacity: usize,
        /// The longest wait.
        pub max_wait: Duration,
        /// How late a release may be without restarting the schedule.
        pub allowance: Duration,
        /// How long an unused turn may keep others waiting.
        pub grace: Duration,
        /// The longest pause that a response can cause.
        pub max_pause: Duration,
        /// The most keys with a bucket of their own.
        pub max_keys: usize,
        /// How long an unused key is kept.
        pub key_idle_timeout: Duration,
        /// Whether keys are metric labels.
        pub label_keys: bool,
        /// The weights of tenants, by name.
        pub tenant_weights: BTreeMap<String, f64>,
        /// Whether tenants are metric labels.
        pub label_tenants: bool,
        /// In queue mode: whether a queue that stands serves its newest first.
        pub adaptive_lifo: bool,
        /// Whether the limit only shows what it would do.
        pub observe_only: bool,
    }
}

impl LeakyBucketConfig {
    fn apply_to(&self, settings: &mut BuilderSettings<Settings, Vec<Rate>>) {
        apply_limiter!(settings, self);
        if let Some(table) = &self.key_rates {
            settings.overrides = Some(table.clone().into_iter().collect());
        }
        let by_request = self.request_rate.map(|rate| rate.counting(Unit::Requests));
        let more = self.rates.iter().flatten().copied();
        let rates: Vec<_> = self.rate.into_iter().chain(more).chain(by_request).collect();
        let own = &mut settings.own;
        assign(&mut own.rates, Some(rates).filter(|rates| !rates.is_empty()));
        assign(&mut own.strict_windows, self.strict_windows);
        assign(&mut own.allowance, self.allowance);
        own.max_pause = self.max_pause.or(own.max_pause);
        own.burst = self.burst.or(own.burst);
        own.capacity = self.capacity.or(own.capacity);
        own.max_wait = self.max_wait.or(own.max_wait);
        own.max_debt = self.max_debt.or(own.max_debt);
    }
}

impl<M, C> Builder<M, C> {
    /// Applies what `config` sets. If it has any rate, its rates replace the builder's.
    ///
    /// # Errors
    ///
    /// Two of its settings don't go together, or one doesn't fit this builder. `build()` checks the rest.
    pub fn config(mut self, config: &LeakyBucketConfig) -> Result<Self, InvalidSetting> {
        config.apply_to(&mut self.settings);
        Ok(self)
    }
}

impl Handle {
    /// Applies what `config` sets to the running bucket: all of it, or with an error none.
    ///
    /// What it leaves out stays as it is. If it has any rate, its rates replace all the bucket's,
    /// and its `key_rates` replace all that were set by name.
    ///
    /// # Errors
    ///
    /// A setting is invalid, or differs from one that is fixed at `build()`: `name`, `labels`,
    /// `allowance`, `grace`, `max_keys`, `key_idle_timeout`, `label_keys` or `label_tenants`.
    pub fn apply(&self, config: &LeakyBucketConfig) -> Result<(), InvalidSetting> {
        self.limiters.rebuild(|settings| {
            let allowance = settings.own.allowance;
            config.apply_to(settings);
            require_unchanged("allowance", allowance, settings.own.allowance)?;
            settings.own.validate()
        })
    }
}
