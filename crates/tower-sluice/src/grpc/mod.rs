//! gRPC: the layers over a tonic `Channel`.
//!
//! ```
//! use tonic::transport::Channel;
//! use tower::ServiceBuilder;
//! use tower_sluice::AdaptiveConcurrencyLimitLayer;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let channel = ServiceBuilder::new()
//!     .layer(AdaptiveConcurrencyLimitLayer::builder().grpc().build()?)
//!     .service(Channel::from_static("http://127.0.0.1:50051").connect_lazy());
//! // Give it to a generated client: `GreeterClient::new(channel)`.
//! # Ok(()) }
//! ```
//!
//! With this feature, a [`Rejected`](crate::Rejected) reaches a tonic caller as
//! `RESOURCE_EXHAUSTED`, or as `DEADLINE_EXCEEDED` if the request's own deadline has passed.

mod classifier;
mod timeout;

use std::sync::LazyLock;

use tonic::Status;

pub use self::classifier::GrpcClassifier;
pub(crate) use self::{classifier::judge_status, timeout::with_timeout};
use crate::RejectReason;

/// The request that tonic's clients and servers pass through their layers.
pub type GrpcRequest = http::Request<tonic::body::Body>;

/// tonic looks for a status among an error's sources, and reports `Unknown` if there is none.
pub(crate) fn status_for(reason: RejectReason) -> &'static Status {
    static STATUSES: LazyLock<[Status; RejectReason::ALL.len()]> = LazyLock::new(|| {
        RejectReason::ALL.map(|reason| match reason {
            RejectReason::DeadlineExceeded => {
                Status::deadline_exceeded(format!("request not sent: {reason}"))
            }
            _ => Status::resource_exhausted(format!("request not sent: {reason}")),
        })
    });
    &STATUSES[reason as usize]
}
