//! The response future.

use std::{
    future::Future,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;

use super::{Backend, Hook, NoHook, ticket::Ticket};
use crate::{
    BoxError, Classify, DefaultClassifier, classify::judge, guard::drop_on_panic,
    macros::debug_fields,
};

pin_project! {
    #[project = RouteProjection]
    pub(super) enum Route<SF, DF> {
        Shared { #[pin] future: SF },
        Dedicated { #[pin] future: DF },
        Failed { error: Option<BoxError> },
    }
}

pin_project! {
    /// The future of a [`WarmupRouting`](super::WarmupRouting), over those of its two backends.
    pub struct ResponseFuture<SF, DF, C = DefaultClassifier, H = NoHook> {
        #[pin]
        pub(super) route: Route<SF, DF>,
        pub(super) ticket: Option<Ticket>,
        pub(super) classifier: C,
        pub(super) hook: H,
    }
}

debug_fields!(ResponseFuture < SF, DF, C, H > {});

impl<SF, DF, C, H, T, SE, DE> Future for ResponseFuture<SF, DF, C, H>
where
    SF: Future<Output = Result<T, SE>>,
    DF: Future<Output = Result<T, DE>>,
    SE: Into<BoxError>,
    DE: Into<BoxError> + 'static,
    C: Classify<T, DE>,
    H: Hook<T>,
{
    type Output = Result<T, BoxError>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (backend, mut result) = match this.route.project() {
            RouteProjection::Shared { future } => {
                (Backend::Shared, ready!(future.poll(cx)).map_err(Into::into))
            }
            RouteProjection::Dedicated { future } => {
                let result = ready!(drop_on_panic(this.ticket, |_| future.poll(cx)));
                // A refusal by dedicated's own limiter stays charged. If it were refunded, the
                // coin would make up for it by sending ever more requests to be refused.
                if let Some(ticket) = this.ticket {
                    ticket.finish(Some(judge(this.classifier, &result)));
                }
                (Backend::Dedicated, result.map_err(Into::into))
            }
            RouteProjection::Failed { error } => {
                return Poll::Ready(Err(error.take().expect("polled after completion")));
            }
        };
        this.hook.on_result(backend, &mut result);
        Poll::Ready(result)
    }
}
