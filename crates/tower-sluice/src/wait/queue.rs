//! Queue mode: a request joins the line in `call`, and waits in its future.

use std::{
    future::Future,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    Entrance, Gate, Limiter, Observer,
    entrance::Readiness,
    line::Claim,
    list::Arrival,
    waiter::{Turn, Waiter},
};
use crate::{
    clock::NEVER,
    error::{BoxError, Rejected},
    request::{Inspect, ShortenTimeout},
};

impl<G: Gate> Entrance<G> {
    /// `poll_ready` in queue mode. It never waits, and leaves the inner service to any waiters.
    #[inline]
    pub(crate) fn poll_queue<S, Req>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut S,
    ) -> Poll<Result<(), BoxError>>
    where
        S: Service<Req, Error: Into<BoxError>>,
    {
        if self.limiters.main().waiting() == 0 || !matches!(self.readiness, Readiness::Idle) {
            let ready = inner.poll_ready(cx).map_err(Into::into)?.is_ready();
            self.readiness = Readiness::Polled { ready };
        }
        Poll::Ready(Ok(()))
    }

    /// `call` in queue mode.
    #[inline]
    pub(crate) fn enqueue<S: Service<Req> + Clone, Req>(
        &mut self,
        inner: &mut S,
        request: Req,
        inspect: Option<&Inspect<Req>>,
    ) -> Dispatch<G, S, Req, S::Future> {
        let keyed = inspect.and_then(|it| it.with_key(&request, |key| self.limiters.for_key(key)));
        let limiter = keyed.as_ref().unwrap_or_else(|| self.limiters.main());
        let deadline = inspect.and_then(|it| it.deadline(&request));
        let arrival = Arrival {
            origin: self.origin,
            cost: inspect.map_or(1, |it| it.cost(&request)),
            deadline: deadline.map_or(NEVER, |deadline| limiter.clock.time_of(deadline)),
        };

        let readiness = mem::replace(&mut self.readiness, Readiness::Idle);
        let ready = matches!(readiness, Readiness::Polled { ready: true });
        let joined = if ready && deadline.is_none() && limiter.try_admit(arrival.cost) {
            Ok(None)
        } else {
            limiter.join(arrival, ready)
        };
        let Some(joined) = joined.transpose() else {
            return Dispatch::send(limiter, inner, request, Duration::ZERO);
        };

        let waiter = joined.map(|key| Waiter::new(limiter.clone(), key, false));
        if let Readiness::Polled { .. } = readiness {
            // Gives back whatever `poll_ready` reserved, which others can use in the meantime.
            *inner = inner.clone();
        }
        match waiter {
            Ok(waiter) => {
                let shorten = inspect.and_then(Inspect::shorten_timeout);
                let queued = Queued { waiter, inner: inner.clone(), request, shorten };
                Dispatch::Waiting { queued: Some(Box::new(queued)) }
            }
            Err(rejected) => Dispatch::refuse(limiter, rejected),
        }
    }
}

pub(crate) struct Queued<G: Gate, S, Req> {
    waiter: Waiter<G>,
    inner: S,
    request: Req,
    shorten: Option<ShortenTimeout<Req>>,
}

pin_project! {
    /// A request in queue mode, on its way to being answered by the future `F`.
    #[project = DispatchProjection]
    pub(crate) enum Dispatch<G: Gate, S, Req, F> {
        // Boxed so that requests that don't wait have a small future.
        Waiting { queued: Option<Box<Queued<G, S, Req>>> },
        Sent { #[pin] future: F, pass: Option<G::Pass> },
        Refused { rejected: Rejected },
    }
}

/// The inner service's result, with the pass that the request had.
type Answer<G, S, Req> =
    (Result<<S as Service<Req>>::Response, <S as Service<Req>>::Error>, <G as Gate>::Pass);

impl<G: Gate, S: Service<Req>, Req> Dispatch<G, S, Req, S::Future> {
    #[inline]
    fn send(limiter: &Arc<Limiter<G>>, inner: &mut S, request: Req, waited: Duration) -> Self {
        let pass = Some(G::pass(limiter));
        limiter.shared.line_metrics().released(waited);
        Self::Sent { future: inner.call(request), pass }
    }

    fn refuse(limiter: &Limiter<G>, rejected: Rejected) -> Self {
        limiter.shared.line_metrics().rejected(rejected.reason());
        Self::Refused { rejected: rejected.by_rate_limit(G::LIMITS_RATE) }
    }

    #[inline]
    pub(crate) fn poll(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Answer<G, S, Req>, BoxError>>
    where
        S::Error: Into<BoxError>,
    {
        loop {
            let next = match self.as_mut().project() {
                DispatchProjection::Sent { future, pass } => {
                    return poll_holding(future, pass, cx).map(Ok);
                }
                DispatchProjection::Waiting { queued } => ready!(Self::poll_wait(queued, cx))?,
                DispatchProjection::Refused { rejected } => {
                    return Poll::Ready(Err(rejected.clone().into()));
                }
            };
            self.set(next);
        }
    }

    fn poll_wait(
        place: &mut Option<Box<Queued<G, S, Req>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self, BoxError>>
    where
        S::Error: Into<BoxError>,
    {
        let mut queued = place.take().expect("polled after completion");
        let Queued { waiter, inner, .. } = &mut *queued;
        let Poll::Ready(turn) = waiter.poll(cx, Claim::Admit, |cx| inner.poll_ready(cx)) else {
            *place = Some(queued);
            return Poll::Pending;
        };
        let Queued { waiter, mut inner, mut request, shorten } = *queued;
        Poll::Ready(match turn {
            Turn::Taken { waited, .. } => {
                if let Some(shorten) = shorten {
                    shorten(&mut request, waited);
                }
                Ok(Self::send(&waiter.limiter, &mut inner, request, waited))
            }
            Turn::Refused(rejected) => Ok(Self::refuse(&waiter.limiter, rejected)),
            Turn::InnerFailed(error) => Err(error.into()),
        })
    }
}

/// Polls `future`, and gives up `pass` with its output.
///
/// The pass is on the stack meanwhile, so a panic drops it even if the future is kept alive.
#[inline]
pub(crate) fn poll_holding<F: Future, P>(
    future: Pin<&mut F>,
    pass: &mut Option<P>,
    cx: &mut Context<'_>,
) -> Poll<(F::Output, P)> {
    let held = pass.take().expect("polled after completion");
    match future.poll(cx) {
        Poll::Ready(output) => Poll::Ready((output, held)),
        Poll::Pending => {
            *pass = Some(held);
            Poll::Pending
        }
    }
}
