//! The adaptive limit's config.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use super::{apply_limiter, assign, read::table, scalar::words, set};
use crate::{
    InvalidSetting,
    admission::{BuilderSettings, OverrideTable},
    concurrency::{Aimd, Auto, Bounds, Builder, Fixed, Given, Handle},
    error::require,
};

/// One of the built-in algorithms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AlgorithmKind {
    /// `auto`: [`Auto`].
    Auto,
    /// `aimd`: [`Aimd`].
    Aimd,
    /// `fixed`: [`Fixed`], at `concurrency`.
    Fixed,
}

words!(AlgorithmKind, "auto, aimd or fixed", {
    "auto" | "default" => Self::Auto,
    "aimd" => Self::Aimd,
    "fixed" => Self::Fixed,
});

table! {
    /// Settings for an [`AdaptiveConcurrencyLimitLayer`](crate::AdaptiveConcurrencyLimitLayer).
    pub struct AdaptiveConcurrencyLimitConfig {
        /// The name in metrics and logs.
        pub name: String,
        /// More labels for the metrics.
        pub labels: BTreeMap<String, String>,
        /// The algorithm. Setting one of an algorithm's own keys selects it too.
        pub algorithm: AlgorithmKind,
        /// For `fixed`: the limit.
        pub concurrency: usize,
        /// For `auto`: the longest pause that a response can cause.
        pub max_pause: Duration,
        /// For `auto`: the mean RTT to give up goodput for.
        pub target_rtt: Duration,
        /// For `aimd`: the share of the limit that a cut keeps.
        pub decrease_ratio: f64,
        /// For `aimd`: the weight of the newest window.
        pub ewma_alpha: f64,
        /// For `aimd`: how many standard deviations cause a cut.
        pub rtt_deviation_scale: f64,
        /// The limit to start at.
        pub initial_concurrency: usize,
        /// The lowest limit.
        pub min_concurrency: usize,
        /// The highest limit.
        pub max_concurrency_limit: usize,
        /// The lowest and highest limit of single keys, such as `2 to 8`, or `4` for exactly that.
        pub key_bounds: BTreeMap<String, RangeInclusive<usize>>,
        /// In queue mode: how many requests may wait.
        pub capacity: usize,
        /// In queue mode: the longest wait.
        pub max_wait: Duration,
        /// How long an unused slot may keep others waiting.
        pub grace: Duration,
        /// The most keys with a limit of their own.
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

impl AdaptiveConcurrencyLimitConfig {
    fn algorithm_kind(&self) -> Result<Option<AlgorithmKind>, InvalidSetting> {
        let own_keys = [
            ("concurrency", AlgorithmKind::Fixed, self.concurrency.is_some()),
            ("max_pause", AlgorithmKind::Auto, self.max_pause.is_some()),
            ("target_rtt", AlgorithmKind::Auto, self.target_rtt.is_some()),
            ("decrease_ratio", AlgorithmKind::Aimd, self.decrease_ratio.is_some()),
            ("ewma_alpha", AlgorithmKind::Aimd, self.ewma_alpha.is_some()),
            ("rtt_deviation_scale", AlgorithmKind::Aimd, self.rtt_deviation_scale.is_some()),
        ];
        let mut chosen = self.algorithm;
        for (key, kind, _) in own_keys.into_iter().filter(|(.., is_set)| *is_set) {
            let chosen = *chosen.get_or_insert(kind);
            let allowed = format_args!("left out when the algorithm is {chosen:?}");
            require(chosen == kind, key, format_args!("set"), allowed)?;
        }
        Ok(chosen)
    }

    fn apply_common_to<T>(&self, settings: &mut BuilderSettings<T, Bounds>) {
        apply_limiter!(settings, self);
        if let Some(table) = &self.key_bounds {
            let entries =
                table.iter().map(|(key, it)| (key, Bounds { min: *it.start(), max: *it.end() }));
            settings.overrides = Some(OverrideTable::from_iter(entries));
        }
    }

    fn apply_own_to(&self, given: &mut Given) -> Result<(), InvalidSetting> {
        match self.algorithm_kind()? {
            None => {}
            Some(AlgorithmKind::Auto) => {
                let auto = set(Auto::default(), self.max_pause, Auto::max_pause);
                given.configure_algorithm(set(auto, self.target_rtt, Auto::target_rtt));
            }
            Some(AlgorithmKind::Fixed) => {
                let missing = || {
                    InvalidSetting::new("concurrency", format_args!("missing"), "set for `fixed`")
                };
                given.configure_algorithm(Fixed::new(self.concurrency.ok_or_else(missing)?));
            }
            Some(AlgorithmKind::Aimd) => {
                let aimd = set(Aimd::default(), self.decrease_ratio, Aimd::decrease_ratio);
                let aimd = set(aimd, self.ewma_alpha, Aimd::ewma_alpha);
                given.configure_algorithm(set(
                    aimd,
                    self.rtt_deviation_scale,
                    Aimd::rtt_deviation_scale,
                ));
            }
        }
        if let Some(queue) = &mut given.queue {
            assign(&mut queue.capacity, self.capacity);
            assign(&mut queue.max_wait, self.max_wait);
        } else {
            let allowed = "left out in back-pressure mode, which refuses nothing";
            require(self.capacity.is_none(), "capacity", format_args!("set"), allowed)?;
            require(self.max_wait.is_none(), "max_wait", format_args!("set"), allowed)?;
        }
        given.initial = self.initial_concurrency.or(given.initial);
        given.min = self.min_concurrency.or(given.min);
        given.max = self.max_concurrency_limit.or(given.max);
        Ok(())
    }
}

impl<M, C, H> Builder<M, C, H> {
    /// Applies what `config` sets. For its `capacity` and `max_wait`, call
    /// [`queue`](Self::queue) first: the way to wait is part of the layer's type.
    ///
    /// # Errors
    ///
    /// Two of its settings don't go together, or one doesn't fit this builder. `build()` checks the rest.
    pub fn config(
        mut self,
        config: &AdaptiveConcurrencyLimitConfig,
    ) -> Result<Self, InvalidSetting> {
        config.apply_common_to(&mut self.settings);
        config.apply_own_to(&mut self.settings.own).map(|()| self)
    }
}

impl Handle {
    /// Applies what `config` sets to the running limit: all of it, or with an error none.
    ///
    /// What it leaves out stays as it is. Its `key_bounds` replace all that were set by name. An
    /// algorithm that differs from the running one takes over at the present limit.
    ///
    /// # Errors
    ///
    /// A setting is invalid, or differs from one that is fixed at `build()`: `name`, `labels`,
    /// `grace`, `max_keys`, `key_idle_timeout`, `label_keys` or `label_tenants`.
    pub fn apply(&self, config: &AdaptiveConcurrencyLimitConfig) -> Result<(), InvalidSetting> {
        self.limiters.rebuild(|settings| {
            config.apply_common_to(settings);
            let given = &mut settings.own.given;
            // Where the limit once started must not stand in the way of new bounds or a fixed limit.
            let min = config.min_concurrency.unwrap_or(1);
            let max = config.max_concurrency_limit.unwrap_or(usize::MAX);
            let initial = given.initial.filter(|_| config.concurrency.is_none());
            given.initial = initial.map(|initial| initial.max(min).min(max));
            config.apply_own_to(given)?;
            settings.own.refresh()
        })
    }
}
