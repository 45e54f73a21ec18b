//! The layers' behaviour through the public API, on paused time unless a test says otherwise.

mod aimd;
mod auto;
mod auto_long_requests;
mod bucket;
mod bucket_changes;
mod concurrency;
#[cfg(feature = "serde")]
mod config;
mod fairness;
mod high_rates;
#[cfg(feature = "http")]
mod http_body;
#[cfg(feature = "http")]
mod http_classifier;
#[cfg(feature = "http")]
mod http_server;
mod keys;
mod logs;
mod observe;
mod one_record;
mod permits;
mod random_limiters;
mod random_stacks;
#[cfg(all(feature = "file-store", feature = "grpc"))]
mod random_text;
mod random_warmup;
mod settings;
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
mod warmup_health;
mod warmup_leases;
mod warmup_plan;
mod warmup_requests;
mod warmup_routing;
