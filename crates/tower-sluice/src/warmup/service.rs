//! The service.

use std::{
    fmt::Debug,
    mem,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use tower_service::Service;

use super::{
    Backend, Handle, Hook, NoHook, ResponseFuture, future::Route, router::Router, ticket::Ticket,
};
use crate::{
    AnyRequest, BoxError, Classify, DefaultClassifier, Inspect, RejectReason, Rejected,
    admission::unreserve,
    macros::{debug_fields, inner_accessors},
    request::Inspector,
    sync::Mutex,
};

/// The dedicated service, and the original from which a failed one is replaced.
#[derive(Clone)]
pub(super) struct Dedicated<D> {
    live: Option<D>,
    original: Arc<Mutex<D>>,
}

impl<D: Clone> Dedicated<D> {
    pub(super) fn new(original: Arc<Mutex<D>>) -> Self {
        let live = Some(original.lock().clone());
        Self { live, original }
    }

    /// Resolves to the ready service, or to `None` while it is broken.
    #[inline(always)]
    fn poll_ready<Req>(&mut self, cx: &mut Context<'_>, router: &Router) -> Poll<Option<&mut D>>
    where
        D: Service<Req, Error: Into<BoxError>>,
    {
        if router.is_dedicated_broken() {
            return Poll::Ready(None);
        }
        let live = self.live.get_or_insert_with(|| self.original.lock().clone());
        match ready!(live.poll_ready(cx)) {
            Ok(()) => router.dedicated_is_ready(),
            Err(error) => {
                self.live = None;
                router.dedicated_broke(&error.into());
            }
        }
        Poll::Ready(self.live.as_mut())
    }
}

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

debug_fields!(WarmupRouting<S: Debug, D, I, C, H> { inner });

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

    /// Gives the request back if dedicated isn't ready for it.
    #[inline(always)]
    fn try_dedicated<Req>(&mut self, request: Req, ready: Option<Backend>) -> Result<D::Future, Req>
    where
        D: Service<Req, Error: Into<BoxError>> + Clone,
    {
        // Dedicated is asked only now, so that it reserves nothing for requests that it won't get.
        let dedicated = match ready {
            Some(Backend::Dedicated) => Poll::Ready(self.dedicated.live.as_mut()),
            _ => self.dedicated.poll_ready(&mut Context::from_waker(Waker::noop()), &self.router),
        };
        if let Poll::Ready(Some(dedicated)) = dedicated {
            self.router.context.telemetry.routed(Backend::Dedicated);
            return Ok(dedicated.call(request));
        }
        if dedicated.is_pending() {
            // Nobody will poll it again in time, so it must not keep a place in any line.
            self.dedicated.live = self.dedicated.live.clone();
        }
        Err(request)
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
        self.router.context.telemetry.routed(Backend::Shared);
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
        if self.router.main.is_uncapped()
            && !may_need_shared
            && ready!(self.dedicated.poll_ready(cx, &self.router)).is_some()
        {
            self.ready = Some(Backend::Dedicated);
        } else {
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
        let mut ticket = self.router.route(&request, self.inspector.get());
        let tried =
            if ticket.is_some() { self.try_dedicated(request, ready) } else { Err(request) };
        let route = match tried {
            Ok(future) => {
                // A turn that shared has reserved for this request would hold up others.
                if ready == Some(Backend::Shared)
                    && let Err(error) = unreserve(&mut self.inner)
                {
                    self.shared_error = Some(error.into());
                }
                Route::Dedicated { future }
            }
            Err(request) => {
                ticket.iter_mut().for_each(Ticket::refund);
                self.send_shared(request, ready)
            }
        };
        ResponseFuture { route, ticket, classifier, hook }
    }
}
