//! Refusals as responses, with the user's own body and with `RateLimit` headers.

use std::{
    convert::Infallible,
    fmt::Debug,
    future::Future,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::Response;
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    RejectionResponse, RejectionResponseFuture, RejectionResponseLayer, rate_limit_headers,
};
use crate::{
    AnyRequest, BoxError, Inspector, LeakyBucketLayer, Queue, Rejected,
    leaky_bucket::{Handle, Meter},
    macros::debug_fields,
};

impl RejectionResponseLayer {
    /// Adds `bucket`'s state to every response. See [`DetailedRejectionLayer::rate_limit_headers`].
    pub fn rate_limit_headers<I: Clone, C>(
        self,
        bucket: &LeakyBucketLayer<Queue<I>, C>,
    ) -> DetailedRejectionLayer<I> {
        DetailedRejectionLayer::PLAIN.rate_limit_headers(bucket)
    }

    /// Gives refusals a body of your own. See [`DetailedRejectionLayer::body`].
    pub fn body<F, B>(self, respond: F) -> DetailedRejectionLayer<AnyRequest, F>
    where
        F: Fn(&Rejected) -> Response<B> + Clone,
    {
        DetailedRejectionLayer::PLAIN.body(respond)
    }
}

/// A [`RejectionResponseLayer`] that has been given a body for refusals, or `RateLimit` headers.
///
/// ```
/// use std::time::Duration;
/// use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
/// use tower_sluice::{LeakyBucketLayer, Rejected, http::RejectionResponseLayer};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let bucket = LeakyBucketLayer::builder().name("api").rate(60, Duration::from_secs(60)).build()?;
/// let refusals = RejectionResponseLayer::new()
///     .rate_limit_headers(&bucket)
///     .body(|rejected: &Rejected| http::Response::new(rejected.to_string()));
/// let server = ServiceBuilder::new().layer(refusals).layer(bucket).service(service_fn(
///     |_: http::Request<()>| async { Ok::<_, BoxError>(http::Response::new(String::new())) },
/// ));
///
/// let response = server.oneshot(http::Request::new(())).await?;
/// assert_eq!(response.headers()["ratelimit-policy"], r#""api";q=60;w=60"#);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct DetailedRejectionLayer<I = AnyRequest, F = EmptyBody> {
    bucket: Option<(Handle, I)>,
    respond: F,
}

debug_fields!(DetailedRejectionLayer < I, F > {
    rate_limit_headers: |it| it.bucket.as_ref().map(|(bucket, _)| bucket),
});

impl DetailedRejectionLayer {
    const PLAIN: Self = Self { bucket: None, respond: EmptyBody };
}

impl<I, F> DetailedRejectionLayer<I, F> {
    /// Adds the IETF's `RateLimit-Policy` and `RateLimit` headers to every response, from `bucket`
    /// and the request's key in it. It replaces any earlier call.
    ///
    /// The policy has the bucket's name and its slowest rate. `r` is how much more the bucket would
    /// take in now without refusing any, and `t` is when it will have drained, or with `r=0` when it
    /// has room again. Exempt requests get no such headers, nor any while the bucket only observes.
    pub fn rate_limit_headers<I2: Clone, C>(
        self,
        bucket: &LeakyBucketLayer<Queue<I2>, C>,
    ) -> DetailedRejectionLayer<I2, F> {
        let bucket = Some((bucket.handle(), bucket.mode.0.clone()));
        DetailedRejectionLayer { bucket, respond: self.respond }
    }

    /// Takes the body and headers of each refusal from `respond`. The status and `Retry-After` are
    /// still the layer's. With axum, end the closure with `.into_response()`.
    pub fn body<F2, B>(self, respond: F2) -> DetailedRejectionLayer<I, F2>
    where
        F2: Fn(&Rejected) -> Response<B> + Clone,
    {
        DetailedRejectionLayer { bucket: self.bucket, respond }
    }
}

/// Makes the body and headers of a refusal. Closures from `&Rejected` to a response implement it:
/// see [`DetailedRejectionLayer`] for an example.
pub trait RejectionBody<B>: Clone {
    /// A response whose status will be replaced.
    fn respond(&self, rejected: &Rejected) -> Response<B>;
}

impl<B, F: Fn(&Rejected) -> Response<B> + Clone> RejectionBody<B> for F {
    fn respond(&self, rejected: &Rejected) -> Response<B> {
        self(rejected)
    }
}

/// Refusals have no body.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct EmptyBody;

impl<B: Default> RejectionBody<B> for EmptyBody {
    fn respond(&self, _: &Rejected) -> Response<B> {
        Response::default()
    }
}

impl<S, I: Clone, F: Clone> Layer<S> for DetailedRejectionLayer<I, F> {
    type Service = DetailedRejection<S, I, F>;

    fn layer(&self, inner: S) -> Self::Service {
        DetailedRejection { inner: RejectionResponseLayer.layer(inner), details: self.clone() }
    }
}

/// The service of a [`DetailedRejectionLayer`].
#[derive(Clone)]
pub struct DetailedRejection<S, I = AnyRequest, F = EmptyBody> {
    inner: RejectionResponse<S>,
    details: DetailedRejectionLayer<I, F>,
}

debug_fields!(DetailedRejection<S: Debug, I, F> { inner });

impl<S, Req, B, I, F> Service<Req> for DetailedRejection<S, I, F>
where
    S: Service<Req, Response = Response<B>, Error: Into<BoxError>>,
    B: Default,
    I: Inspector<Req>,
    F: RejectionBody<B>,
{
    type Response = Response<B>;
    type Error = Infallible;
    type Future = DetailedRejectionFuture<S::Future, F>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let DetailedRejectionLayer { bucket, respond } = &self.details;
        let meter = bucket.as_ref().and_then(|(it, reader)| Meter::new(it, reader.get(), &request));
        DetailedRejectionFuture {
            future: self.inner.call(request),
            meter,
            respond: respond.clone(),
        }
    }
}

pin_project! {
    /// The future of a [`DetailedRejection`].
    #[must_use = "futures do nothing unless they are polled"]
    pub struct DetailedRejectionFuture<Fut, F> {
        #[pin]
        future: RejectionResponseFuture<Fut>,
        meter: Option<Meter>,
        respond: F,
    }
}

debug_fields!(DetailedRejectionFuture < Fut, F > {});

impl<Fut, B, E, F> Future for DetailedRejectionFuture<Fut, F>
where
    Fut: Future<Output = Result<Response<B>, E>>,
    B: Default,
    E: Into<BoxError>,
    F: RejectionBody<B>,
{
    type Output = Result<Response<B>, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut response = ready!(this.future.poll_with(cx, |it| this.respond.respond(it)));
        if let Some(meter) = this.meter.take()
            && let Some(remaining) = meter.read()
        {
            rate_limit_headers::append(response.headers_mut(), meter.name(), remaining);
        }
        Poll::Ready(Ok(response))
    }
}
