//! Servers, clients and probes that the tests share.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use http::Request;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::net::TcpListener;
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, Outcome,
    concurrency::{Algorithm, Builder, Control, Fixed, Sample},
};

pub const HOUR: Duration = Duration::from_secs(3_600);

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub async fn serve(app: axum::Router) -> SocketAddr {
    let (listener, address) = listen().await;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

pub fn client() -> Client<HttpConnector, String> {
    Client::builder(TokioExecutor::new()).build_http()
}

pub fn get(address: SocketAddr, path: &str) -> Request<String> {
    Request::get(format!("http://{address}{path}")).body(String::new()).unwrap()
}

/// A fixed limit whose grace outlasts any pause of a busy machine.
pub fn fixed(limit: usize) -> Builder {
    AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(limit)).grace(HOUR)
}

/// Counts the requests that a handler has at once.
#[derive(Clone, Default)]
pub struct Meter(Arc<[AtomicUsize; 3]>);

impl Meter {
    pub async fn work(self) {
        let [active, peak, total] = &*self.0;
        total.fetch_add(1, SeqCst);
        peak.fetch_max(active.fetch_add(1, SeqCst) + 1, SeqCst);
        tokio::time::sleep(Duration::from_millis(5)).await;
        active.fetch_sub(1, SeqCst);
    }

    pub fn route(&self) -> axum::routing::MethodRouter {
        let meter = self.clone();
        axum::routing::any(move || meter.work())
    }

    pub fn peak(&self) -> usize {
        self.0[1].load(SeqCst)
    }

    pub fn total(&self) -> usize {
        self.0[2].load(SeqCst)
    }
}

/// An algorithm that only records what it is told.
#[derive(Clone, Default)]
pub struct Outcomes(Arc<Mutex<Vec<Option<Outcome>>>>);

impl Outcomes {
    pub fn builder(&self) -> Builder {
        AdaptiveConcurrencyLimitLayer::builder().algorithm(self.clone())
    }

    pub fn take(&self) -> Vec<Option<Outcome>> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl Algorithm for Outcomes {
    fn on_finish(&mut self, sample: &Sample, _: &mut Control) {
        self.0.lock().unwrap().push(sample.outcome);
    }
}

/// A server that reads a request, writes `reply`, and then closes or resets the connection.
pub async fn raw_server(reply: &'static [u8], reset: bool) -> SocketAddr {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = stream.read(&mut [0; 4_096]).await;
            let _ = stream.write_all(reply).await;
            if reset {
                stream.set_zero_linger().unwrap();
            }
        }
    });
    address
}

/// A port of ours that refuses connections for as long as the socket is kept.
pub fn refusing_port() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}
