//! HTTP: a classifier, slots that last as long as a body, and refusals as responses.

mod backend;
mod body;
mod classifier;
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
