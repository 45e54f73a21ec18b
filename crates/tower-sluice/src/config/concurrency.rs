//! The adaptive limit's config.

use std::{collections::BTreeMap, time::Duration};

use super::{apply_common, apply_limiter, read::table, scalar::words, set};
use crate::{
    InvalidSetting,
    concurrency::{Aimd, Auto, Builder, Fixed},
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
}

impl<M, C, H> Builder<M, C, H> {
    /// Applies what `config` sets. For its `capacity` and `max_wait`, call
    /// [`queue`](Self::queue) first: the way to wait is part of the layer's type.
    pub fn config(
        mut self,
        config: &AdaptiveConcurrencyLimitConfig,
    ) -> Result<Self, InvalidSetting> {
        apply_common!(self, config);
        apply_limiter!(self, config);
        self = match config.algorithm_kind()? {
            None => self,
            Some(AlgorithmKind::Auto) => {
                let auto = set(Auto::default(), config.max_pause, Auto::max_pause);
                self.algorithm(set(auto, config.target_rtt, Auto::target_rtt))
            }
            Some(AlgorithmKind::Fixed) => {
                let missing = || {
                    InvalidSetting::new("concurrency", format_args!("missing"), "set for `fixed`")
                };
                self.algorithm(Fixed::new(config.concurrency.ok_or_else(missing)?))
            }
            Some(AlgorithmKind::Aimd) => {
                let aimd = set(Aimd::default(), config.decrease_ratio, Aimd::decrease_ratio);
                let aimd = set(aimd, config.ewma_alpha, Aimd::ewma_alpha);
                self.algorithm(set(aimd, config.rtt_deviation_scale, Aimd::rtt_deviation_scale))
            }
        };
        if let Some(queue) = self.queue_mut() {
            queue.capacity = config.capacity.unwrap_or(queue.capacity);
            queue.max_wait = config.max_wait.unwrap_or(queue.max_wait);
        } else {
            let allowed = "left out in back-pressure mode, which refuses nothing";
            require(config.capacity.is_none(), "capacity", format_args!("set"), allowed)?;
            require(config.max_wait.is_none(), "max_wait", format_args!("set"), allowed)?;
        }
        self = set(self, config.initial_concurrency, Self::initial_concurrency);
        self = set(self, config.min_concurrency, Self::min_concurrency);
        Ok(set(self, config.max_concurrency_limit, Self::max_concurrency_limit))
    }
}
