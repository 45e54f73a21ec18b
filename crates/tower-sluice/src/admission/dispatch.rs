//! The tower adapter for queue mode: a request joins the queue in `call`, and waits in its future.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    limiter::LimiterRef,
    rules::Request,
    service::{Readiness, ServiceState},
    settings::Limit,
    waiter::{Failure, Pass, Waiter, exempt},
};
use crate::{
    clock::NEVER,
    error::{BoxError, Rejected},
    guard::{drop_on_panic, poll_holding},
    request::{Inspect, ShortenTimeout},
};

impl<L: Limit> ServiceState<L> {
    /// `poll_ready` in queue mode. It never waits, and leaves the inner service to any waiters.
    #[inline(always)]
    pub(crate) fn poll_queue<S, Req>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut S,
    ) -> Poll<Result<(), BoxError>>
    where
        S: Service<Req, Error: Into<BoxError>>,
    {
        if !self.limiters.main().has_backlog() || !matches!(self.readiness, Readiness::Idle) {
            self.readiness = match inner.poll_ready(cx).map_err(Into::into)? {
                Poll::Ready(()) => Readiness::InnerReady,
                Poll::Pending => Readiness::InnerPending,
            };
        }
        Poll::Ready(Ok(()))
    }

    /// `call` in queue mode. Returning the future through memory would double its cost, so it is
    /// always inlined, and what a waiter needs is not.
    #[inline(always)]
    pub(crate) fn dispatch<P: Pass<Limit = L>, S: Service<Req> + Clone, Req>(
        &mut self,
        inner: &mut S,
        request: Req,
        inspect: Option<&Inspect<Req>>,
    ) -> Dispatch<P, S, Req, S::Future> {
        let was_polled = !matches!(self.readiness, Readiness::Idle);
        let is_inner_ready = matches!(self.readiness, Readiness::InnerReady);
        self.readiness = Readiness::Idle;
        let mut facts = Request::plain(self.route);
        let (keyed, now) = match inspect {
            None => (None, None),
            Some(inspect) if inspect.is_exempt(&request) => {
                return bypass(self.limiters.main_ref(), inner, is_inner_ready, request);
            }
            Some(inspect) => {
                let clock = self.limiters.main().clock();
                facts.cost = inspect.cost(&request);
                facts.deadline = inspect.deadline(&request).map_or(NEVER, |it| clock.time_of(it));
                facts.class = self.limiters.classes().of_request(inspect, &request);
                let now = clock.now();
                let keyed = inspect.with_key(&request, |key| self.limiters.for_key_at(key, now));
                (keyed, Some(now))
            }
        };
        let limiter = keyed.as_deref().unwrap_or(self.limiters.main());
        if is_inner_ready && let Some(receipt) = limiter.try_admit(&facts, now) {
            let pass = Some(P::new(
                keyed.unwrap_or_else(|| self.limiters.main_ref()),
                receipt,
                facts.cost,
            ));
            return Dispatch::Sent { future: inner.call(request), pass };
        }
        if was_polled {
            // Gives back whatever `poll_ready` reserved, which others can use in the meantime.
            *inner = inner.clone();
        }
        match join(keyed.unwrap_or_else(|| self.limiters.main_ref()), facts) {
            Ok(waiter) => {
                let shorten = inspect.and_then(Inspect::shorten_timeout);
                let queued = Queued { waiter, inner: inner.clone(), request, shorten };
                Dispatch::Waiting { queued: Some(queued) }
            }
            Err(rejected) => Dispatch::Refused { rejected },
        }
    }
}

/// Sends an exempt request as soon as the inner service is ready.
#[inline(never)]
fn bypass<P: Pass, S: Service<Req> + Clone, Req>(
    limiter: LimiterRef<P::Limit>,
    inner: &mut S,
    is_inner_ready: bool,
    request: Req,
) -> Dispatch<P, S, Req, S::Future> {
    if is_inner_ready {
        return Dispatch::Sent { future: inner.call(request), pass: Some(exempt(limiter)) };
    }
    // The one that was polled may have a place in some queue, which this request can use.
    let fresh = inner.clone();
    let inner = mem::replace(inner, fresh);
    let queued = Queued { waiter: Waiter::new(limiter), inner, request, shorten: None };
    Dispatch::Waiting { queued: Some(queued) }
}

#[inline(never)]
fn join<L: Limit>(limiter: LimiterRef<L>, request: Request) -> Result<Waiter<L>, Rejected> {
    let mut waiter = Waiter::new(limiter);
    waiter.join(request).map(|()| waiter)
}

pub(crate) struct Queued<L: Limit, S, Req> {
    /// That of an exempt request has not joined.
    waiter: Waiter<L>,
    inner: S,
    request: Req,
    shorten: Option<ShortenTimeout<Req>>,
}

pin_project! {
    /// A request in queue mode, on its way to being answered by the future `F`.
    #[project = DispatchProjection]
    pub(crate) enum Dispatch<P: Pass, S, Req, F> {
        Waiting { queued: Option<Queued<P::Limit, S, Req>> },
        Sent { #[pin] future: F, pass: Option<P> },
        Refused { rejected: Rejected },
    }
}

/// The inner service's result, with the pass that the request had.
type Answer<P, S, Req> = (Result<<S as Service<Req>>::Response, <S as Service<Req>>::Error>, P);

impl<P: Pass, S: Service<Req, Error: Into<BoxError>>, Req> Dispatch<P, S, Req, S::Future> {
    #[inline(always)]
    pub(crate) fn poll(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Answer<P, S, Req>, BoxError>> {
        loop {
            let sent = match self.as_mut().project() {
                DispatchProjection::Sent { future, pass } => {
                    return poll_holding(future, pass, cx).map(Ok);
                }
                DispatchProjection::Waiting { queued } => ready!(Self::poll_wait(queued, cx))?,
                DispatchProjection::Refused { rejected } => {
                    return Poll::Ready(Err(rejected.clone().into()));
                }
            };
            self.set(sent);
        }
    }

    #[inline(never)]
    fn poll_wait(
        queued: &mut Option<Queued<P::Limit, S, Req>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self, BoxError>> {
        let result = ready!(drop_on_panic(queued, |queued| {
            let Queued { waiter, inner, .. } = queued.as_mut().expect("polled after completion");
            let mut poll_inner =
                |cx: &mut Context<'_>| inner.poll_ready(cx).map_err(Failure::Inner);
            match waiter.id() {
                Some(_) => waiter.poll_admit(cx, poll_inner),
                None => {
                    poll_inner(cx).map_ok(|()| (exempt(waiter.limiter.clone()), Duration::ZERO))
                }
            }
        }));
        // The waiter is dropped after the call, which lets the next one follow.
        let Queued { waiter: _waiter, mut inner, mut request, shorten } =
            queued.take().expect("it was just polled");
        let (pass, waited) = result.map_err(Failure::boxed)?;
        if let Some(shorten) = shorten {
            shorten(&mut request, waited);
        }
        Poll::Ready(Ok(Self::Sent { future: inner.call(request), pass: Some(pass) }))
    }
}

impl<E: Into<BoxError>> Failure<E> {
    pub(crate) fn boxed(self) -> BoxError {
        match self {
            Self::Rejected(rejected) => rejected.into(),
            Self::Inner(error) => error.into(),
        }
    }
}
