//! The service.

use std::{
    fmt::Debug,
    mem,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use tower_service::Service;

use super::{
    dedicated::Dedicated,
    future::{ResponseFuture, Route},
    handle::Handle,
    hook::{Backend, Hook, NoHook},
    router::Router,
};
use crate::{
    AnyRequest, BoxError, Classify, DefaultClassifier, Inspect, RejectReason, Rejected,
    admission::unreserve,
    macros::{debug_fields, inner_accessors},
    request::Inspector,
};

/// Sends each request to the shared backend `S` or the dedicated one `D`. Made by a
/// [`WarmupRoutingLayer`](super::WarmupRoutingLayer).
///
/// It is ready when shared is, and uses dedicated only if that is ready too. Once the plan has
/// ended and every request must go dedicated, it is ready when dedicated is.
pub struct WarmupRouting<S, D, I = AnyRequest, C = DefaultClassifier, H = NoHook> {
    pub(super) inner: S,
    pub(super) dedicated: Dedicated<D>,
    pub(super) router: Arc<Router>,
    pub(super) inspector: I,
    pub(super) classifier: C,
    pub(super) hook: H,
    /// The backend that the last `poll_ready` found ready.
    pub(super) ready: Option<Backend>,
    /// Shared failed when it was told that it would not be called. The next `poll_ready` says so.
    pub(super) shared_error: Option<BoxError>,
}

debug_fields!(WarmupRouting<S: Debug, D, I, C, H> {
    name: |it| &it.router.root.context.telemetry.identity.name,
    inner,
});

impl<S: Clone, D: Clone, I: Clone, C: Clone, H: Clone> Clone for WarmupRouting<S, D, I, C, H> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            dedicated: self.dedicated.clone(),
            router: self.router.clone(),
            inspector: self.inspector.clone(),
            classifier: self.classifier.clone(),
            hook: self.hook.clone(),
            ready: None,
            shared_error: None,
        }
    }
}

impl<S, D, I, C, H> WarmupRouting<S, D, I, C, H> {
    inner_accessors!();

    /// A handle to the warm-up that this service shares with its layer.
    pub fn handle(&self) -> Handle {
        Handle::new(self.router.clone())
    }

    #[inline]
    fn send_shared<Req, DF>(&mut self, request: Req, ready: Option<Backend>) -> Route<S::Future, DF>
    where
        S: Service<Req, Error: Into<BoxError>>,
    {
        // The plan was taken back from its end after `poll_ready`, which didn't ask shared.
        if ready == Some(Backend::Dedicated) {
            match self.inner.poll_ready(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(error)) => return Route::Failed { error: Some(error.into()) },
                Poll::Pending => {
                    let rejected = Rejected::new(RejectReason::Unavailable, None);
                    return Route::Failed { error: Some(rejected.into()) };
                }
            }
        }
        self.router.root.context.telemetry.routed(Backend::Shared);
        Route::Shared { future: self.inner.call(request) }
    }
}

impl<S, D, I, C, H, Req> Service<Req> for WarmupRouting<S, D, I, C, H>
where
    S: Service<Req, Error: Into<BoxError>>,
    D: Service<Req, Response = S::Response, Error: Into<BoxError> + 'static> + Clone,
    I: Inspector<Req>,
    C: Classify<S::Response, D::Error>,
    H: Hook<S::Response>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future, D::Future, C, H>;

    #[inline(always)]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.ready = None;
        self.shared_error.take().map_or(Ok(()), Err)?;
        let may_need_shared = self.inspector.get().is_some_and(Inspect::picks_backend);
        if self.router.needs_only_dedicated()
            && !may_need_shared
            && ready!(self.dedicated.poll_warm(cx, &self.router.root))
        {
            self.ready = Some(Backend::Dedicated);
        } else {
            self.dedicated.stop_waiting();
            ready!(self.inner.poll_ready(cx)).map_err(Into::into)?;
            self.ready = Some(Backend::Shared);
        }
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        let ready = mem::take(&mut self.ready);
        let (classifier, hook) = (self.classifier.clone(), self.hook.clone());
        self.router.start::<C, S::Response>();
        let mut ticket = self.router.route(
            &request,
            self.inspector.get(),
            #[inline(always)]
            |destination| {
                ready == Some(Backend::Dedicated) || self.dedicated.is_ready_now(destination)
            },
        );
        let route = if ticket.as_ref().is_some_and(|it| it.backend() == Backend::Dedicated) {
            let future = self.dedicated.call(request, self.router.pool.is_some());
            // A turn that shared has reserved for this request would hold up others.
            if ready == Some(Backend::Shared)
                && let Err(error) = unreserve(&mut self.inner)
            {
                self.shared_error = Some(error.into());
            }
            Route::Dedicated { future }
        } else {
            let route = self.send_shared(request, ready);
            if let Some(unused) = ticket.take_if(|_| matches!(route, Route::Failed { .. })) {
                unused.refund();
            }
            route
        };
        ResponseFuture { route, ticket, classifier, hook }
    }
}
