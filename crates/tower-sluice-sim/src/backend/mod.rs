//! The model backend: one request's way through it, and what it counts.

mod conditions;
mod quota;
mod replica;
mod stream;

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use fastrand::Rng;

use self::{
    conditions::finish_time,
    quota::Quota,
    replica::{Gauge, Replica},
};
pub use self::{
    conditions::{Conditions, exponential, rng_for},
    stream::{Reply, UntilEnd},
};
use crate::{
    engine,
    scenario::{
        self, Autoscale, Change, WhenBusy,
        values::{Count, Time},
    },
};

/// With refusals that took no time, a client could spin and time would never pass.
const MIN_REFUSAL_TIME: f64 = 0.001;
/// The backlog whose draining is timed, in bursts of the rate limit.
pub const BACKLOG_IN_BURSTS: f64 = 5.0;
/// The autoscaler decides on this many readings, which take a quarter of its delay.
const AUTOSCALE_READINGS: u32 = 30;

#[derive(Debug)]
pub struct Overloaded {
    pub retry_after: Option<Duration>,
}

impl fmt::Display for Overloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the backend refused or failed the request")
    }
}

impl std::error::Error for Overloaded {}

/// What the backend has counted since the run began.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub arrived: u64,
    pub refused: u64,
    /// By client.
    pub successes: Vec<u64>,
    /// Sums over the successes, in seconds.
    pub rtt: f64,
    pub unloaded_rtt: f64,
    /// The sum of the time from a caller's request to its arrival here.
    pub waited: f64,
    pub in_flight: usize,
    pub queued: usize,
    /// When 90% of the workers were first busy.
    pub busy_at: Option<Duration>,
    /// When it had served [`BACKLOG_IN_BURSTS`].
    pub drained_at: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// `None` for the greedy neighbour.
    pub client: Option<usize>,
    pub made_at: Duration,
    /// It decides all that is random about the request, so that runs which are compared see the
    /// same requests.
    pub seed: u64,
    pub size: Option<f64>,
    /// Its index in the traffic's classes, if there are any.
    pub class: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Arrived,
    Accepted,
    Started,
    FirstData,
}

struct State {
    counts: Counts,
    quota: Option<Quota>,
    /// The settings, with the autoscaler's changes.
    scaled: scenario::Backend,
}

pub struct Backend {
    spec: scenario::Backend,
    replicas: Vec<Arc<Replica>>,
    in_flight: Gauge,
    state: Mutex<State>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("the run ends at the first panic")
}

impl Backend {
    pub fn new(spec: &scenario::Backend, clients: usize, seed: u64) -> Arc<Self> {
        let mut spec = scenario::Backend { seed, ..spec.clone() };
        spec.changes.sort_by_key(|change| change.at.0);
        let slowness = |index| spec.slow_replica.filter(|_| index == 0).map_or(1.0, |it| it.0);
        Arc::new(Self {
            replicas: (0..spec.replicas.0).map(slowness).map(Replica::new).collect(),
            in_flight: Gauge::default(),
            state: Mutex::new(State {
                counts: Counts { successes: vec![0; clients], ..Counts::default() },
                quota: spec.rate_limit.map(Quota::new),
                scaled: spec.clone(),
            }),
            spec,
        })
    }

    pub fn counts(&self) -> Counts {
        let queued = self.replicas.iter().map(|it| it.queued.get()).sum();
        Counts { queued, in_flight: self.in_flight.get(), ..lock(&self.state).counts.clone() }
    }

    /// Its settings, with the changes that the autoscaler has made so far.
    pub fn history(&self) -> scenario::Backend {
        lock(&self.state).scaled.clone()
    }

    fn conditions(&self) -> Conditions {
        Conditions::at(&lock(&self.state).scaled, engine::now())
    }

    fn busy_share(&self, now: &Conditions) -> f64 {
        let serving: usize = self.replicas.iter().map(|it| it.serving.get()).sum();
        serving as f64 / (now.workers * self.replicas.len() as f64)
    }

    pub async fn autoscale(self: Arc<Self>, spec: Autoscale) {
        loop {
            let mut busy = 0.0;
            for _ in 0..AUTOSCALE_READINGS {
                engine::sleep(spec.after.0 / 4 / AUTOSCALE_READINGS).await;
                busy += self.busy_share(&self.conditions()) / f64::from(AUTOSCALE_READINGS);
            }
            let workers = self.conditions().workers;
            if busy >= spec.busy.0 && workers < spec.max_workers.0 as f64 {
                engine::sleep(spec.after.0).await;
                let more = ((workers * spec.factor.0).ceil() as usize).min(spec.max_workers.0);
                let change = Change {
                    at: Time(engine::now()),
                    workers: Some(Count(more)),
                    ..Change::default()
                };
                let changes = &mut lock(&self.state).scaled.changes;
                changes.insert(changes.partition_point(|it| it.at <= change.at), change);
                self.replicas.iter().for_each(|it| it.resize(more));
            }
        }
    }

