//! Answering refusals on a server.

use std::{
    convert::Infallible,
    fmt::Debug,
    future::Future,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Response, StatusCode, header::RETRY_AFTER};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::rate_limit_headers::whole_seconds;
use crate::{
    BoxError, RejectReason, Rejected,
    macros::{debug_fields, inner_accessors},
};

/// Turns the errors of the layers beneath it into responses, so that axum's `Router::layer` takes
/// them with no error handler.
///
/// | Error | Status |
/// |---|---|
/// | a refusal [by a rate](Rejected::is_rate_limit) | 429 |
/// | any other [`Rejected`], tower's timeout | 503 |
/// | anything else | 500, and the error is logged |
///
/// Refusals have a `Retry-After`, in whole seconds rounded up, unless no retry could succeed.
/// The body is empty unless you [give one](Self::body), and the `Rejected` is in the response's
/// extensions. [`rate_limit_headers`](Self::rate_limit_headers) tells clients what they have left.
///
/// ```
/// use std::time::Duration;
/// use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
/// use tower_sluice::{LeakyBucketLayer, http::RejectionResponseLayer};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let server = ServiceBuilder::new()
///     .layer(RejectionResponseLayer::new())
///     .layer(LeakyBucketLayer::builder().rate(1, Duration::from_secs(60)).capacity(1).build()?)
///     .service(service_fn(|()| async { Ok::<_, BoxError>(http::Response::new(String::new())) }));
///
/// assert_eq!(server.clone().oneshot(()).await?.status(), 200);
/// assert_eq!(server.oneshot(()).await?.status(), 429);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct RejectionResponseLayer;

impl RejectionResponseLayer {
    /// The layer. Put it outside the limiters.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for RejectionResponseLayer {
    type Service = RejectionResponse<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RejectionResponse { inner, failure: None }
    }
}

/// The service of a [`RejectionResponseLayer`].
pub struct RejectionResponse<S> {
    inner: S,
    /// An error from `poll_ready`, which the next call answers.
    failure: Option<BoxError>,
}

debug_fields!(RejectionResponse<S: Debug> { inner });

impl<S: Clone> Clone for RejectionResponse<S> {
    fn clone(&self) -> Self {
        RejectionResponseLayer.layer(self.inner.clone())
    }
}

impl<S> RejectionResponse<S> {
    inner_accessors!();
}

impl<S, Req, B> Service<Req> for RejectionResponse<S>
where
    S: Service<Req, Response = Response<B>, Error: Into<BoxError>>,
    B: Default,
{
    type Response = Response<B>;
    type Error = Infallible;
    type Future = RejectionResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        if self.failure.is_none() {
            self.failure = ready!(self.inner.poll_ready(cx)).err().map(Into::into);
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let failure = self.failure.take();
        RejectionResponseFuture {
            future: failure.is_none().then(|| self.inner.call(request)),
            failure,
        }
    }
}

pin_project! {
    /// The future of a [`RejectionResponse`].
    #[must_use = "futures do nothing unless they are polled"]
    pub struct RejectionResponseFuture<F> {
        #[pin]
        future: Option<F>,
        failure: Option<BoxError>,
    }
}

debug_fields!(RejectionResponseFuture<F> {});

impl<F, B, E> Future for RejectionResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Default,
    E: Into<BoxError>,
{
    type Output = Result<Response<B>, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_with(cx, |_| Response::default()).map(Ok)
    }
}

impl<F, B, E> RejectionResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Default,
    E: Into<BoxError>,
{
    /// `respond` makes the body and headers of a refusal.
    pub(super) fn poll_with(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        respond: impl FnOnce(&Rejected) -> Response<B>,
    ) -> Poll<Response<B>> {
        let this = self.project();
        let result = match this.future.as_pin_mut() {
            Some(future) => ready!(future.poll(cx)).map_err(Into::into),
            None => Err(this.failure.take().expect("polled after completion")),
        };
        Poll::Ready(result.unwrap_or_else(|error| match Rejected::find(&*error) {
            Some(rejected) => as_refusal(respond(rejected), rejected),
            None => failure(&error),
        }))
    }
}

fn as_refusal<B>(mut response: Response<B>, rejected: &Rejected) -> Response<B> {
    if rejected.reason() != RejectReason::CostTooHigh {
        let seconds = whole_seconds(rejected.retry_after().unwrap_or_default());
        response.headers_mut().insert(RETRY_AFTER, seconds.into());
    }
    response.extensions_mut().insert(rejected.clone());
    *response.status_mut() = if rejected.is_rate_limit() {
        StatusCode::TOO_MANY_REQUESTS
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    response
}

fn failure<B: Default>(error: &BoxError) -> Response<B> {
    let mut response = Response::<B>::default();
    *response.status_mut() = if error.is::<tower::timeout::error::Elapsed>() {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        tracing::error!(%error, "answering an error that is not a refusal with 500");
        StatusCode::INTERNAL_SERVER_ERROR
    };
    response
}
