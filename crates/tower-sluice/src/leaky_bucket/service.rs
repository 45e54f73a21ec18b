//! The service, in both modes.

use std::{
    fmt::Debug,
    task::{Context, Poll},
    time::Duration,
};

use tower::load::Load;
use tower_service::Service;

use super::{Handle, QueueFuture, ResponseFuture, policy::RatePolicy};
use crate::{
    Backpressure, BoxError, Classify, DefaultClassifier, Queue,
    admission::{NextSlot, ServiceState},
    macros::{debug_fields, inner_accessors},
    request::Inspector,
};

/// Sends requests to `S` at an even rate. Made by a [`LeakyBucketLayer`](super::LeakyBucketLayer).
#[derive(Clone)]
pub struct LeakyBucket<S, M = Queue, C = DefaultClassifier> {
    pub(super) inner: S,
    pub(super) state: ServiceState<RatePolicy>,
    pub(super) mode: M,
    pub(super) classifier: C,
}

debug_fields!(LeakyBucket<S: Debug, M, C> { name: |it| it.state.limiters.name(), inner });

impl<S, M, C> LeakyBucket<S, M, C> {
    inner_accessors!();

    /// A handle to the bucket that this service shares with its layer.
    pub fn handle(&self) -> Handle {
        Handle { limiters: self.state.limiters.clone() }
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

    #[inline(always)]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.state.poll_reserve(cx, &mut self.inner)
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        let charge = Some(self.state.redeem());
        ResponseFuture {
            future: self.inner.call(request),
            charge,
            classifier: self.classifier.clone(),
        }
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

    #[inline(always)]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.state.poll_queue(cx, &mut self.inner)
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        let dispatch = self.state.dispatch(&mut self.inner, request, self.mode.0.get());
        QueueFuture { dispatch, classifier: self.classifier.clone() }
    }
}

/// How long a new request would wait for its slot. `Duration::MAX` if that isn't known.
///
/// Requests that have a key don't count.
impl<S, M, C> Load for LeakyBucket<S, M, C> {
    type Metric = Duration;

    fn load(&self) -> Duration {
        let queue = &mut self.state.limiters.main().lock().queue;
        match queue.next_slot() {
            NextSlot::Now => Duration::ZERO,
            NextSlot::At(time) => time.saturating_sub(queue.now()),
            NextSlot::Unknown | NextSlot::Unavailable => Duration::MAX,
        }
    }
}
