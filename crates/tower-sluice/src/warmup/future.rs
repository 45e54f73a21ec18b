//! The response future.

use std::{
    future::Future,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;

use super::{
    hook::{Backend, Hook, NoHook},
    ticket::{End, Ticket},
};
use crate::{
    BoxError, Classify, DefaultClassifier, Outcome, classify::is_refusal, guard::drop_on_panic,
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
        let (backend, member, mut result) = match this.route.project() {
            RouteProjection::Shared { future } => {
                let result = ready!(drop_on_panic(this.ticket, |_| future.poll(cx)));
                let result = match (this.ticket, result.map_err(Into::into)) {
                    (None, result) => result,
                    // The classifier takes only dedicated's type of error.
                    (Some(ticket), Ok(response)) => {
                        finish(ticket, this.classifier, Ok::<T, DE>(response))
                    }
                    (Some(ticket), error) => {
                        let is_refusal = is_refusal(&error);
                        ticket.finish(if is_refusal {
                            End::Refused
                        } else {
                            End::Error(Outcome::Ignore)
                        });
                        error
                    }
                };
                (Backend::Shared, None, result)
            }
            RouteProjection::Dedicated { future } => {
                let result = ready!(drop_on_panic(this.ticket, |_| future.poll(cx)));
                let member = this.ticket.as_ref().and_then(|ticket| ticket.member().cloned());
                let result = match this.ticket {
                    Some(ticket) => finish(ticket, this.classifier, result),
                    None => result.map_err(Into::into),
                };
                (Backend::Dedicated, member, result)
            }
            RouteProjection::Failed { error } => {
                return Poll::Ready(Err(error.take().expect("polled after completion")));
            }
        };
        this.hook.on_result(backend, &mut result);
        if let Some(member) = member {
            this.hook.on_member(&member, &mut result);
        }
        Poll::Ready(result)
    }
}

#[inline(always)]
fn finish<T, E: Into<BoxError> + 'static>(
    ticket: &mut Ticket,
    classifier: &impl Classify<T, E>,
    result: Result<T, E>,
) -> Result<T, BoxError> {
    ticket.finish(match result {
        Ok(_) => End::Response(classifier.classify(&result)),
        // A refusal by dedicated's own limiter stays charged. If it were refunded, the coin would
        // make up for it by sending ever more requests to be refused.
        Err(_) if is_refusal(&result) => End::Refused,
        Err(_) => End::Error(classifier.classify(&result)),
    });
    result.map_err(Into::into)
}
