//! The cost of a call that doesn't wait: `ready`, `call` and the response, in a loop.

use std::{
    convert::Infallible,
    fmt::Display,
    future::ready,
    hint::black_box,
    num::NonZeroU32,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use governor::{Quota, RateLimiter};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tokio::{runtime::Runtime, time::Instant};
use tower::{
    BoxError, Layer, Service, ServiceBuilder, ServiceExt, limit::ConcurrencyLimit, service_fn,
};
use tower_resilience_adaptive::{AdaptiveLimiterLayer, Aimd};
use tower_resilience_ratelimiter::RateLimiterLayer;
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, WarmupRoutingLayer,
    concurrency::{self, Algorithm, Auto, Control, Sample},
    leaky_bucket,
    warmup::{Controller, Gains, Plan, Stage},
};

use super::{OUT_OF_REACH, SECOND, backend, median, print_header, runtime};

const ROUNDS: usize = 21;
const KEYS: u64 = 10_000;
/// Enough for nearly every key to have been seen.
const CALLS_TO_SETTLE: u32 = 100_000;
const CALLS_PER_ROUND: u32 = 200_000;

const TOWER: &str = "tower `ConcurrencyLimit`";
const TOWER_ACC: &str = "tower-acc AIMD";
const GOVERNOR_KEYED: &str = "governor, 10,000 keys";

/// Makes one thread's loop of so many calls.
type Calls = Box<dyn Fn(u32) -> BoxFuture<'static, ()>>;

struct Subject {
    name: String,
    calls: Calls,
}

impl Subject {
    fn service<S>(name: impl Into<String>, service: S) -> Self
    where
        S: Service<(), Error: ToString, Future: Send> + Clone + Send + 'static,
    {
        let calls = move |count| {
            let mut service = service.clone();
            Box::pin(async move {
                for _ in 0..count {
                    let response = succeeded(service.ready().await).call(());
                    black_box(succeeded(response.await));
                }
            }) as BoxFuture<'static, ()>
        };
        Self { name: name.into(), calls: Box::new(calls) }
    }

    /// Nanoseconds a call, on each of `threads` threads that call at once.
    fn time(&self, runtime: &Runtime, threads: usize, count: u32) -> Result<f64, BoxError> {
        let missing = Arc::new(AtomicUsize::new(threads));
        let spawn = |_| {
            let (missing, calls) = (missing.clone(), (self.calls)(count));
            runtime.spawn(async move {
                meet(&missing).await;
                let start = Instant::now();
                calls.await;
                start.elapsed()
            })
        };
        let mut longest = Duration::ZERO;
        for task in (0..threads).map(spawn).collect::<Vec<_>>() {
            longest = longest.max(runtime.block_on(task)?);
        }
        Ok(longest.as_secs_f64() * 1e9 / f64::from(count))
    }

    /// Counts on the calling thread only.
    fn allocations(&self, runtime: &Runtime) -> f64 {
        runtime.block_on((self.calls)(CALLS_TO_SETTLE));
        let calls = (self.calls)(10_000);
        allocation_counter::measure(|| runtime.block_on(calls)).count_total as f64 / 1e4
    }
}

/// Waits for the other loops. Spinning keeps this worker busy, so that they go to others; yielding
/// now and then frees one that is stuck in this worker's queue.
async fn meet(missing: &AtomicUsize) {
    missing.fetch_sub(1, SeqCst);
    let start = Instant::now();
    while missing.load(SeqCst) > 0 {
        if start.elapsed() > Duration::from_millis(50) {
            tokio::task::yield_now().await;
        }
    }
}

fn succeeded<T>(result: Result<T, impl ToString>) -> T {
    result.unwrap_or_else(|error| panic!("a call failed: {}", error.to_string()))
}

/// The default algorithm as it works below 100,000 requests a second, where it times every one.
/// This loop is faster than that, so it has to be kept from skipping.
#[derive(Clone, Default)]
struct TimingEveryRequest(Auto);

impl Algorithm for TimingEveryRequest {
    fn on_start(&mut self, control: &mut Control) {
        self.0.on_start(control);
        control.skip(0);
    }

    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        self.0.on_finish(sample, control);
    }

    fn on_timer(&mut self, control: &mut Control) {
        self.0.on_timer(control);
    }
}

