//! The service.

use std::{
    fmt::Debug,
    sync::Arc,
    task::{Context, Poll},
};

use tower_layer::Layer;
use tower_service::Service;

use super::{
    backlog::Backlog,
    future::{ResponseFuture, State, Waiting},
    layer::LimitStackLayer,
    member::{Conclude, Reader, Reading, Stackable, chain},
};
use crate::{
    BoxError,
    admission::Route,
    macros::{debug_fields, inner_accessors},
};

/// Sends requests to `S` when all limits of the stack `L` allow it. Made by a [`LimitStackLayer`].
pub struct LimitStack<S, L> {
    inner: S,
    limits: Arc<L>,
    backlog: Backlog,
    /// The same for all clones, which have the same inner service.
    route: Route,
    /// What `poll_ready` last heard from the inner service, until the next call.
    inner_readiness: Option<Poll<()>>,
}

debug_fields!(LimitStack<S: Debug, L: Debug> { limits, inner });

impl<S, L> LimitStack<S, L> {
    inner_accessors!();
}

impl<S: Clone, L> Clone for LimitStack<S, L> {
    fn clone(&self) -> Self {
        let (inner, limits) = (self.inner.clone(), self.limits.clone());
        Self {
            inner,
            limits,
            backlog: self.backlog.clone(),
            route: self.route,
            inner_readiness: None,
        }
    }
}

impl<S, A: Stackable, B: Stackable> Layer<S> for LimitStackLayer<A, B> {
    type Service = LimitStack<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        let (limits, backlog) = (Arc::new(self.clone()), self.backlog.clone());
        LimitStack { inner, limits, backlog, route: Route::unique(), inner_readiness: None }
    }
}

impl<S, L, Req> Service<Req> for LimitStack<S, L>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    L: Reader<Req, Entries: Conclude<S::Response, S::Error>>,
{
    type Response = <L::Entries as Conclude<S::Response, S::Error>>::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S, Req, L>;

    /// It never waits. If the inner service isn't ready, the request waits for it in the queue.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner_readiness = Some(self.inner.poll_ready(cx).map_err(Into::into)?);
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let mut reading = Reading::start();
        let mut entries = self.limits.read(&request, &mut reading);
        let (mut chain, readiness) = (chain(&mut entries), self.inner_readiness.take());
        let mut terms = self.backlog.terms(reading.terms(), self.route);
        if readiness == Some(Poll::Pending) {
            // The layer's services wait as one, which keeps their order fair, unless one is stalled.
            terms.stack_route = self.route;
        }
        if readiness == Some(Poll::Ready(())) && chain.try_admit(reading.now, terms) {
            let future = self.inner.call(request);
            return ResponseFuture { state: State::Sent { future, entries: Some(entries) } };
        }
        // Gives back whatever `poll_ready` reserved, which others can use in the meantime.
        self.inner = self.inner.clone();
        let state = match chain.join(terms) {
            Ok(()) => {
                let waiting = Waiting {
                    entries,
                    inner: self.inner.clone(),
                    request,
                    reading,
                    place: self.backlog.join(terms),
                };
                State::Waiting { waiting: Some(waiting) }
            }
            Err(rejected) => State::Refused { rejected },
        };
        ResponseFuture { state }
    }
}
