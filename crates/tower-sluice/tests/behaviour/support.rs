//! Backends, drivers and probes that the tests share.

use std::{
    future::Future,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::future::{BoxFuture, join_all};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};
use tokio::{
    runtime,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tower::{BoxError, Service, ServiceExt};
use tower_sluice::{RejectReason, Rejected};

pub use crate::logs::Logs;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3_600);
pub const DAY: Duration = Duration::from_secs(86_400);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A call, as the backend sees it.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub request: u64,
    pub at: Duration,
    /// Including this one.
    pub in_flight: usize,
}

/// How long a call takes, and whether it succeeds.
pub type Reply = (Duration, bool);

struct Shared {
    born: Instant,
    reply: Box<dyn Fn(Call) -> Reply + Send + Sync>,
    calls: Mutex<Vec<Call>>,
    in_flight: AtomicUsize,
    unready: Mutex<Option<Vec<Waker>>>,
    broken: AtomicBool,
}

/// Echoes requests and records them. Like a tonic `Channel`, it panics if called unready.
pub struct Backend {
    shared: Arc<Shared>,
    ready: bool,
    failed: bool,
}

impl Backend {
    pub fn new(reply: impl Fn(Call) -> Reply + Send + Sync + 'static) -> Self {
        let shared = Shared {
            born: Instant::now(),
            reply: Box::new(reply),
            calls: Mutex::default(),
            in_flight: AtomicUsize::new(0),
            unready: Mutex::default(),
            broken: AtomicBool::new(false),
        };
        Self { shared: Arc::new(shared), ready: false, failed: false }
    }

    pub fn taking(rtt: Duration) -> Self {
        Self::new(move |_| (rtt, true))
    }

    pub fn instant() -> Self {
        Self::taking(Duration::ZERO)
    }

    pub fn calls(&self) -> Vec<Call> {
        self.shared.calls.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.shared.calls.lock().unwrap().len()
    }

    pub fn requests(&self) -> Vec<u64> {
        self.calls().iter().map(|call| call.request).collect()
    }

    pub fn times(&self) -> Vec<Duration> {
        self.calls().iter().map(|call| call.at).collect()
    }

    pub fn millis(&self) -> Vec<u128> {
        self.times().iter().map(Duration::as_millis).collect()
    }

    pub fn peak(&self) -> usize {
        self.calls().iter().map(|call| call.in_flight).max().unwrap_or(0)
    }

    pub fn set_ready(&self, ready: bool) {
        let old =
            std::mem::replace(&mut *self.shared.unready.lock().unwrap(), (!ready).then(Vec::new));
        old.into_iter().flatten().for_each(Waker::wake);
    }

    /// While set, `poll_ready` fails, and that clone stays failed.
    pub fn set_broken(&self, broken: bool) {
        self.shared.broken.store(broken, SeqCst);
    }
}

impl Clone for Backend {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), ready: false, failed: self.failed }
    }
}

impl std::fmt::Debug for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Backend")
    }
}

struct InFlight(Arc<Shared>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, SeqCst);
    }
}

impl Service<u64> for Backend {
    type Response = u64;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<u64>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        assert!(!self.failed, "polled after it had failed");
        if self.shared.broken.load(SeqCst) {
            self.failed = true;
            return Poll::Ready(Err(io::Error::other("broken")));
        }
        if let Some(wakers) = &mut *self.shared.unready.lock().unwrap() {
            wakers.push(cx.waker().clone());
            return Poll::Pending;
        }
        self.ready = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: u64) -> Self::Future {
        assert!(std::mem::take(&mut self.ready), "called without being ready");
        let in_flight = self.shared.in_flight.fetch_add(1, SeqCst) + 1;
        let guard = InFlight(self.shared.clone());
        let call = Call { request, at: self.shared.born.elapsed(), in_flight };
        self.shared.calls.lock().unwrap().push(call);
        let (delay, succeeds) = (self.shared.reply)(call);
        Box::pin(async move {
            let _guard = guard;
            if !delay.is_zero() {
                sleep(delay).await;
            }
            if succeeds { Ok(request) } else { Err(io::Error::other("overloaded")) }
        })
    }
}

