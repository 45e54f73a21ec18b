//! gRPC: the layers over a tonic `Channel`.
//!
//! ```
//! use tonic::transport::Channel;
//! use tower::ServiceBuilder;
//! use tower_sluice::{AdaptiveConcurrencyLimitLayer, grpc::GrpcConcurrencyLimit};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let channel: GrpcConcurrencyLimit<Channel> = ServiceBuilder::new()
//!     .layer(AdaptiveConcurrencyLimitLayer::builder().grpc().build()?)
//!     .service(Channel::from_static("http://127.0.0.1:50051").connect_lazy());
//! // Give it to a generated client: `GreeterClient::new(channel)`.
//! # Ok(()) }
//! ```
//!
//! With this feature, a [`Rejected`](crate::Rejected) reaches a tonic caller as
//! `RESOURCE_EXHAUSTED`, or as `DEADLINE_EXCEEDED` if the request's own deadline has passed.

mod aliases;
mod builders;
mod classifier;
mod timeout;

pub use self::{
    aliases::{
        GrpcConcurrencyLimit, GrpcConcurrencyLimitLayer, GrpcLeakyBucket, GrpcLeakyBucketLayer,
        GrpcServerLimitLayer, GrpcWarmupRouting, GrpcWarmupRoutingLayer,
    },
    classifier::GrpcClassifier,
    timeout::GrpcRequest,
};
