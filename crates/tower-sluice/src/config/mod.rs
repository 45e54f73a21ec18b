//! Settings from TOML, YAML, JSON or any other self-describing format.
//!
//! Each builder has a config struct, which its `config` method applies. What a config leaves out
//! keeps the builder's value, but the algorithm, the controller, the plan and the health settings
//! are each replaced whole. An unknown key or a bad value is an error that names it.
//!
//! A key or value may have 4,096 bytes. There may be 100 labels, 32 rates or caps in a list, and
//! 10,000 stages.
//!
//! ```
//! use tower_sluice::{LeakyBucketLayer, config::LeakyBucketConfig};
//!
//! let config: LeakyBucketConfig = toml::from_str("rate = '100/s'\nmax_wait = '250ms'")?;
//! let bucket = LeakyBucketLayer::builder().config(&config)?.build()?;
//! assert_eq!(bucket.handle().snapshot().capacity, Some(25));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod concurrency;
mod leaky_bucket;
mod plan;
mod read;
mod scalar;
mod vector;
mod warmup;

pub use self::{
    concurrency::{AdaptiveConcurrencyLimitConfig, AlgorithmKind},
    leaky_bucket::LeakyBucketConfig,
    vector::{VectorLayer, VectorRequestConfig, VectorService},
    warmup::WarmupRoutingConfig,
};

/// Applies the settings that all three layers have.
macro_rules! apply_common {
    ($settings:expr, $config:ident) => {
        $crate::config::assign(&mut $settings.identity.name, $config.name.clone());
        for (key, value) in $config.labels.iter().flatten() {
            $settings.identity.set_label(key.clone(), value.clone());
        }
        $crate::config::assign(&mut $settings.keys.max_keys, $config.max_keys);
        $crate::config::assign(&mut $settings.keys.idle_timeout, $config.key_idle_timeout);
        $crate::config::assign(&mut $settings.keys.label, $config.label_keys);
    };
}
use apply_common;

/// Applies the settings that both limiters have.
macro_rules! apply_limiter {
    ($settings:ident, $config:ident) => {
        $crate::config::apply_common!($settings, $config);
        assign(&mut $settings.options.grace, $config.grace);
        assign(&mut $settings.options.adaptive_lifo, $config.adaptive_lifo);
        assign(&mut $settings.options.observe_only, $config.observe_only);
        assign(&mut $settings.classes.label_tenants, $config.label_tenants);
        $settings.classes.weights.extend($config.tenant_weights.clone().into_iter().flatten());
    };
}
use apply_limiter;

/// Changes `setting` if there is a `value` for it.
fn assign<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}

/// Calls a builder's `method` if there is a `value` for it.
fn set<B, T>(builder: B, value: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}
