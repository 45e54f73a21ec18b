//! A limit on requests in flight, learned from round-trip times (RTT) and overload signals.
//!
//! ```
//! use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
//! use tower_sluice::AdaptiveConcurrencyLimitLayer;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
//! let limit = AdaptiveConcurrencyLimitLayer::builder().name("ingest").build()?;
//! let handle = limit.handle();
//! let client = ServiceBuilder::new()
//!     .layer(limit)
//!     .service(service_fn(|n: u32| async move { Ok::<_, BoxError>(n) }));
//!
//! client.oneshot(7).await?;
//! assert_eq!(handle.snapshot().in_flight, 0);
//! # Ok(()) }
//! ```
//!
//! An [`Algorithm`] decides the limit: [`Auto`] by default, [`Aimd`], [`Fixed`], or your own.

mod aimd;
mod algorithm;
mod auto;
mod builder;
mod control;
mod evidence;
mod fixed;
mod future;
mod handle;
mod layer;
mod policy;
mod reason;
mod server;
mod service;
mod settings;
mod slot;
mod stragglers;
mod telemetry;
mod test_control;
mod timing;

pub use self::{
    aimd::Aimd,
    algorithm::{Algorithm, Sample},
    auto::Auto,
    builder::Builder,
    control::Control,
    evidence::{Evidence, Measurement},
    fixed::Fixed,
    future::{QueueFuture, ResponseFuture},
    handle::{Handle, Snapshot},
    layer::AdaptiveConcurrencyLimitLayer,
    reason::{Reason, Round},
    service::AdaptiveConcurrencyLimit,
    slot::{Hold, Slot, UntilResponse},
    test_control::TestControl,
};
#[cfg(feature = "serde")]
pub(crate) use self::{control::Bounds, settings::Given};
