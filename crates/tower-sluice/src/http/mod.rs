//! HTTP: classifiers, slots that last as long as a body, and what a server needs to limit itself.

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
