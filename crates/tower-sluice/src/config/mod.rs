//! Settings from TOML, YAML, JSON or any other self-describing format.
//!
//! Each builder has a config struct, which its `config` method applies. What a config leaves out
//! keeps the builder's value, but the algorithm, the controller, the plan and the health settings
//! are each replaced whole. An unknown key or a bad value is an error that names it.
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
    ($builder:ident, $config:ident) => {
        $builder = set($builder, $config.name.clone(), Self::name);
        for (key, value) in $config.labels.iter().flatten() {
            $builder = $builder.label(key, value);
        }
        $builder = set($builder, $config.max_keys, Self::max_keys);
        $builder = set($builder, $config.key_idle_timeout, Self::key_idle_timeout);
        $builder = set($builder, $config.label_keys, Self::label_keys);
    };
}
use apply_common;

/// Applies the settings that both limiters have.
macro_rules! apply_limiter {
    ($builder:ident, $config:ident) => {
        $builder = set($builder, $config.grace, Self::grace);
        $builder = set($builder, $config.label_tenants, Self::label_tenants);
        for (tenant, &weight) in $config.tenant_weights.iter().flatten() {
            $builder = $builder.tenant_weight(tenant, weight);
        }
        let options = $builder.options_mut();
        options.adaptive_lifo = $config.adaptive_lifo.unwrap_or(options.adaptive_lifo);
        options.observe_only = $config.observe_only.unwrap_or(options.observe_only);
    };
}
use apply_limiter;

/// Calls a builder's `method` if there is a `value` for it.
fn set<B, T>(builder: B, value: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}
