//! The service, in both modes.

use std::{
    fmt::Debug,
    task::{Context, Poll},
};

use tower::load::Load;
use tower_service::Service;

use super::{Handle, Hold, QueueFuture, ResponseFuture, UntilResponse, policy::ConcurrencyPolicy};
use crate::{
    Backpressure, BoxError, Classify, DefaultClassifier, Queue,
    admission::ServiceState,
    macros::{debug_fields, inner_accessors},
    request::Inspector,
};

/// Limits the requests in flight to `S`. Made by an
/// [`AdaptiveConcurrencyLimitLayer`](super::AdaptiveConcurrencyLimitLayer).
#[derive(Clone)]
pub struct AdaptiveConcurrencyLimit<S, M = Backpressure, C = DefaultClassifier, H = UntilResponse> {
    pub(super) inner: S,
    pub(super) state: ServiceState<ConcurrencyPolicy>,
    pub(super) mode: M,
    pub(super) classifier: C,
    pub(super) hold: H,
}

debug_fields!(AdaptiveConcurrencyLimit<S: Debug, M, C, H> { name: |it| it.state.limiters.name(), inner });

impl<S, M, C, H> AdaptiveConcurrencyLimit<S, M, C, H> {
    inner_accessors!();

    /// A handle to the limit that this service shares with its layer.
    pub fn handle(&self) -> Handle {
        Handle { limiters: self.state.limiters.clone() }
    }

    #[inline]
    fn check_classifier<T>(&self) {
        self.state.limiters.main().telemetry.check_classifier::<C, T>();
    }
}

impl<S, Req, C, H> Service<Req> for AdaptiveConcurrencyLimit<S, Backpressure, C, H>
where
    S: Service<Req, Error: 'static>,
    C: Classify<S::Response, S::Error>,
    H: Hold<S::Response>,
{
    type Response = H::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, C, H>;

    #[inline(always)]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.state.poll_reserve(cx, &mut self.inner)
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        self.check_classifier::<S::Response>();
        let slot = self.state.redeem();
        let future = self.inner.call(request);
        let (classifier, hold) = (self.classifier.clone(), self.hold.clone());
        ResponseFuture { future, slot: Some(slot), classifier, hold }
    }
}

impl<S, Req, I, C, H> Service<Req> for AdaptiveConcurrencyLimit<S, Queue<I>, C, H>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    I: Inspector<Req>,
    C: Classify<S::Response, S::Error>,
    H: Hold<S::Response>,
{
    type Response = H::Response;
    type Error = BoxError;
    type Future = QueueFuture<S, Req, C, H>;

    #[inline(always)]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.state.poll_queue(cx, &mut self.inner)
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        self.check_classifier::<S::Response>();
        let dispatch = self.state.dispatch(&mut self.inner, request, self.mode.0.get());
        QueueFuture { dispatch, classifier: self.classifier.clone(), hold: self.hold.clone() }
    }
}

/// The requests in flight and waiting, as a share of the limit: 1.0 is full.
///
/// Requests that have a key don't count.
impl<S, M, C, H> Load for AdaptiveConcurrencyLimit<S, M, C, H> {
    type Metric = f64;

    fn load(&self) -> f64 {
        let queue = &mut self.state.limiters.main().lock().queue;
        (queue.waiting() + queue.policy().in_flight) as f64 / queue.policy().control.limit() as f64
    }
}
