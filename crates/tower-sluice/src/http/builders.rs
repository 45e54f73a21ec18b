//! `.http()` on the builders.

use super::HttpClassifier;
use crate::{concurrency, leaky_bucket, warmup};

impl<M, C, H> concurrency::Builder<M, C, H> {
    /// Classifies HTTP responses and errors, with an [`HttpClassifier`].
    pub fn http(self) -> concurrency::Builder<M, HttpClassifier, H> {
        self.classifier(HttpClassifier)
    }
}

impl<M, C> leaky_bucket::Builder<M, C> {
    /// Lets the `Retry-After` header of an overloaded backend pause the bucket.
    pub fn http(self) -> leaky_bucket::Builder<M, HttpClassifier> {
        self.classifier(HttpClassifier)
    }
}

impl<D, I, C, H> warmup::Builder<D, I, C, H> {
    /// Classifies HTTP responses and errors, with an [`HttpClassifier`].
    pub fn http(self) -> warmup::Builder<D, I, HttpClassifier, H> {
        self.classifier(HttpClassifier)
    }
}
