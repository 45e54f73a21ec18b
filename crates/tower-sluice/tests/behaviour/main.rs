//! The layers' behaviour through the public API, on paused time unless a test says otherwise.

mod aimd;
mod bucket;
mod bucket_changes;
mod concurrency;
#[cfg(feature = "http")]
mod http_classifier;
mod settings;
mod support;
mod telemetry;
mod threads;
mod waiting;
mod warmup_plan;
mod warmup_routing;
