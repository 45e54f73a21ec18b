//! Turning a result into a verdict on the backend.

use std::{
    any::type_name,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use crate::{
    error::{Rejected, as_error},
    quota::Quota,
};

/// What a result says about the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The backend did the work, and the round-trip time is a fair sample.
    Success,
    /// The backend is overloaded.
    Overload {
        /// How long the backend asked to be left alone.
        retry_after: Option<Duration>,
    },
    /// The result says nothing about load, like a 404.
    Ignore,
}

impl Outcome {
    /// Overload with no retry delay.
    pub const OVERLOAD: Self = Self::Overload { retry_after: None };
}

/// Judges the results of a service. Closures implement it.
///
/// A [`Rejected`] error from an inner layer is always [`Outcome::Ignore`], and the classifier is
/// not asked. A classifier is cloned for each request, so keep it cheap.
///
/// A closure needs the type of its argument. To name the layer's type, cast it to a `fn` pointer.
///
/// ```
/// use tower_sluice::{AdaptiveConcurrencyLimitLayer, Outcome};
///
/// let layer = AdaptiveConcurrencyLimitLayer::builder()
///     .classifier(|result: &Result<String, std::io::Error>| match result {
///         Ok(reply) if reply == "BUSY" => Outcome::OVERLOAD,
///         Ok(_) => Outcome::Success,
///         Err(_) => Outcome::Ignore,
///     })
///     .build()?;
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't classify a `Result<{T}, {E}>`",
    note = "a closure must take `&Result<{T}, {E}>` and return an `Outcome`",
    note = "`.http()` takes an `http::Response`, or with the feature `reqwest` a `reqwest::Response`"
)]
pub trait Classify<T, E>: Clone {
    /// Gives the verdict on one result.
    fn classify(&self, result: &Result<T, E>) -> Outcome;

    /// The quotas that a result tells of. A bucket slows down so that they last, and looks at the
    /// first eight. Default: none. For HTTP, there is the bucket's `follow_quota_headers`.
    fn quotas(&self, _result: &Result<T, E>) -> impl IntoIterator<Item = Quota> {
        None
    }
}

#[diagnostic::do_not_recommend]
impl<T, E, F> Classify<T, E> for F
where
    F: Fn(&Result<T, E>) -> Outcome + Clone,
{
    fn classify(&self, result: &Result<T, E>) -> Outcome {
        self(result)
    }
}

/// `Ok` is success and `Err` is overload.
///
/// That is wrong for HTTP and gRPC, where a refusal is an `Ok` response: use the builder's
/// `.http()` or `.grpc()`. A layer warns once if it sees this classifier being fed HTTP.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct DefaultClassifier;

impl<T, E> Classify<T, E> for DefaultClassifier {
    fn classify(&self, result: &Result<T, E>) -> Outcome {
        if result.is_ok() { Outcome::Success } else { Outcome::OVERLOAD }
    }
}

/// Applies `classifier`, except to our own refusals.
#[inline]
pub(crate) fn judge<C: Classify<T, E>, T, E: 'static>(
    classifier: &C,
    result: &Result<T, E>,
) -> Outcome {
    if is_refusal(result) { Outcome::Ignore } else { classifier.classify(result) }
}

/// Whether a limiter of ours refused the request, which was then never sent.
#[inline]
pub(crate) fn is_refusal<T, E: 'static>(result: &Result<T, E>) -> bool {
    result.as_ref().is_err_and(|error| as_error(error).and_then(Rejected::find).is_some())
}

pub(crate) const LOST_CLASSIFIER: &str = "a classifier was replaced by a later `.classifier()`, \
    `.http()` or `.grpc()`; set your own, or `.follow_quota_headers()`, after those";

pub(crate) fn is_default<C>() -> bool {
    type_name::<C>() == type_name::<DefaultClassifier>()
}

/// Whether replacing the classifier `C` loses one that the user has written, or has wrapped.
pub(crate) fn is_custom<C>() -> bool {
    !type_name::<C>().starts_with(concat!(env!("CARGO_CRATE_NAME"), "::"))
        || type_name::<C>().contains('<')
}

/// Warns, once per layer, that the default classifier is judging HTTP responses.
#[derive(Debug, Default)]
pub(crate) struct MisuseWarning {
    checked: AtomicBool,
}

impl MisuseWarning {
    #[inline]
    pub(crate) fn check<C, T>(&self, layer: &str) {
        if !self.checked.load(Ordering::Relaxed) {
            self.check_names(layer, type_name::<C>(), type_name::<T>());
        }
    }

    // Names are all there is to go by: the `http` crate may not be among our dependencies.
    #[cold]
    fn check_names(&self, layer: &str, classifier: &str, response: &str) {
        let is_http = response.starts_with("http::") || response.starts_with("reqwest::");
        let is_default = classifier == type_name::<DefaultClassifier>();
        if !self.checked.swap(true, Ordering::Relaxed) && is_http && is_default {
            tracing::warn!(
                name = layer,
                "the default classifier counts a 429 or 503 as a success; \
                 add `.http()` or `.grpc()` to the builder, or on a server `.http_server()`"
            );
        }
    }
}
