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
//! Each request tosses a coin, whose bias a [`Pid`] sets so that the cap is spread over its
//! window. A guard behind the coin makes sure that no cap is ever exceeded. The router adds no
//! wait and sends each request exactly once.

mod builder;
mod change;
mod controller;
mod future;
mod handle;
mod health;
mod hook;
mod layer;
mod pid;
mod plan;
mod presets;
mod progress;
mod router;
mod service;
mod snapshot;
mod stage;
mod state;
mod steering;
pub mod store;
mod telemetry;
mod ticket;
mod track;
mod window;

pub use self::{
    builder::{Builder, NoBackend},
    controller::Controller,
    future::ResponseFuture,
    handle::Handle,
    health::{Health, Signal},
    hook::{Backend, Hook, NoHook},
    layer::WarmupRoutingLayer,
    pid::{Gains, Pid},
    plan::{Advance, Ending, Plan, Windows},
    service::WarmupRouting,
    snapshot::{Snapshot, Status, WindowSnapshot},
    stage::{Cap, Stage},
};
