//! The router's config.

use std::{collections::BTreeMap, time::Duration};

use serde::de::MapAccess;

use super::{
    apply_common,
    read::{Setting, table},
    scalar::{Scalar, normalize, percentage},
    set,
};
use crate::{
    InvalidSetting,
    error::require,
    warmup::{Builder, Controller, Gains, Health, Plan, Stage},
};

table! {
    /// Settings for a [`WarmupRoutingLayer`](crate::WarmupRoutingLayer).
    pub struct WarmupRoutingConfig {
        /// The name in metrics, in logs and in the store.
        pub name: String,
        /// More labels for the metrics.
        pub labels: BTreeMap<String, String>,
        /// The name of a preset, or a table.
        pub plan: Plan,
        /// The caps over all keys, written like a stage.
        pub overall_cap: Stage,
        /// For the paced controller: a firm limit on the caps an hour that it sends to catch up.
        pub max_catch_up: f64,
        /// Selects the classic controller: a table with any of `proportional`, `integral`,
        /// `derivative`, `bias` and `tick`.
        pub classic: Controller,
        /// A table with the settings of [`Health`].
        pub health: Health,
        /// Makes the coin repeatable.
        pub seed: u64,
        /// The most keys in memory.
        pub max_keys: usize,
        /// How long an unused key is kept.
        pub key_idle_timeout: Duration,
        /// Whether keys are metric labels.
        pub label_keys: bool,
    }
}

table! {
    struct ClassicTable {
        proportional: f64,
        integral: f64,
        derivative: f64,
        bias: f64,
        tick: Duration,
    }
}

impl Setting for Controller {
    const ALLOWED: &'static str = ClassicTable::ALLOWED;

    fn from_table<'de, A: MapAccess<'de>>(key: &str, table: A) -> Result<Self, A::Error> {
        let (table, classic) = (ClassicTable::from_table(key, table)?, Gains::CLASSIC);
        let gains = Gains::new(
            table.proportional.unwrap_or(classic.proportional),
            table.integral.unwrap_or(classic.integral),
            table.derivative.unwrap_or(classic.derivative),
            table.bias.unwrap_or(classic.bias),
        );
        Ok(Self::classic(gains, table.tick.unwrap_or(Duration::from_millis(50))))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Share(f64);

impl Scalar for Share {
    const ALLOWED: &'static str = "a share, such as 0.05 or 5%";

    fn parse(text: &str) -> Option<Self> {
        percentage(text).map(|percent| percent / 100.0).or_else(|| f64::parse(text)).map(Self)
    }
}

/// How many times worse dedicated may be. Infinity turns the check off.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Ratio(f64);

impl Scalar for Ratio {
    const ALLOWED: &'static str = "a number above 1, such as 1.25, or inf for no check";

    fn parse(text: &str) -> Option<Self> {
        match normalize(text).as_str() {
            "inf" | "infinity" => Some(Self(f64::INFINITY)),
            _ => f64::parse(text).map(Self),
        }
    }
}

table! {
    struct HealthTable {
        max_failure_share: Share,
        max_bounce_share: Share,
        max_complaint_share: Share,
        rest: Duration,
        step_back_after: Duration,
        judge_against_shared: bool,
        max_failure_ratio: Ratio,
        max_latency_ratio: Ratio,
        roll_back_after: u32,
        watch_after_end: bool,
    }
}

impl Setting for Health {
    const ALLOWED: &'static str = HealthTable::ALLOWED;

    fn from_table<'de, A: MapAccess<'de>>(key: &str, table: A) -> Result<Self, A::Error> {
        let table = HealthTable::from_table(key, table)?;
        let mut health = set(Self::default(), table.max_failure_share, |health, it| {
            health.max_failure_share(it.0)
        });
        health = set(health, table.max_bounce_share, |health, it| health.max_bounce_share(it.0));
        health =
            set(health, table.max_complaint_share, |health, it| health.max_complaint_share(it.0));
        health = set(health, table.rest, Self::rest);
        if table.judge_against_shared == Some(true) {
            health = health.judge_against_shared();
        }
        health = set(health, table.max_failure_ratio, |health, it| health.max_failure_ratio(it.0));
        health = set(health, table.max_latency_ratio, |health, it| health.max_latency_ratio(it.0));
        health = set(health, table.roll_back_after, Self::roll_back_after);
        if table.watch_after_end == Some(true) {
            health = health.watch_after_end();
        }
        Ok(set(health, table.step_back_after, Self::step_back_after))
    }
}

impl<D, I, C, H> Builder<D, I, C, H> {
    /// Applies what `config` sets.
    ///
    /// # Errors
    ///
    /// Two of its settings don't go together, or one doesn't fit this builder. `build()` checks the rest.
    pub fn config(mut self, config: &WarmupRoutingConfig) -> Result<Self, InvalidSetting> {
        apply_common!(self.settings, config);
        let agree = config.classic.is_none() || config.max_catch_up.is_none();
        require(
            agree,
            "max_catch_up",
            format_args!("set"),
            "left out with the classic controller",
        )?;
        let length = config.overall_cap.as_ref().and_then(|caps| caps.min_length);
        let allowed = "left out, as the overall cap never ends";
        require(length.is_none(), "overall_cap.min_length", format_args!("set"), allowed)?;
        self = set(
            self,
            config.classic.clone().or(config.max_catch_up.map(Controller::paced)),
            Self::controller,
        );
        self = set(self, config.plan.clone(), Self::plan);
        self = set(self, config.overall_cap.clone(), Self::overall_cap);
        self = set(self, config.health.clone(), Self::health);
        Ok(set(self, config.seed, Self::seed))
    }
}
