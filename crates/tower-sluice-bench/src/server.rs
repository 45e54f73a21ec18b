//! An axum server that is offered twice its capacity, bare and behind its own limit.

use std::{sync::Arc, time::Duration};

use axum::{Router, routing::get};
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{
    net::TcpListener,
    runtime::Runtime,
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, interval, sleep},
};
use tower::BoxError;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, http::RejectionResponseLayer};

const WORKERS: u32 = 4;
const SERVICE_TIME: Duration = Duration::from_millis(50);
/// Figures are given for each part of the run.
const PART: Duration = Duration::from_secs(10);
const PARTS: u32 = 3;

pub fn run() -> Result<(), BoxError> {
    println!("| Server | Seconds | Goodput/s | p50 ms | p99 ms |\n|---|---|---|---|---|");
    let limit = || AdaptiveConcurrencyLimitLayer::builder().http_server();
    let servers = [
        ("bare", None),
        ("`http_server()`", Some(limit().build()?)),
        ("and `adaptive_lifo()`", Some(limit().adaptive_lifo().build()?)),
    ];
    for (name, limit) in servers {
        let app = match limit {
            Some(limit) => routes().layer((RejectionResponseLayer::new(), limit)),
            None => routes(),
        };
        // A runtime for each run, so that its connections end with it.
        let served = Runtime::new()?.block_on(overload(app))?;
        for from in (0..PARTS).map(|part| PART * part) {
            let in_part = served.iter().filter(|it| (from..from + PART).contains(&it.at));
            let mut times: Vec<_> = in_part.map(|it| it.took.as_millis()).collect();
            times.sort_unstable();
            let [p50, p99] = [50, 99].map(|it| times.get(times.len() * it / 100).unwrap_or(&0));
            let goodput = times.len() as f64 / PART.as_secs_f64();
            let (from, to) = (from.as_secs(), (from + PART).as_secs());
            println!("| {name} | {from} to {to} | {goodput:.0} | {p50} | {p99} |");
        }
    }
    Ok(())
}

fn routes() -> Router {
    let workers = Arc::new(Semaphore::new(WORKERS as usize));
    let handler = async move || {
        let _worker = workers.acquire().await;
        sleep(SERVICE_TIME).await;
    };
    Router::new().route("/", get(handler))
}

struct Served {
    /// Since the start of the run.
    at: Duration,
    took: Duration,
}

async fn overload(app: Router) -> Result<Vec<Served>, BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let uri = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());

    let client = Client::builder(TokioExecutor::new()).build_http();
    let (start, mut calls) = (Instant::now(), JoinSet::new());
    let mut arrivals = interval(SERVICE_TIME / (2 * WORKERS));
    while arrivals.tick().await < start + PART * PARTS {
        let (sent, response) =
            (Instant::now(), client.request(Request::get(&uri).body(String::new())?));
        calls.spawn(async move {
            let is_served = response.await?.status().is_success();
            let served = Served { at: start.elapsed(), took: sent.elapsed() };
            Ok::<_, BoxError>(is_served.then_some(served))
        });
    }
    let mut served = Vec::new();
    while let Some(call) = calls.try_join_next() {
        served.extend(call??);
    }
    Ok(served)
}
