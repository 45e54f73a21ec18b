//! The layers' behaviour through the public API, on paused time unless a test says otherwise.

mod aimd;
mod auto;
mod auto_long_requests;
mod bucket;
mod bucket_changes;
mod bursts;
mod concurrency;
#[cfg(feature = "serde")]
mod config;
#[cfg(feature = "serde")]
mod config_apply;
mod fairness;
#[cfg(feature = "http")]
mod following;
mod high_rates;
#[cfg(feature = "http")]
mod http_body;
#[cfg(feature = "http")]
mod http_classifier;
#[cfg(feature = "http")]
mod http_server;
mod key_overrides;
mod keys;
mod logs;
mod observe;
mod one_record;
mod permits;
mod public_api;
#[cfg(feature = "http")]
mod quota_headers;
mod random_limiters;
mod random_stacks;
#[cfg(all(feature = "file-store", feature = "grpc"))]
mod random_text;
mod random_warmup;
mod refunds;
#[cfg(feature = "retry")]
mod retry;
mod settings;
#[cfg(feature = "serde")]
mod snapshots;
mod stack_isolation;
mod stacks;
mod support;
mod telemetry;
mod tenants;
mod threads;
mod tower_stack;
mod unused_turns;
mod waiting;
mod warmup_control;
#[cfg(feature = "file-store")]
mod warmup_file;
mod warmup_fleet;
mod warmup_health;
mod warmup_keys;
mod warmup_leases;
mod warmup_plan;
mod warmup_pool;
mod warmup_requests;
mod warmup_rollout;
mod warmup_routing;
#[cfg(feature = "file-store")]
mod warmup_stored;
