//! `.grpc()` on the builders.

use std::time::Duration;

use super::{GrpcClassifier, GrpcRequest, timeout::with_timeout};
use crate::{
    Inspect, Inspector, Mode, Queue,
    admission::QueueLimits,
    concurrency,
    http::{BodyHold, ServerClassifier},
    leaky_bucket, warmup,
};

const DEFAULT_QUEUE: QueueLimits =
    QueueLimits { capacity: 10_000, max_wait: Duration::from_secs(10) };

impl<M, C, H> concurrency::Builder<M, C, H> {
    /// Sets up for a tonic `Channel`: classifies by the [gRPC status](GrpcClassifier) in headers or
    /// trailers, and counts time in the queue against `grpc-timeout`.
    ///
    /// It switches to queue mode, with room for 10,000 requests for 10 s each unless
    /// [`queue`](Self::queue) says otherwise.
    pub fn grpc(
        mut self,
    ) -> concurrency::Builder<Queue<Inspect<GrpcRequest>>, GrpcClassifier, BodyHold>
    where
        M: Mode<Inspector: Inspector<GrpcRequest>>,
        H: Into<BodyHold>,
    {
        self.queue_mut().get_or_insert(DEFAULT_QUEUE);
        self.map_mode(|mode| Queue(with_timeout(mode.into_queue().0.to_inspect())))
            .map_hold(Into::into)
            .classifier(GrpcClassifier)
    }

    /// [`http_server`](Self::http_server), for tonic's `Server::layer`. Time in the queue also
    /// counts against `grpc-timeout`, and tonic answers a refusal with `RESOURCE_EXHAUSTED`.
    ///
    /// A call has its slot until its response's headers, so a long stream doesn't keep one.
    pub fn grpc_server(
        self,
    ) -> concurrency::Builder<Queue<Inspect<GrpcRequest>>, ServerClassifier, H>
    where
        M: Mode<Inspector: Inspector<GrpcRequest>>,
    {
        self.http_server().map_mode(|mode| Queue(with_timeout(mode.0.to_inspect())))
    }
}

impl<I, C> leaky_bucket::Builder<Queue<I>, C> {
    /// Sets up for a tonic `Channel`: counts time in the queue against `grpc-timeout`, and lets
    /// `grpc-retry-pushback-ms` in a response's headers pause the bucket.
    pub fn grpc(self) -> leaky_bucket::Builder<Queue<Inspect<GrpcRequest>>, GrpcClassifier>
    where
        I: Inspector<GrpcRequest>,
    {
        self.map_mode(|mode| Queue(with_timeout(mode.0.to_inspect()))).classifier(GrpcClassifier)
    }
}

impl<D, I, C, H> warmup::Builder<D, I, C, H> {
    /// Classifies by the [gRPC status](GrpcClassifier) in a response's headers.
    pub fn grpc(self) -> warmup::Builder<D, I, GrpcClassifier, H> {
        self.classifier(GrpcClassifier)
    }
}
