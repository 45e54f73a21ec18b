//! An even rate, with a bounded FIFO and a wait timeout.
//!
//! By default a request that doesn't fit is refused. A pipeline that must lose nothing wants
//! [`Builder::backpressure`].
//!
//! ```
//! use std::time::Duration;
//! use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
//! use tower_sluice::{LeakyBucketLayer, Rejected};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), BoxError> {
//! let bucket = LeakyBucketLayer::builder().rate(5, Duration::from_secs(1)).capacity(1).build()?;
//! let client = ServiceBuilder::new()
//!     .layer(bucket)
//!     .service(service_fn(|n: u32| async move { Ok::<_, BoxError>(n) }));
//!
//! client.clone().oneshot(1).await?;
//! let error = client.oneshot(2).await.unwrap_err();
//! let rejected = Rejected::find(&*error).unwrap();
//! assert_eq!(rejected.retry_after(), Some(Duration::from_millis(200)));
//! # Ok(()) }
//! ```
//!
//! A request that finds the bucket idle leaves at once. Each release occupies one slot, of
//! `period / rate`, and the next leaves when that ends. Idle time earns nothing, unless there
//! is a [`Builder::burst`].

mod brakes;
mod builder;
mod charge;
mod debt;
mod follow;
mod future;
mod handle;
mod layer;
#[cfg(feature = "http")]
mod meter;
mod pacer;
mod policy;
mod rate;
pub(crate) mod rate_text;
mod receipt;
mod schedule;
mod service;
mod settings;
mod shadow;
mod slots;
pub mod source;
mod telemetry;

pub(crate) use self::charge::Charge;
#[cfg(feature = "http")]
pub(crate) use self::meter::{Meter, Remaining};
#[cfg(feature = "serde")]
pub(crate) use self::settings::Settings;
pub use self::{
    builder::Builder,
    future::{QueueFuture, ResponseFuture},
    handle::{Handle, Snapshot},
    layer::LeakyBucketLayer,
    rate::Rate,
    service::LeakyBucket,
};
