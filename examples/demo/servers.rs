//! axum servers on loopback that count what they see.

use std::{
    f64::consts::TAU,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, Uri};
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{Instant, sleep},
};
use tower::BoxError;

#[derive(Clone, Copy)]
pub enum Behaviour {
    /// Requests queue, without bound, for one of a few workers.
    Workers { workers: usize, service_time: Duration },
    /// A token bucket, and 429 when it is empty.
    RateLimit { per_second: f64, burst: f64, service_time: Duration },
    /// Any number at once, but their time swings between half and twice `middle` in each `period`.
    Swinging { middle: Duration, period: Duration },
    /// Each request keeps one of the server's own threads busy.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    CpuBound { work: Duration },
}

#[derive(Clone, Default)]
pub struct Counts {
    /// When each success arrived, and how long it spent in the server.
    pub served: Vec<(Instant, Duration)>,
    pub refused: usize,
}

impl Counts {
    pub fn latency(&self, quantile: f64) -> Duration {
        let mut latencies: Vec<_> = self.served.iter().map(|&(_, latency)| latency).collect();
        latencies.sort_unstable();
        latencies.get((latencies.len() as f64 * quantile) as usize).copied().unwrap_or_default()
    }

    pub fn arrived_in(&self, span: &Range<Instant>) -> usize {
        self.served.iter().filter(|(arrived, _)| span.contains(arrived)).count()
    }
}

struct Shared {
    behaviour: Behaviour,
    started: Instant,
    workers: Semaphore,
    tokens: Mutex<(f64, Instant)>,
    counts: Mutex<Counts>,
}

impl Shared {
    fn take_token(&self, per_second: f64, burst: f64) -> bool {
        let (tokens, filled_at) = &mut *self.tokens.lock().unwrap();
        let now = Instant::now();
        *tokens = burst.min(*tokens + (now - *filled_at).as_secs_f64() * per_second);
        *filled_at = now;
        let has_one = *tokens >= 1.0;
        *tokens -= f64::from(has_one);
        has_one
    }
}

pub struct Server {
    pub uri: Uri,
    shared: Arc<Shared>,
}

impl Server {
    pub async fn start(behaviour: Behaviour) -> Result<Self, BoxError> {
        let (workers, tokens) = match behaviour {
            Behaviour::Workers { workers, .. } => (workers, 0.0),
            Behaviour::RateLimit { burst, .. } => (0, burst),
            Behaviour::Swinging { .. } | Behaviour::CpuBound { .. } => (0, 0.0),
        };
        let shared = Arc::new(Shared {
            behaviour,
            started: Instant::now(),
            workers: Semaphore::new(workers),
            tokens: Mutex::new((tokens, Instant::now())),
            counts: Mutex::default(),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let uri = format!("http://{}/", listener.local_addr()?).parse()?;
        let app = Router::new().route("/", get(serve)).with_state(shared.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Ok(Self { uri, shared })
    }

    pub fn counts(&self) -> Counts {
        self.shared.counts.lock().unwrap().clone()
    }
}

async fn serve(State(server): State<Arc<Shared>>) -> StatusCode {
    let arrived = Instant::now();
    match server.behaviour {
        Behaviour::Workers { service_time, .. } => {
            let _worker = server.workers.acquire().await;
            sleep(service_time).await;
        }
        Behaviour::RateLimit { per_second, burst, service_time } => {
            if !server.take_token(per_second, burst) {
                server.counts.lock().unwrap().refused += 1;
                return StatusCode::TOO_MANY_REQUESTS;
            }
            sleep(service_time).await;
        }
        Behaviour::Swinging { middle, period } => {
            let swing = (TAU * (arrived - server.started).div_duration_f64(period)).sin();
            sleep(middle.mul_f64(swing.exp2())).await;
        }
        Behaviour::CpuBound { work } => while arrived.elapsed() < work {},
    }
    server.counts.lock().unwrap().served.push((arrived, arrived.elapsed()));
    StatusCode::OK
}
