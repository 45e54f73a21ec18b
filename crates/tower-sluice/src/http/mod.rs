//! HTTP: what responses and connection errors say about a backend's load.

mod backend;
mod classifier;
mod retry_after;

pub use self::{backend::BackendExtension, classifier::HttpClassifier};
