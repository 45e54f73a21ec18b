//! Moves traffic from a shared backend to a new dedicated one, by a staged plan.
//!
//! ```
//! use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
//! use tower_sluice::WarmupRoutingLayer;
//! use tower_sluice::warmup::{Plan, Stage};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), BoxError> {
//! let backend = |name: &'static str| service_fn(move |()| async move { Ok::<_, BoxError>(name) });
//! let warmup = WarmupRoutingLayer::builder()
//!     .plan(Plan::new([Stage::per_hour(350), Stage::per_day(9_000).and_per_hour(500)])?)
//!     .dedicated(backend("dedicated"))
//!     .build()?;
//! let handle = warmup.handle();
//! let client = ServiceBuilder::new().layer(warmup).service(backend("shared"));
//!
//! assert_eq!(client.oneshot(()).await?, "dedicated");
//! assert_eq!(handle.snapshot().windows[0].remaining, 349);
//! # Ok(()) }
//! ```
//!
//! Each request tosses a coin, whose bias is the stage's [percentage](Stage::percent), or is set by a
//! [`Pid`] so that the cap is spread over its window. A guard behind the coin makes sure that no cap
//! is ever exceeded. The router adds no wait and sends each request exactly once.

// Each module uses only those that are listed before it.
//
// - `model`, `lease` and `state` are pure: they are handed the time, and do no I/O.
// - `store`, `snapshot`, `hook`, `telemetry` and `context` are what a running warm-up reports to.
// - `exchange` talks to the store, and `task` runs that in the background.
// - `driver` runs one warm-up, and `ticket` carries a request's outcome back to it.
// - `destination` has the warm-ups of one backend, `pool` several backends, and `router` either.
// - `handle`, `dedicated`, `future`, `service`, `layer` and `builder` are the public surface.

mod builder;
mod context;
mod dedicated;
mod destination;
mod driver;
mod exchange;
mod future;
mod handle;
mod hook;
mod layer;
mod lease;
mod model;
mod pool;
mod router;
mod service;
mod snapshot;
mod state;
pub mod store;
mod task;
mod telemetry;
mod ticket;

pub use self::{
    builder::{Builder, NoBackend},
    future::ResponseFuture,
    handle::Handle,
    hook::{Backend, Hook, MemberName, NoHook, OnMember},
    layer::{Member, WarmupRoutingLayer},
    model::{Advance, Cap, Controller, Ending, Gains, Health, Pid, Plan, Signal, Stage, Windows},
    service::WarmupRouting,
    snapshot::{Comparison, Snapshot, Status, WindowSnapshot},
};
