//! The response futures, which report each request's outcome.

use std::{
    future::Future,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{Hold, Slot, UntilResponse};
use crate::{
    BoxError, Classify, DefaultClassifier, admission::Dispatch, guard::poll_holding,
    macros::debug_fields,
};

pin_project! {
    /// The future of an [`AdaptiveConcurrencyLimit`](super::AdaptiveConcurrencyLimit) in
    /// back-pressure mode. Dropping it frees the request's slot.
    #[must_use = "futures do nothing unless they are polled"]
    pub struct ResponseFuture<F, C = DefaultClassifier, H = UntilResponse> {
        #[pin]
        pub(super) future: F,
        pub(super) slot: Option<Slot>,
        pub(super) classifier: C,
        pub(super) hold: H,
    }
}

debug_fields!(ResponseFuture < F, C, H > { slot });

impl<F, C, H, T, E> Future for ResponseFuture<F, C, H>
where
    F: Future<Output = Result<T, E>>,
    C: Classify<T, E>,
    H: Hold<T>,
    E: 'static,
{
    type Output = Result<H::Response, E>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (result, slot) = ready!(poll_holding(this.future, this.slot, cx));
        Poll::Ready(slot.conclude(result, this.classifier, this.hold))
    }
}

pin_project! {
    /// The future of an [`AdaptiveConcurrencyLimit`](super::AdaptiveConcurrencyLimit) in queue
    /// mode. Dropping it frees the request's place in the queue, or its slot.
    #[must_use = "futures do nothing unless they are polled"]
    pub struct QueueFuture<S, Req, C = DefaultClassifier, H = UntilResponse>
    where
        S: Service<Req>,
    {
        #[pin]
        pub(super) dispatch: Dispatch<Slot, S, Req, S::Future>,
        pub(super) classifier: C,
        pub(super) hold: H,
    }
}

debug_fields!(QueueFuture<S: Service<Req>, Req, C, H> {});

impl<S, Req, C, H> Future for QueueFuture<S, Req, C, H>
where
    S: Service<Req, Error: Into<BoxError> + 'static>,
    C: Classify<S::Response, S::Error>,
    H: Hold<S::Response>,
{
    type Output = Result<H::Response, BoxError>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (result, slot) = ready!(this.dispatch.poll(cx))?;
        Poll::Ready(slot.conclude(result, this.classifier, this.hold).map_err(Into::into))
    }
}
