//! The model backend.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use fastrand::Rng;
use tokio::sync::Semaphore;

use crate::{
    engine,
    scenario::{self, Distribution, WhenBusy},
};

/// With refusals that took no time, a client could spin and time would never pass.
const MIN_REFUSAL_TIME: f64 = 0.001;

/// The backend's settings at one time.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    workers: f64,
    /// The mean service time of the ordinary requests, and of all, in seconds.
    latency: f64,
    mean_latency: f64,
    errors: f64,
    hangs: bool,
}

impl Conditions {
    pub fn at(spec: &scenario::Backend, time: Duration) -> Self {
        let (mut workers, mut latency) = (spec.workers.0 as f64, spec.latency.0.as_secs_f64());
        let (mut errors, mut hangs) = (spec.errors.0, false);
        for change in spec.changes.iter().filter(|change| change.at.0 <= time) {
            let done = (time - change.at.0).div_duration_f64(change.over.0).min(1.0);
            let approach =
                |value: &mut f64, to: Option<f64>| *value += done * (to.unwrap_or(*value) - *value);
            approach(&mut workers, change.workers.map(|it| it.0 as f64));
            approach(&mut latency, change.latency.map(|it| it.0.as_secs_f64()));
            approach(&mut errors, change.errors.map(|it| it.0));
            hangs = change.hangs.unwrap_or(hangs);
        }
        let slow =
            spec.slow.map_or(0.0, |slow| slow.share.0 * (slow.latency.0.as_secs_f64() - latency));
        Self { workers: workers.round(), latency, mean_latency: latency + slow, errors, hangs }
    }

    /// Requests a second.
    fn capacity(&self, spec: &scenario::Backend) -> f64 {
        let by_workers = self.workers / self.mean_latency;
        match spec.rate_limit {
            _ if self.hangs => 0.0,
            Some(limit) if spec.when_busy == WhenBusy::Ignore => limit.rate.0,
            Some(limit) => by_workers.min(limit.rate.0),
            None => by_workers,
        }
    }

    /// How many requests the backend could serve between two times.
    pub fn total_capacity(spec: &scenario::Backend, from: Duration, to: Duration) -> f64 {
        const STEPS: u32 = 600;
        let step = (to - from) / STEPS;
        let rates =
            (0..STEPS).map(|index| Self::at(spec, from + step * index + step / 2).capacity(spec));
        rates.sum::<f64>() * (to - from).as_secs_f64() / f64::from(STEPS)
    }

    pub fn unloaded_rtt(&self, spec: &scenario::Backend) -> f64 {
        self.mean_latency + spec.path_delay.0.as_secs_f64()
    }
}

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
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// `None` for the greedy neighbour.
    pub client: Option<usize>,
    pub made_at: Duration,
}

struct State {
    rng: Rng,
    counts: Counts,
    /// The permits that the semaphore has, free or not.
    workers: usize,
    tokens: f64,
    filled_at: Duration,
}

pub struct Backend {
    spec: scenario::Backend,
    workers: Semaphore,
    state: Mutex<State>,
}

impl Backend {
    pub fn new(spec: &scenario::Backend, clients: usize, rng: Rng) -> Arc<Self> {
        let counts = Counts { successes: vec![0; clients], ..Counts::default() };
        let tokens = spec.rate_limit.map_or(0.0, |limit| limit.burst.0 as f64);
        let state = State { rng, counts, workers: 0, tokens, filled_at: Duration::ZERO };
        let mut spec = spec.clone();
        spec.changes.sort_by_key(|change| change.at.0);
        Arc::new(Self { spec, workers: Semaphore::new(0), state: Mutex::new(state) })
    }

    pub fn counts(&self) -> Counts {
        self.state().counts.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("the run ends at the first panic")
    }