fn limit() -> concurrency::Builder {
    // With room for both threads from the start, so that no call waits.
    AdaptiveConcurrencyLimitLayer::builder()
        .algorithm(TimingEveryRequest::default())
        .min_concurrency(8)
}

fn bucket() -> leaky_bucket::Builder {
    LeakyBucketLayer::builder().rate(OUT_OF_REACH.into(), SECOND)
}

/// The paths that ordinary traffic takes.
fn ours(suffix: &str) -> Result<Vec<Subject>, BoxError> {
    // A coin that always says dedicated, under a cap that is never reached.
    let eager = Controller::classic(Gains::new(0.0, 0.0, 0.0, 100.0), SECOND);
    let plan = Plan::new([Stage::per_hour(1_000_000_000_000)])?;
    let warmup = WarmupRoutingLayer::builder().controller(eager).plan(plan).dedicated(backend());
    Ok(vec![
        Subject::service(format!("**adaptive limit**{suffix}"), limit().build()?.layer(backend())),
        Subject::service(format!("**bucket**{suffix}"), bucket().build()?.layer(backend())),
        Subject::service(format!("**warm-up**{suffix}"), warmup.build()?.layer(backend())),
        keyed_bucket(format!("**bucket, 10,000 keys**{suffix}"), random_name)?,
    ])
}

fn our_other_paths() -> Result<Vec<Subject>, BoxError> {
    let (queue, backpressure) =
        (limit().queue(100, SECOND).build()?, bucket().backpressure().build()?);
    let to_shared = WarmupRoutingLayer::builder().dedicated(backend()).build()?;
    let stack = bucket().build()?.and(limit().build()?);
    let permits = bucket().build()?;
    let acquire = service_fn(move |()| permits.acquire().map_ok(drop));
    Ok(vec![
        Subject::service("adaptive limit, queue mode", queue.layer(backend())),
        Subject::service("bucket, back-pressure", backpressure.layer(backend())),
        keyed_bucket("bucket, keys that are numbers", random_number)?,
        Subject::service("bucket, a permit", acquire),
        Subject::service("stack of bucket and limit", stack.layer(backend())),
        Subject::service("warm-up, to shared", to_shared.layer(backend())),
    ])
}

fn random_number() -> u64 {
    fastrand::u64(..KEYS)
}

fn random_name() -> &'static String {
    static NAMES: LazyLock<Vec<String>> =
        LazyLock::new(|| (0..KEYS).map(|number| format!("tenant-{number}")).collect());
    &NAMES[random_number() as usize]
}

fn keyed_bucket<K: Display + Copy + Send + 'static>(
    name: impl Into<String>,
    random_key: fn() -> K,
) -> Result<Subject, BoxError> {
    let backend = service_fn(|_: K| ready(Ok::<_, Infallible>(())));
    let service = bucket().key(|key: &K| *key).build()?.layer(backend);
    Ok(Subject::service(name, service.map_request(move |()| random_key())))
}

/// A peer that is called directly, in a loop.
fn direct(name: &str, call: impl Fn() + Send + Sync + 'static) -> Subject {
    let call = Arc::new(call);
    let calls = move |count| {
        let call = call.clone();
        async move { (0..count).for_each(|_| call()) }.boxed()
    };
    Subject { name: name.into(), calls: Box::new(calls) }
}

