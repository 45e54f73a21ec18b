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
        if self.limiters.main().may_be_clear() || !matches!(self.readiness, Readiness::Idle) {
            let ready = inner.poll_ready(cx).map_err(Into::into)?.is_ready();
            self.readiness = Readiness::Polled { ready };
        }
        Poll::Ready(Ok(()))
    }

    /// `call` in queue mode. Returning the future through memory would double its cost, so it is
    /// always inlined, and what a waiter needs is not.
    #[inline(always)]
    pub(crate) fn enqueue<S: Service<Req> + Clone, Req>(
        &mut self,
        inner: &mut S,
        request: Req,
        inspect: Option<&Inspect<Req>>,
    ) -> Dispatch<G, S, Req, S::Future> {
        let was_polled = matches!(self.readiness, Readiness::Polled { .. });
        let ready = matches!(self.readiness, Readiness::Polled { ready: true });
        self.readiness = Readiness::Idle;
        let main = self.limiters.main();
        if inspect.is_none() && ready && main.door.try_enter() {
            return Dispatch::send(main, inner, request, Duration::ZERO);
        }

        let keyed = inspect.and_then(|it| it.with_key(&request, |key| self.limiters.for_key(key)));
        let limiter = keyed.as_ref().unwrap_or(main);
        let joined = self.join(limiter, ready, &request, inspect);
        let Some(joined) = joined.transpose() else {
            return Dispatch::send(limiter, inner, request, Duration::ZERO);
        };
        if was_polled {
            // Gives back whatever `poll_ready` reserved, which others can use in the meantime.
            *inner = inner.clone();
        }
        match joined {
            Ok(waiter) => {
                let shorten = inspect.and_then(Inspect::shorten_timeout);
                let queued = Queued { waiter, inner: inner.clone(), request, shorten };
                Dispatch::Waiting { queued: Some(queued) }
            }
            Err(rejected) => Dispatch::refuse(limiter, rejected),
        }
    }

    /// Returns no waiter if the request was admitted.
    #[inline(never)]
    fn join<Req>(
        &self,
        limiter: &Arc<Limiter<G>>,
        ready: bool,
        request: &Req,
        inspect: Option<&Inspect<Req>>,
    ) -> Result<Option<Waiter<G>>, Rejected> {
        let deadline = inspect.and_then(|it| it.deadline(request));
        let arrival = Arrival {
            origin: self.origin,
            cost: inspect.map_or(1, |it| it.cost(request)),
            deadline: deadline.map_or(NEVER, |deadline| limiter.clock.time_of(deadline)),
        };
        if ready && deadline.is_none() && arrival.cost == 1 && limiter.door.try_enter() {
            return Ok(None);
        }
        Ok(limiter.join(arrival, ready)?.map(|key| Waiter::new(limiter.clone(), key, false)))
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
        Waiting { queued: Option<Queued<G, S, Req>> },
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

    #[inline(never)]
    fn poll_wait(
        place: &mut Option<Queued<G, S, Req>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self, BoxError>>
    where
        S::Error: Into<BoxError>,
    {
        let guard = DropOnPanic(&mut *place);
        let Queued { waiter, inner, .. } = guard.0.as_mut().expect("polled after completion");
        let poll = waiter.poll(cx, Claim::Admit, |cx| inner.poll_ready(cx));
        mem::forget(guard);
        let turn = ready!(poll);
        let Queued { waiter, mut inner, mut request, shorten } =
            place.take().expect("it was just polled");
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
#[inline]
pub(crate) fn poll_holding<F: Future, P>(
    future: Pin<&mut F>,
    pass: &mut Option<P>,
    cx: &mut Context<'_>,
) -> Poll<(F::Output, P)> {
    let output = ready!(poll_guarded(future, pass, cx));
    Poll::Ready((output, pass.take().expect("polled after completion")))
}

/// Polls `future`. If that panics, `pass` is dropped even if the future is kept alive.
#[inline]
pub(crate) fn poll_guarded<F: Future, P>(
    future: Pin<&mut F>,
    pass: &mut Option<P>,
    cx: &mut Context<'_>,
) -> Poll<F::Output> {
    let guard = DropOnPanic(pass);
    let poll = future.poll(cx);
    mem::forget(guard);
    poll
}

/// Empties the option unless it is forgotten, which a panic prevents.
struct DropOnPanic<'a, P>(&'a mut Option<P>);

impl<P> Drop for DropOnPanic<'_, P> {
    fn drop(&mut self) {
        *self.0 = None;
    }
}