    pub async fn serve(self: Arc<Self>, request: Request) -> Result<(), Overloaded> {
        let arrived = engine::now();
        let now = Conditions::at(&self.spec, arrived);
        let refusal = self.admit(request, &now, arrived);
        let _in_flight = Counted::new(&self, |counts| &mut counts.in_flight);
        if now.hangs {
            return std::future::pending().await;
        }
        if let Some(refusal) = refusal {
            engine::sleep(
                Duration::from_secs_f64(
                    self.spec.refusal_time.0.max(MIN_REFUSAL_TIME) * now.mean_latency,
                ) + self.spec.path_delay.0,
            )
            .await;
            return Err(refusal);
        }

        let worker = match self.spec.when_busy {
            WhenBusy::Share | WhenBusy::Ignore => None,
            _ => {
                let _queued = Counted::new(&self, |counts| &mut counts.queued);
                self.workers.acquire().await.ok()
            }
        };
        let started = engine::now();
        let now = Conditions::at(&self.spec, started);
        let (service_time, fails) = self.draw(&now, started);
        engine::sleep_until(started + service_time).await;
        if let Some(worker) = worker {
            let mut state = self.state();
            if state.workers as f64 > now.workers {
                state.workers -= 1;
                worker.forget();
            }
        }
        if !self.spec.path_delay.0.is_zero() {
            engine::sleep(self.spec.path_delay.0).await;
        }
        if fails {
            return Err(Overloaded { retry_after: None });
        }
        if let Some(client) = request.client {
            let counts = &mut self.state().counts;
            counts.successes[client] += 1;
            counts.rtt += (started + service_time + self.spec.path_delay.0 - arrived).as_secs_f64();
            counts.unloaded_rtt += now.unloaded_rtt(&self.spec);
            counts.waited += (arrived - request.made_at).as_secs_f64();
        }
        Ok(())
    }

    fn admit(&self, request: Request, now: &Conditions, time: Duration) -> Option<Overloaded> {
        let state = &mut *self.state();
        let wanted = now.workers as usize;
        if wanted > state.workers {
            self.workers.add_permits(wanted - state.workers);
            state.workers = wanted;
        } else if wanted < state.workers {
            state.workers -= self.workers.forget_permits(state.workers - wanted);
        }

        let is_shed =
            self.spec.when_busy == WhenBusy::Shed && self.workers.available_permits() == 0;
        let mut refusal = is_shed.then_some(Overloaded { retry_after: None });
        if let Some(limit) = self.spec.rate_limit.filter(|_| !is_shed) {
            let refill = (time - state.filled_at).as_secs_f64() * limit.rate.0;
            (state.tokens, state.filled_at) =
                ((state.tokens + refill).min(limit.burst.0 as f64), time);
            if state.tokens >= 1.0 {
                state.tokens -= 1.0;
            } else {
                refusal = Some(Overloaded { retry_after: limit.retry_after.map(|it| it.0) });
            }
        }
        if request.client.is_some() {
            state.counts.arrived += 1;
            state.counts.refused += u64::from(refusal.is_some());
        }
        refusal
    }

    /// The service time of a request that starts now, and whether it fails.
    fn draw(&self, now: &Conditions, time: Duration) -> (Duration, bool) {
        let State { rng, counts, .. } = &mut *self.state();
        if (counts.in_flight - counts.queued) as f64 >= 0.9 * now.workers {
            counts.busy_at.get_or_insert(time);
        }
        let slow = self.spec.slow.filter(|slow| rng.f64() < slow.share.0);
        let mean = slow.map_or(now.latency, |slow| slow.latency.0.as_secs_f64());
        let noise = match self.spec.distribution {
            Distribution::Exponential => exponential(rng),
            Distribution::Uniform => 2.0 * rng.f64(),
            Distribution::LogNormal => {
                let normal =
                    (2.0 * exponential(rng)).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
                (self.spec.sigma.0 * (normal - self.spec.sigma.0 / 2.0)).exp()
            }
        };
        let slowdown = match self.spec.when_busy {
            WhenBusy::Thrash => 1.0 + counts.queued as f64 / (2.0 * now.workers),
            WhenBusy::Share => (counts.in_flight as f64 / now.workers).max(1.0),
            _ => 1.0,
        };
        let service_time =
            Duration::from_secs_f64(mean * noise * slowdown).max(Duration::from_nanos(1));
        (service_time, rng.f64() < now.errors)
    }
}

/// A draw with mean 1.
pub fn exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

/// Adds one to a count for as long as it lives, so that a cancelled request leaves none behind.
struct Counted<'a>(&'a Backend, fn(&mut Counts) -> &mut usize);

impl<'a> Counted<'a> {
    fn new(backend: &'a Backend, count: fn(&mut Counts) -> &mut usize) -> Self {
        *count(&mut backend.state().counts) += 1;
        Self(backend, count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        *self.1(&mut self.0.state().counts) -= 1;
    }
}