/// A service that tests can spawn calls to.
pub trait Client:
    Service<u64, Response = u64, Error: Into<BoxError> + Send, Future: Send> + Clone + Send + 'static
{
}

impl<S> Client for S where
    S: Service<u64, Response = u64, Error: Into<BoxError> + Send, Future: Send>
        + Clone
        + Send
        + 'static
{
}

pub type Answer = Result<u64, BoxError>;

pub fn send<C: Client>(client: &C, request: u64) -> impl Future<Output = Answer> + Send + use<C> {
    let client = client.clone();
    async move { client.oneshot(request).await.map_err(Into::into) }
}

/// Sends each request from a task of its own, in order.
pub fn spawn_all(
    client: &impl Client,
    requests: impl IntoIterator<Item = u64>,
) -> Vec<JoinHandle<Answer>> {
    requests.into_iter().map(|request| tokio::spawn(send(client, request))).collect()
}

pub async fn answers(tasks: Vec<JoinHandle<Answer>>) -> Vec<Answer> {
    join_all(tasks).await.into_iter().map(Result::unwrap).collect()
}

pub async fn send_all(
    client: &impl Client,
    requests: impl IntoIterator<Item = u64>,
) -> Vec<Answer> {
    answers(spawn_all(client, requests)).await
}

/// Keeps a back-pressure client full for `span`.
pub async fn saturate(client: &impl Client, span: Duration) {
    let mut client = client.clone();
    let flood = async {
        while let Ok(client) = client.ready().await {
            let response = client.call(0);
            tokio::spawn(async move { drop(response.await) });
            tokio::task::consume_budget().await;
        }
    };
    timeout(span, flood).await.expect_err("the client failed");
}

/// Sends `request` every `gap` for `span`, one at a time.
pub async fn trickle(client: &impl Client, request: u64, gap: Duration, span: Duration) {
    let end = Instant::now() + span;
    while Instant::now() < end {
        let _ = send(client, request).await;
        sleep(gap).await;
    }
}

pub fn rejection(answer: &Answer) -> &Rejected {
    Rejected::find(&**answer.as_ref().expect_err("it was not refused")).expect("not a refusal")
}

pub fn reasons(answers: &[Answer]) -> Vec<Option<RejectReason>> {
    answers.iter().map(|answer| answer.is_err().then(|| rejection(answer).reason())).collect()
}

/// Asserts that no span holds more than `rate * (span + allowance) + 1` of `times`.
#[track_caller]
pub fn assert_spaced(times: &[Duration], per_second: f64, allowance: Duration) {
    // The surplus from i to j is f(j) - f(i), so it is enough to know the lowest f so far.
    let mut lowest = f64::MAX;
    for (index, time) in times.iter().enumerate() {
        let ahead = index as f64 - time.as_secs_f64() * per_second;
        lowest = lowest.min(ahead);
        let allowed = allowance.as_secs_f64() * per_second + 1e-4;
        assert!(ahead - lowest <= allowed, "release {index} at {time:?} is part of a clump");
    }
}

/// The same cases in each run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` give others.
pub fn seeded() -> ProptestConfig {
    let config = ProptestConfig::default();
    let rng_seed =
        if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, failure_persistence: None, ..config }
}

pub fn on_paused_time<T>(test: impl Future<Output = T>) -> T {
    let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(test)
}

pub fn recorder() -> PrometheusRecorder {
    PrometheusBuilder::new().build_recorder()
}

/// The value of `series`, which is written as the exporter renders it.
#[track_caller]
pub fn metric(recorder: &PrometheusRecorder, series: &str) -> f64 {
    let text = recorder.handle().render();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
    value.unwrap_or_else(|| panic!("no {series} in:\n{text}"))
}
