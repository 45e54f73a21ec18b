//! The service, in both modes.

use std::{
    fmt::Debug,
    task::{Context, Poll},
};

use tower_service::Service;

use super::{Handle, QueueFuture, ResponseFuture, gate::BucketGate};
use crate::{
    Backpressure, BoxError, Classify, DefaultClassifier, Queue,
    macros::{debug_fields, inner_accessors},
    request::Inspector,
    wait::Entrance,
};

/// Sends requests to `S` at an even rate. Made by a [`LeakyBucketLayer`](super::LeakyBucketLayer).
#[derive(Clone)]
pub struct LeakyBucket<S, M = Queue, C = DefaultClassifier> {
    pub(super) inner: S,
    pub(super) entrance: Entrance<BucketGate>,
    pub(super) mode: M,
    pub(super) classifier: C,
}

debug_fields!(LeakyBucket<S: Debug, M, C> { inner });

impl<S, M, C> LeakyBucket<S, M, C> {
    inner_accessors!();

    /// A handle to the bucket that this service shares with its layer.
    pub fn handle(&self) -> Handle {
        Handle { limiters: self.entrance.limiters.clone() }
    }
}

impl<S, Req, C> Service<Req> for LeakyBucket<S, Backpressure, C>
where
    S: Service<Req, Error: 'static>,
    C: Classify<S::Response, S::Error>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, C>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.entrance.poll_turn(cx, &mut self.inner)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let (future, pass) = self.entrance.call(&mut self.inner, request);
        ResponseFuture { future, pass, classifier: self.classifier.clone() }
    }
}

impl<S, Req, I, C> Service<Req> for LeakyBucket<S, Queue<I>, C>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    I: Inspector<Req>,
    C: Classify<S::Response, S::Error>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = QueueFuture<S, Req, C>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.entrance.poll_queue(cx, &mut self.inner)
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        let dispatch = self.entrance.enqueue(&mut self.inner, request, self.mode.0.get());
        QueueFuture { dispatch, classifier: self.classifier.clone() }
    }
}
