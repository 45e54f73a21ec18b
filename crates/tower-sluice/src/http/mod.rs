//! HTTP: a classifier, slots that last as long as a body, and refusals as responses.

mod backend;
mod body;
mod builders;
mod classifier;
#[cfg(feature = "grpc")]
pub(crate) mod grpc_status;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
mod rejection;
#[cfg(feature = "reqwest")]
mod reqwest;
mod retry_after;

pub use self::{
    backend::BackendExtension,
    body::{BodyHold, HeldBody},
    classifier::HttpClassifier,
    rejection::{RejectionResponse, RejectionResponseFuture, RejectionResponseLayer},
};
