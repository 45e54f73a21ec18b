//! Which HTTP requests are safe to repeat.

use http::{HeaderMap, Method};

use super::{Repeat, RetryPolicy};
use crate::http::HttpClassifier;

/// Repeats HTTP requests whose method is idempotent, such as `GET` and `PUT`, or that have an
/// `Idempotency-Key` header. A body that streams can't be repeated.
#[derive(Clone, Copy, Debug, Default)]
pub struct Idempotent {
    any_method: bool,
}

impl Idempotent {
    fn allows(self, method: &Method, headers: &HeaderMap) -> bool {
        self.any_method || method.is_idempotent() || headers.contains_key("idempotency-key")
    }
}

impl<B: Clone> Repeat<http::Request<B>> for Idempotent {
    fn repeat(&self, request: &http::Request<B>) -> Option<http::Request<B>> {
        self.allows(request.method(), request.headers()).then(|| request.clone())
    }
}

#[cfg(feature = "reqwest")]
impl Repeat<reqwest::Request> for Idempotent {
    fn repeat(&self, request: &reqwest::Request) -> Option<reqwest::Request> {
        self.allows(request.method(), request.headers()).then(|| request.try_clone())?
    }
}

impl RetryPolicy<HttpClassifier, Idempotent> {
    /// A policy for HTTP clients, with the classifier of the builders' `.http()`.
    pub fn http() -> Self {
        Self::new(HttpClassifier, Idempotent::default())
    }
}

impl<C> RetryPolicy<C, Idempotent> {
    /// Repeats `POST` and `PATCH` too, for an API where doing one twice does no harm.
    pub fn any_method(self) -> Self {
        Self { repeat: Idempotent { any_method: true }, ..self }
    }
}