fn peers() -> Result<Vec<Subject>, BoxError> {
    let rate = OUT_OF_REACH as usize;
    let buffered =
        ServiceBuilder::new().buffer(1_024).rate_limit(rate as u64, SECOND).service(backend());
    let acc = tower_acc::ConcurrencyLimit::new(backend(), tower_acc::Aimd::builder().build());
    let adaptive =
        AdaptiveLimiterLayer::new(AdaptiveLimiterLayer::<Aimd>::builder().aimd().build()?);
    let limiter =
        RateLimiterLayer::builder().limit_for_period(rate).refresh_period(SECOND).build()?;

    let quota = Quota::per_second(NonZeroU32::try_from(OUT_OF_REACH)?);
    let governor = RateLimiter::direct(quota);
    let (by_name, by_number) = (RateLimiter::keyed(quota), RateLimiter::keyed(quota));
    let leaky = ::leaky_bucket::RateLimiter::builder().initial(rate).max(rate).refill(rate).build();
    let leaky = Arc::new(leaky);
    let leaky = move |count| {
        let leaky = leaky.clone();
        Box::pin(async move {
            for _ in 0..count {
                leaky.acquire_one().await;
            }
        }) as BoxFuture<'static, ()>
    };
    Ok(vec![
        Subject::service(TOWER, ConcurrencyLimit::new(backend(), 1_000)),
        Subject::service("tower `Buffer` + `RateLimit`", buffered),
        Subject::service(TOWER_ACC, acc),
        Subject::service("tower-resilience adaptive", adaptive.layer(backend())),
        Subject::service("tower-resilience rate limiter", limiter.layer(backend())),
        direct("governor, called directly", move || succeeded(governor.check())),
        direct(GOVERNOR_KEYED, move || succeeded(by_name.check_key(random_name()))),
        direct("governor, keys that are numbers", move || {
            succeeded(by_number.check_key(&random_number()))
        }),
        direct("reading the clock", || _ = black_box(Instant::now())),
        Subject { name: "leaky-bucket, called directly".into(), calls: Box::new(leaky) },
    ])
}

/// Layers register their metrics at the first request, with the recorder that is current then.
fn recorded(runtime: &Runtime, recorder: &PrometheusRecorder) -> Result<Vec<Subject>, BoxError> {
    let subjects = ours(", Prometheus recorder")?;
    metrics::with_local_recorder(recorder, || {
        subjects.iter().for_each(|subject| runtime.block_on((subject.calls)(1)));
    });
    Ok(subjects)
}

struct Row {
    name: String,
    /// Nanoseconds a call, in each round.
    rounds: Vec<f64>,
    allocations: f64,
}

fn measure(threads: usize) -> Result<Vec<Row>, BoxError> {
    let (runtime, recorder) = (runtime(threads)?, PrometheusBuilder::new().build_recorder());
    let make = || {
        let peers = runtime.block_on(async { peers() })?;
        let groups = [ours("")?, our_other_paths()?, recorded(&runtime, &recorder)?, peers];
        Ok::<Vec<_>, BoxError>(groups.into_iter().flatten().collect())
    };
    // How a limiter falls on cache lines changes its cost, so each round has new ones.
    let sets = (0..ROUNDS).map(|_| make()).collect::<Result<Vec<_>, _>>()?;
    let subjects = make()?;
    let mut rounds = vec![Vec::new(); subjects.len()];
    for set in &sets {
        for (subject, rounds) in set.iter().zip(&mut rounds) {
            subject.time(&runtime, threads, CALLS_TO_SETTLE)?;
            rounds.push(subject.time(&runtime, threads, CALLS_PER_ROUND)?);
        }
        recorder.handle().run_upkeep();
    }
    let row = |(subject, rounds): (Subject, _)| Row {
        allocations: subject.allocations(&runtime),
        name: subject.name,
        rounds,
    };
    Ok(subjects.into_iter().zip(rounds).map(row).collect())
}

pub fn run() -> Result<(), BoxError> {
    let tables = [measure(1)?, measure(2)?];
    let ratios = ["x tower's limit", "x tower-acc", "x governor, keyed"];
    print_header(&[&["On 1 thread / on 2", "ns a call"], &ratios[..], &["Allocations"]].concat());
    for (index, Row { name, allocations, .. }) in tables[0].iter().enumerate() {
        let nanos =
            tables.each_ref().map(|rows| format!("{:.0}", median(rows[index].rounds.clone())));
        let ratio_to = |peer: &str| {
            let ratio = |rows: &Vec<Row>| {
                let theirs = rows.iter().filter(|row| row.name == peer).flat_map(|row| &row.rounds);
                let by_round = rows[index].rounds.iter().zip(theirs).map(|(it, peer)| it / peer);
                format!("{:.2}", median(by_round.collect()))
            };
            tables.each_ref().map(ratio).join(" / ")
        };
        let (nanos, ratios) = (nanos.join(" / "), [TOWER, TOWER_ACC, GOVERNOR_KEYED].map(ratio_to));
        println!("| {name} | {nanos} | {} | {allocations:.0} |", ratios.join(" | "));
    }
    Ok(())
}
