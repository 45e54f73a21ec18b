//! The response futures.

use std::{
    future::Future,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::charge::Charge;
use crate::{BoxError, Classify, DefaultClassifier, admission::Dispatch, macros::debug_fields};

pin_project! {
    /// The future of a [`LeakyBucket`](super::LeakyBucket) in back-pressure mode.
    #[must_use = "futures do nothing unless they are polled"]
    pub struct ResponseFuture<F, C = DefaultClassifier> {
        #[pin]
        pub(super) future: F,
        pub(super) charge: Option<Charge>,
        pub(super) classifier: C,
    }
}

debug_fields!(ResponseFuture < F, C > {});

impl<F, C, T, E> Future for ResponseFuture<F, C>
where
    F: Future<Output = Result<T, E>>,
    C: Classify<T, E>,
    E: 'static,
{
    type Output = F::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let result = ready!(this.future.poll(cx));
        if let Some(charge) = this.charge.take() {
            charge.conclude(&result, this.classifier);
        }
        Poll::Ready(result)
    }
}

pin_project! {
    /// The future of a [`LeakyBucket`](super::LeakyBucket) in queue mode. Dropping it while it
    /// waits frees its place, and costs no slot.
    #[must_use = "futures do nothing unless they are polled"]
    pub struct QueueFuture<S, Req, C = DefaultClassifier>
    where
        S: Service<Req>,
    {
        #[pin]
        pub(super) dispatch: Dispatch<Charge, S, Req, S::Future>,
        pub(super) classifier: C,
    }
}

debug_fields!(QueueFuture<S: Service<Req>, Req, C> {});

impl<S, Req, C> Future for QueueFuture<S, Req, C>
where
    S: Service<Req, Error: Into<BoxError> + 'static>,
    C: Classify<S::Response, S::Error>,
{
    type Output = Result<S::Response, BoxError>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (result, charge) = ready!(this.dispatch.poll(cx))?;
        charge.conclude(&result, this.classifier);
        Poll::Ready(result.map_err(Into::into))
    }
}
