//! The HTTP client, and the callers that use it.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
use tower::{BoxError, Service, ServiceExt};

pub const CALLERS: usize = 64;

pub type Body = Empty<Bytes>;

pub fn client() -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new()).build_http()
}

pub trait HttpClient:
    Service<Request<Body>, Response = Response<Incoming>, Error: Into<BoxError>, Future: Send>
    + Clone
    + Send
    + 'static
{
}

impl<S> HttpClient for S where
    S: Service<Request<Body>, Response = Response<Incoming>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static
{
}

/// Has each caller send one request after another until `end`.
pub async fn drive(
    client: impl HttpClient,
    uri: &http::Uri,
    think_time: Duration,
    end: Instant,
) -> Result<(), BoxError> {
    let mut callers = JoinSet::new();
    for caller in 0..CALLERS {
        let (client, uri) = (client.clone(), uri.clone());
        callers.spawn(timeout_at(end, async move {
            sleep(think_time.mul_f64(caller as f64 / CALLERS as f64)).await;
            while Instant::now() < end {
                let request = Request::get(&uri).body(Body::new())?;
                let response = client.clone().oneshot(request).await.map_err(Into::into)?;
                response.into_body().collect().await?;
                sleep(think_time).await;
            }
            Ok::<_, BoxError>(())
        }));
    }
    callers.join_all().await.into_iter().flatten().collect()
}
