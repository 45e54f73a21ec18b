//! The response future.

use std::{
    future::Future,
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    backlog::InBacklog,
    member::{Conclude, Entries, Reading, Stackable, chain},
};
use crate::{
    BoxError, Rejected,
    admission::{Destination, Failure, InnerFailed},
    guard::{drop_on_panic, poll_holding},
    macros::debug_fields,
};

pin_project! {
    /// The future of a [`LimitStack`](super::LimitStack). Dropping it while it waits frees its
    /// places, and costs nothing.
    #[must_use = "futures do nothing unless they are polled"]
    pub struct ResponseFuture<S, Req, L>
    where
        S: Service<Req>,
        L: Stackable,
    {
        #[pin]
        pub(super) state: State<S, Req, L::Entries, S::Future>,
    }
}

debug_fields!(ResponseFuture<S: Service<Req>, Req, L: Stackable> {});

pin_project! {
    #[project = StateProjection]
    pub(super) enum State<S, Req, N, F> {
        Waiting { waiting: Option<Waiting<S, Req, N>> },
        Sent { #[pin] future: F, entries: Option<N> },
        Refused { rejected: Rejected },
    }
}

pub(super) struct Waiting<S, Req, N> {
    pub(super) entries: N,
    pub(super) inner: S,
    pub(super) request: Req,
    pub(super) reading: Reading<Req>,
    pub(super) place: InBacklog,
}

impl<S, Req, L> Future for ResponseFuture<S, Req, L>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    L: Stackable<Entries: Conclude<S::Response, S::Error>>,
{
    type Output = Result<<L::Entries as Conclude<S::Response, S::Error>>::Response, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            let sent = match state.as_mut().project() {
                StateProjection::Sent { future, entries } => {
                    let (result, entries) = ready!(poll_holding(future, entries, cx));
                    return Poll::Ready(entries.conclude(result).map_err(Into::into));
                }
                StateProjection::Waiting { waiting } => ready!(poll_wait(waiting, cx))?,
                StateProjection::Refused { rejected } => {
                    return Poll::Ready(Err(rejected.clone().into()));
                }
            };
            state.set(sent);
        }
    }
}

type Sent<S, Req, N> = State<S, Req, N, <S as Service<Req>>::Future>;

fn poll_wait<S, Req, N: Entries>(
    waiting: &mut Option<Waiting<S, Req, N>>,
    cx: &mut Context<'_>,
) -> Poll<Result<Sent<S, Req, N>, BoxError>>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
{
    let result = ready!(drop_on_panic(waiting, |waiting| {
        let Waiting { entries, inner, place, .. } =
            waiting.as_mut().expect("polled after completion");
        let mut inner = InnerService { inner, error: None, request: PhantomData };
        chain(entries).poll_admit(cx, place.terms(), &mut inner).map_err(|failure| match failure {
            Failure::Rejected(rejected) => rejected.into(),
            Failure::Inner(InnerFailed) => inner.error.expect("it was kept"),
        })
    }));
    let Waiting { mut entries, mut inner, mut request, reading, .. } =
        waiting.take().expect("it was just polled");
    result?;
    reading.shorten_timeout(&mut request);
    let future = inner.call(request);
    chain(&mut entries).leave();
    Poll::Ready(Ok(State::Sent { future, entries: Some(entries) }))
}

struct InnerService<'a, S, Req> {
    inner: &'a mut S,
    error: Option<BoxError>,
    request: PhantomData<Req>,
}

impl<S: Service<Req, Error: Into<BoxError>> + Clone, Req> Destination for InnerService<'_, S, Req> {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), InnerFailed>> {
        self.inner.poll_ready(cx).map_err(|error| {
            self.error = Some(error.into());
            InnerFailed
        })
    }

    fn release(&mut self) {
        *self.inner = self.inner.clone();
    }
}
