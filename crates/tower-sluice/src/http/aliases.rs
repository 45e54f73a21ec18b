//! Names for the types that `.http()` and `.http_server()` lead to.

use super::{HttpClassifier, ServerClassifier};
use crate::{
    AdaptiveConcurrencyLimit, AdaptiveConcurrencyLimitLayer, AnyRequest, Backpressure, LeakyBucket,
    LeakyBucketLayer, Queue, WarmupRouting, WarmupRoutingLayer, concurrency::UntilResponse,
    warmup::NoHook,
};

/// An adaptive limit that was built with `.http()`.
///
/// `M` is [`Queue`] after `.queue(..)`, and `H` is [`BodyHold`](super::BodyHold) after `.hold(..)`.
///
/// ```
/// use tower_sluice::{AdaptiveConcurrencyLimitLayer, InvalidSetting, http::HttpConcurrencyLimitLayer};
///
/// fn limit() -> Result<HttpConcurrencyLimitLayer, InvalidSetting> {
///     AdaptiveConcurrencyLimitLayer::builder().http().build()
/// }
/// ```
pub type HttpConcurrencyLimitLayer<M = Backpressure, H = UntilResponse> =
    AdaptiveConcurrencyLimitLayer<M, HttpClassifier, H>;

/// The service that an [`HttpConcurrencyLimitLayer`] makes of `S`.
pub type HttpConcurrencyLimit<S, M = Backpressure, H = UntilResponse> =
    AdaptiveConcurrencyLimit<S, M, HttpClassifier, H>;

/// An adaptive limit that was built with `.http_server()`.
///
/// `I` is [`Inspect<Req>`](crate::Inspect) once it reads requests, as after `.exempt(..)`.
pub type HttpServerLimitLayer<I = AnyRequest> =
    AdaptiveConcurrencyLimitLayer<Queue<I>, ServerClassifier>;

/// A bucket that was built with `.http()`.
///
/// `M` is `Queue<Inspect<Req>>` once it reads requests, as after `.key(..)`.
pub type HttpLeakyBucketLayer<M = Queue> = LeakyBucketLayer<M, HttpClassifier>;

/// The service that an [`HttpLeakyBucketLayer`] makes of `S`.
pub type HttpLeakyBucket<S, M = Queue> = LeakyBucket<S, M, HttpClassifier>;

/// A warm-up to the dedicated backend `D` that was built with `.http()`.
pub type HttpWarmupRoutingLayer<D, I = AnyRequest, H = NoHook> =
    WarmupRoutingLayer<D, I, HttpClassifier, H>;

/// The service that an [`HttpWarmupRoutingLayer`] makes of the shared backend `S`.
pub type HttpWarmupRouting<S, D, I = AnyRequest, H = NoHook> =
    WarmupRouting<S, D, I, HttpClassifier, H>;
