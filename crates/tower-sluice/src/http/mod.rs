//! HTTP: classifiers, slots that last as long as a body, and what a server needs to limit itself.
//!
//! On a client, say `.http()` on each builder. On a server, say `.http_server()` on the adaptive
//! limit's, and put a [`RejectionResponseLayer`] outside it. The `Http*` aliases name the results.
//!
//! ```
//! use tower::{BoxError, Layer, ServiceExt, service_fn};
//! use tower_sluice::AdaptiveConcurrencyLimitLayer;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
//! let busy = service_fn(|()| async {
//!     http::Response::builder().status(429).header("retry-after", "30").body(())
//! });
//! let limit = AdaptiveConcurrencyLimitLayer::builder().http().build()?;
//!
//! // The caller gets the response, and the limit pauses as the backend asked.
//! assert_eq!(limit.layer(busy).oneshot(()).await?.status(), 429);
//! assert!(limit.handle().snapshot().paused_for.as_secs() > 20);
//! # Ok(()) }
//! ```

mod aliases;
mod backend;
mod body;
mod builders;
mod classifier;
mod client_address;
#[cfg(feature = "grpc")]
pub(crate) mod grpc_status;
mod headers;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
mod quota_headers;
mod rate_limit_headers;
mod rejection;
mod rejection_details;
#[cfg(feature = "reqwest")]
mod reqwest;
mod retry_after;
mod server;

pub use self::{
    aliases::{
        HttpConcurrencyLimit, HttpConcurrencyLimitLayer, HttpLeakyBucket, HttpLeakyBucketLayer,
        HttpServerLimitLayer, HttpWarmupRouting, HttpWarmupRoutingLayer,
    },
    backend::BackendExtension,
    body::{BodyHold, HeldBody},
    classifier::HttpClassifier,
    client_address::{ClientAddress, ClientKey},
    quota_headers::QuotaHeaders,
    rejection::{RejectionResponse, RejectionResponseFuture, RejectionResponseLayer},
    rejection_details::{
        DetailedRejection, DetailedRejectionFuture, DetailedRejectionLayer, EmptyBody,
        RejectionBody,
    },
    server::ServerClassifier,
};
