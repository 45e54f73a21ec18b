//! Tower middleware for clients that must not overwhelm what they call.
//!
//! | Layer | Question it answers |
//! |---|---|
//! | [`AdaptiveConcurrencyLimitLayer`] | How many requests may be in flight? |
//! | [`LeakyBucketLayer`] | When may this request leave? |
//! | [`WarmupRoutingLayer`] | Does it go to the old (*shared*) backend, or to the new (*dedicated*) one? |
//!
//! ```
//! use std::time::Duration;
//! use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
//! use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
//! let rate = LeakyBucketLayer::builder().rate(100, Duration::from_secs(1)).build()?;
//! let limit = AdaptiveConcurrencyLimitLayer::builder().build()?;
//! let client = ServiceBuilder::new()
//!     .layer(rate.and(limit))
//!     .timeout(Duration::from_secs(5))
//!     .service(service_fn(|n: u32| async move { Ok::<_, BoxError>(n + 1) }));
//!
//! assert_eq!(client.oneshot(1).await?, 2);
//! # Ok(()) }
//! ```
//!
//! A layer's state is made in `build()`, and is shared by its clones and by every service made
//! from it. `build()` works anywhere; waiting needs a tokio runtime with its timer enabled.
//!
//! Code that is not a tower service takes a [`Permit`] from either limiter, with `acquire()`.
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | limiter | the adaptive limit or the bucket |
//! | mode | where requests wait: in `poll_ready` ([`Backpressure`]), or in a bounded [`Queue`] that can refuse them |
//! | slot | what a request takes from a limiter: a place among those in flight, or a span of the bucket's time |
//! | turn | a limiter's offer to a waiter to send now |
//! | [classifier](Classify) | says whether a result is a success, overload, or neither |
//! | key | text read from a request; each key has a limit of its own |
//! | tenant | text read from a request; tenants share one limit fairly |
//! | handle | watches and changes a layer while traffic flows |
//!
//! # Order
//!
//! Outermost first: retry, warm-up, then for each backend its limits, a timeout and the client.
//! Join several limits in a [`stack`], so that they all hold at the backend.
//! With retry inside, the limiter would see a run of 429s as one slow success.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `http` | `.http()` and `.http_server()` on the builders; quota headers; held bodies; refusals as responses; clients' addresses |
//! | `axum` | `http`, and a client's address from axum's `ConnectInfo` |
//! | `hyper` | `http`, and the errors of hyper and hyper-util's client |
//! | `reqwest` | `hyper`, and reqwest's responses and errors |
//! | `reqwest-middleware` | `reqwest`, and the limiters and stacks as middleware, for `ClientBuilder::with` |
//! | `grpc` | `hyper`, and `.grpc()` and `.grpc_server()` on the builders, for tonic |
//! | `retry` | A policy for tower's `Retry` |
//! | `metrics-024` | Metrics also reach a recorder on `metrics` 0.24 |
//! | `serde` | Config structs for the builders, plans from files, snapshots that serialize, and Vector's `request` block |
//! | `file-store` | `serde`, and a file that keeps a warm-up's progress across restarts |
//!
//! A feature that another crate turns on can only sharpen verdicts: the errors of a client are
//! looked into in place of counting as overload, and a held body's gRPC trailers are read.
//!
//! # Stability
//!
//! A program that works with one release works with every later one: that covers types, features,
//! config keys, metric names and stored warm-up state. Items hidden from these docs, and the text
//! of errors and logs, are not covered. Each feature stays with the version of the crate that it
//! names (axum 0.8, hyper 1, reqwest 0.13, reqwest-middleware 0.5, tonic 0.14), and metrics go to `metrics` 0.25,
//! and with `metrics-024` also to 0.24.

#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod concurrency;
#[cfg(feature = "serde")]
pub mod config;
#[cfg(feature = "grpc")]
pub mod grpc;
#[cfg(feature = "http")]
pub mod http;
pub mod leaky_bucket;
#[cfg(feature = "retry")]
pub mod retry;
pub mod stack;
pub mod warmup;

mod admission;
mod class;
mod classify;
mod clock;
mod cost;
mod error;
mod guard;
mod key_text;
mod keyed;
mod macros;
mod permit;
mod quota;
mod request;
mod sync;
mod telemetry;

pub use self::{
    admission::{Backpressure, Mode, Observation, Queue},
    class::Priority,
    classify::{Classify, DefaultClassifier, Outcome},
    cost::{Cost, Unit},
    error::{BoxError, InvalidSetting, RejectReason, Rejected},
    permit::{Acquire, Permit},
    quota::Quota,
    request::{AnyRequest, Inspect, Inspector},
};
#[doc(inline)]
pub use self::{
    concurrency::{AdaptiveConcurrencyLimit, AdaptiveConcurrencyLimitLayer},
    leaky_bucket::{LeakyBucket, LeakyBucketLayer},
    stack::{LimitStack, LimitStackLayer},
    warmup::{WarmupRouting, WarmupRoutingLayer},
};

/// Keeps a public trait from being implemented elsewhere, so that it can change.
mod sealed {
    pub trait Sealed {}

    impl Sealed for crate::Backpressure {}
    impl<I> Sealed for crate::Queue<I> {}
    impl Sealed for crate::AnyRequest {}
    impl<Req> Sealed for crate::Inspect<Req> {}
}
