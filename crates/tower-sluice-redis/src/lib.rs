//! One rate and one warm-up for a whole fleet of processes, on Redis.
//!
//! ```
//! use std::time::Duration;
//! use tower_sluice::{LeakyBucketLayer, WarmupRoutingLayer};
//! use tower_sluice_redis::Fleet;
//!
//! # let dedicated = ();
//! let fleet = Fleet::builder("redis://127.0.0.1:6379").build()?;
//!
//! let bucket = LeakyBucketLayer::builder()
//!     .rate(100, Duration::from_secs(1))
//!     .slot_source(fleet.bucket("partner-api"))
//!     .build()?;
//!
//! let warmup = WarmupRoutingLayer::builder()
//!     .name("new-ip")
//!     .store(fleet.store())
//!     .dedicated(dedicated)
//!     .build()?;
//! # Ok::<(), tower_sluice::InvalidSetting>(())
//! ```
//!
//! Both take leases in the background, so no request waits for Redis while quota is in hand. While
//! Redis is down, warm-up traffic goes to shared, and a bucket refuses or falls to a rate of your
//! choice.
//!
//! The default feature `tls` adds `rediss://`, on rustls. The feature `metrics-024` also sends the
//! fleet's and the layers' metrics to `metrics` 0.24.

mod bucket;
mod connection;
mod fleet;
mod store;
mod target;
mod telemetry;

pub use self::{
    bucket::FleetBucket,
    fleet::{Builder, Fleet},
    store::FleetStore,
};
