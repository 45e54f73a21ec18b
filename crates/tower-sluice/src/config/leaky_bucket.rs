//! The bucket's config.

use std::{collections::BTreeMap, time::Duration};

use super::{apply_common, apply_limiter, read::table, set};
use crate::{
    InvalidSetting,
    leaky_bucket::{Builder, Rate},
};

table! {
    /// Settings for a [`LeakyBucketLayer`](crate::LeakyBucketLayer). Each is the builder's method
    /// of the same name, except where it says otherwise.
    pub struct LeakyBucketConfig {
        /// The name in metrics and logs.
        pub name: String,
        /// More labels for the metrics.
        pub labels: BTreeMap<String, String>,
        /// The rate, such as `100/s`.
        pub rate: Rate,
        /// More rates, such as `["5000/h"]`.
        pub rates: Vec<Rate>,
        /// A rate that counts requests, whatever they cost.
        pub request_rate: Rate,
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

impl<M, C> Builder<M, C> {
    /// Applies what `config` sets. If it has any rate, its rates replace the builder's.
    pub fn config(mut self, config: &LeakyBucketConfig) -> Result<Self, InvalidSetting> {
        apply_common!(self, config);
        apply_limiter!(self, config);
        let by_request =
            config.request_rate.map(|rate| Rate::requests(rate.quota(), rate.period()));
        let more = config.rates.iter().flatten().copied();
        let rates: Vec<_> = config.rate.into_iter().chain(more).chain(by_request).collect();
        let settings = self.settings_mut();
        if !rates.is_empty() {
            settings.rates = rates;
        }
        settings.capacity = config.capacity.or(settings.capacity);
        settings.max_wait = config.max_wait.or(settings.max_wait);
        self = set(self, config.allowance, Self::allowance);
        Ok(set(self, config.max_pause, Self::max_pause))
    }
}
