//! A server on loopback whose fault can be switched while it runs.

use std::{
    future::pending,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::State,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http::{StatusCode, Uri, header::RETRY_AFTER};
use tokio::{net::TcpListener, sync::Semaphore, time::sleep};
use tower::BoxError;

const WORKERS: usize = 24;
const SERVICE_TIME: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Slow,
    Unavailable,
    RetryAfter,
    Hangs,
    CutsBody,
    StallsBody,
}

impl Fault {
    pub const ALL: [Self; 6] = [
        Self::Slow,
        Self::Unavailable,
        Self::RetryAfter,
        Self::Hangs,
        Self::CutsBody,
        Self::StallsBody,
    ];
}

pub struct Server {
    pub uri: Uri,
    workers: Semaphore,
    /// A fault, and the share of requests that it strikes.
    fault: Mutex<Option<(Fault, f64)>>,
    received: AtomicU64,
    served: AtomicU64,
}

impl Server {
    pub async fn start() -> Result<Arc<Self>, BoxError> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let server = Arc::new(Self {
            uri: format!("http://{}/", listener.local_addr()?).parse()?,
            workers: Semaphore::new(WORKERS),
            fault: Mutex::default(),
            received: AtomicU64::new(0),
            served: AtomicU64::new(0),
        });
        let app = Router::new().fallback(serve).with_state(server.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Ok(server)
    }

    pub fn set_fault(&self, fault: Option<(Fault, f64)>) {
        *self.fault.lock().unwrap() = fault;
    }

    pub fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    /// How many it has answered with a success and a whole body.
    pub fn served(&self) -> u64 {
        self.served.load(Relaxed)
    }
}

async fn serve(State(server): State<Arc<Server>>) -> Response {
    server.received.fetch_add(1, Relaxed);
    let fault = server.fault.lock().unwrap().filter(|&(_, share)| fastrand::f64() < share);
    let fault = fault.map(|(fault, _)| fault);
    let _worker = server.workers.acquire().await;
    sleep(SERVICE_TIME * if fault == Some(Fault::Slow) { 20 } else { 1 }).await;
    let start = stream::iter([Ok::<_, io::Error>("the start")]);
    match fault {
        None | Some(Fault::Slow) => {
            server.served.fetch_add(1, Relaxed);
            "ok".into_response()
        }
        Some(Fault::Unavailable) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        Some(Fault::RetryAfter) => {
            (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "0.1")]).into_response()
        }
        Some(Fault::Hangs) => pending().await,
        Some(Fault::CutsBody) => {
            Body::from_stream(start.chain(stream::iter([Err(io::Error::other("cut"))])))
                .into_response()
        }
        Some(Fault::StallsBody) => {
            Body::from_stream(start.chain(stream::pending())).into_response()
        }
    }
}
