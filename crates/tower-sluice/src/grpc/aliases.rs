//! Names for the types that `.grpc()` and `.grpc_server()` lead to.

use super::{GrpcClassifier, GrpcRequest};
use crate::{
    AdaptiveConcurrencyLimit, AdaptiveConcurrencyLimitLayer, AnyRequest, Inspect, LeakyBucket,
    LeakyBucketLayer, Queue, WarmupRouting, WarmupRoutingLayer,
    http::{BodyHold, HttpServerLimitLayer},
    warmup::NoHook,
};

/// An adaptive limit that was built with `.grpc()`.
pub type GrpcConcurrencyLimitLayer =
    AdaptiveConcurrencyLimitLayer<Queue<Inspect<GrpcRequest>>, GrpcClassifier, BodyHold>;

/// The service that a [`GrpcConcurrencyLimitLayer`] makes of `S`. A generated client is then a
/// `GreeterClient<GrpcConcurrencyLimit<Channel>>`.
pub type GrpcConcurrencyLimit<S> =
    AdaptiveConcurrencyLimit<S, Queue<Inspect<GrpcRequest>>, GrpcClassifier, BodyHold>;

/// An adaptive limit that was built with `.grpc_server()`.
pub type GrpcServerLimitLayer = HttpServerLimitLayer<Inspect<GrpcRequest>>;

/// A bucket that was built with `.grpc()`.
pub type GrpcLeakyBucketLayer = LeakyBucketLayer<Queue<Inspect<GrpcRequest>>, GrpcClassifier>;

/// The service that a [`GrpcLeakyBucketLayer`] makes of `S`.
pub type GrpcLeakyBucket<S> = LeakyBucket<S, Queue<Inspect<GrpcRequest>>, GrpcClassifier>;

/// A warm-up to the dedicated backend `D` that was built with `.grpc()`.
pub type GrpcWarmupRoutingLayer<D, I = AnyRequest, H = NoHook> =
    WarmupRoutingLayer<D, I, GrpcClassifier, H>;

/// The service that a [`GrpcWarmupRoutingLayer`] makes of the shared backend `S`.
pub type GrpcWarmupRouting<S, D, I = AnyRequest, H = NoHook> =
    WarmupRouting<S, D, I, GrpcClassifier, H>;