    async fn serve(&self, request: Request, report: impl Fn(Progress)) -> Result<(), Overloaded> {
        let (arrived, now, spec) = (engine::now(), self.conditions(), &self.spec);
        let mut rng = Rng::with_seed(request.seed);
        let replica = &self.replicas[rng.usize(..self.replicas.len())];
        let hit = spec.cache.filter(|cache| rng.f64() < cache.hits.0);
        replica.resize(now.workers as usize);
        let is_shed = spec.when_busy == WhenBusy::Shed && hit.is_none() && replica.is_full();
        let refusal = self.admit(request, now.is_down || is_shed);
        let _in_flight = self.in_flight.count();
        if now.hangs {
            return std::future::pending().await;
        }
        if let Some(refusal) = refusal {
            let time = spec.refusal_time.0.max(MIN_REFUSAL_TIME) * now.mean_latency();
            engine::sleep(Duration::from_secs_f64(time) + spec.path_delay.0).await;
            return Err(refusal);
        }

        report(Progress::Accepted);
        let fails = rng.f64() < now.errors;
        match hit {
            Some(cache) => engine::sleep(cache.latency.0).await,
            None => self.work(replica, request.size, &mut rng, report).await,
        }
        engine::sleep(spec.path_delay.0).await;
        if fails {
            return Err(self.failure());
        }
        if let Some(client) = request.client {
            let (end, counts) = (engine::now(), &mut lock(&self.state).counts);
            counts.successes[client] += 1;
            counts.rtt += (end - arrived).as_secs_f64();
            counts.unloaded_rtt += now.unloaded_rtt(spec);
            counts.waited += (arrived - request.made_at).as_secs_f64();
            if let Some(limit) = spec.rate_limit.filter(|_| counts.drained_at.is_none()) {
                let served = counts.successes.iter().sum::<u64>() as f64;
                counts.drained_at = (served >= BACKLOG_IN_BURSTS * limit.size()).then_some(end);
            }
        }
        Ok(())
    }

    fn failure(&self) -> Overloaded {
        Overloaded { retry_after: self.spec.retry_after.map(|it| it.0) }
    }

    fn admit(&self, request: Request, is_refused: bool) -> Option<Overloaded> {
        let State { counts, quota, .. } = &mut *lock(&self.state);
        let refusal = match quota {
            _ if is_refused => Some(self.failure()),
            Some(quota) => (!quota.take(engine::now()))
                .then(|| Overloaded { retry_after: quota.retry_after() }),
            None => None,
        };
        if request.client.is_some() {
            counts.arrived += 1;
            counts.refused += u64::from(refusal.is_some());
        }
        refusal
    }

    /// Waits for a worker of `replica`, and is served by it.
    async fn work(
        &self,
        replica: &Arc<Replica>,
        size: Option<f64>,
        rng: &mut Rng,
        report: impl Fn(Progress),
    ) {
        let _worker = match self.spec.when_busy {
            WhenBusy::Share | WhenBusy::Ignore => None,
            _ => Some(replica.worker().await),
        };
        let (_serving, now) = (replica.serving.count(), self.conditions());
        if self.busy_share(&now) >= 0.9 {
            lock(&self.state).counts.busy_at.get_or_insert_with(engine::now);
        }
        let slowdown = replica.slowness
            * match self.spec.when_busy {
                WhenBusy::Thrash => 1.0 + replica.queued.get() as f64 / (2.0 * now.workers),
                WhenBusy::Share => (replica.serving.get() as f64 / now.workers).max(1.0),
                _ => 1.0,
            };
        let mut work = now.draw(&self.spec, size, rng) * slowdown;
        report(Progress::Started);
        if let Some(stream) = self.spec.stream {
            let first = work.min(stream.first_data.0 * now.mean_latency() * slowdown);
            self.spend(replica, first).await;
            report(Progress::FirstData);
            work -= first;
        }
        self.spend(replica, work).await;
    }

    /// Takes as long as `work`, which is in seconds for a request that is served alone.
    async fn spend(&self, replica: &Arc<Replica>, work: f64) {
        match self.spec.batching {
            Some(batching) => {
                let steps = (work / batching.step_time(1.0)).round().max(1.0);
                replica.run_steps(steps as u64, batching, self.spec.pauses).await;
            }
            None => engine::sleep_until(finish_time(self.spec.pauses, engine::now(), work)).await,
        }
    }
}
