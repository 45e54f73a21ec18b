//! Several limits on one backend, which all hold where requests reach it.
//!
//! ```
//! use std::time::Duration;
//! use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
//! use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
//! let (second, minute) = (Duration::from_secs(1), Duration::from_secs(60));
//! let per_chat = LeakyBucketLayer::builder().rate(20, minute).key(|chat: &u32| *chat).build()?;
//! let overall = LeakyBucketLayer::builder().rate(30, second).build()?;
//! let in_flight = AdaptiveConcurrencyLimitLayer::builder().build()?;
//!
//! let client = ServiceBuilder::new()
//!     .layer(per_chat.and(overall).and(in_flight))
//!     .service(service_fn(|chat: u32| async move { Ok::<_, BoxError>(chat) }));
//! client.oneshot(7).await?;
//! # Ok(()) }
//! ```
//!
//! With one layer around another, the outer one is charged first. Requests that then wait in the
//! inner one's queue can leave it together, faster than the outer rate. A stack sends a request only
//! when every limit allows it, and charges them all at that moment.

mod backlog;
#[cfg(feature = "reqwest-middleware")]
mod direct;
mod future;
mod layer;
mod member;
mod service;

#[cfg(feature = "reqwest-middleware")]
pub(crate) use self::{
    backlog::Backlog,
    direct::admit,
    member::{Conclude, Reader},
};
pub use self::{
    future::ResponseFuture, layer::LimitStackLayer, member::Stackable, service::LimitStack,
};
