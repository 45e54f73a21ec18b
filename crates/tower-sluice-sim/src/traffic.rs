//! The callers.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::sync::Semaphore;
use tower::{Service, ServiceExt};
use tower_sluice::Rejected;

use crate::{
    backend::{Request, exponential, rng_for},
    engine,
    scenario::{Arrival, Bursts, Class, FanOut, MAX_CALLERS, MAX_REQUESTS, Traffic},
    stack::{Client, Stack},
};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_secs(86_400);

/// One request, as its caller sees it. Times are in seconds, and narrow, as there are millions.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub made_at: f32,
    pub class: u16,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Open,
    /// After this long, waiting included.
    Served(f32),
    Failed,
}

/// What the callers of all clients have counted.
#[derive(Debug, Default)]
pub struct Tally {
    pub offered: Cell<u64>,
    /// Refused by our own layers.
    pub rejected: Cell<u64>,
    open: Cell<usize>,
    /// Every call, if they are to be kept.
    pub calls: Option<RefCell<Vec<Call>>>,
    seed: u64,
}

impl Tally {
    pub fn new(seed: u64, keeps_calls: bool) -> Self {
        Self { seed, calls: keeps_calls.then(RefCell::default), ..Self::default() }
    }

    /// Refusals and backlogs can make a run much larger than its estimate.
    pub fn is_too_large(&self) -> bool {
        self.offered.get() > MAX_REQUESTS || self.open.get() > MAX_CALLERS
    }
}

/// The callers of one client.
#[derive(Clone)]
pub struct Callers {
    pub index: Option<usize>,
    /// It is replaced when the client restarts.
    pub stack: Rc<RefCell<Stack>>,
    pub tally: Rc<Tally>,
    pub outer_timeout: Option<Duration>,
    pub classes: Rc<[Class]>,
}

impl Callers {
    /// Sends this client's `share` of the traffic. `timing` places the bursts, and is the same for
    /// all clients.
    pub async fn send_all(self, traffic: Traffic, share: f64, rng: Rng, timing: Rng) {
        let (index, clients) = (self.index.unwrap_or(0), traffic.clients.0);
        if let Some(fan_out) = traffic.fan_out {
            engine::spawn(self.clone().fan_out(fan_out, share));
        }
        if let Some(trace) = &traffic.trace {
            return self.replay(trace.arrivals.iter().skip(index).step_by(clients)).await;
        }
        let Some(rate) = traffic.rate.map(|rate| rate.0 * share) else {
            return self.saturate(traffic.callers.0).await;
        };
        if let Some(surges) = traffic.surges {
            let (more, rng) = (rate * (surges.factor.0 - 1.0), rng_for(rng.get_seed(), 0));
            engine::spawn(self.clone().poisson(
                Some(surges.as_bursts()),
                more,
                rng,
                timing.clone(),
            ));
        }
        self.poisson(traffic.bursts, rate, rng, timing).await;
    }

    /// Always has another request to send, while fewer than `callers` are open.
    pub async fn saturate(self, callers: usize) {
        let (mut client, callers) = (self.client(), Arc::new(Semaphore::new(callers)));
        while !self.tally.is_too_large() {
            let Ok(caller) = callers.clone().acquire_owned().await else { return };
            let response = self.send(&mut client, None).await;
            engine::spawn(async move {
                if let Some(rejected) = response.await {
                    engine::sleep(rejected.retry_after().unwrap_or_default().max(MIN_RETRY_DELAY))
                        .await;
                }
                drop(caller);
            });
        }
    }

    /// Sends at random, `rate` a second: all the time, or during `bursts`.
    async fn poisson(self, bursts: Option<Bursts>, rate: f64, mut rng: Rng, mut timing: Rng) {
        let Some(Bursts { every, length, at, weekdays_only }) = bursts else {
            return self.send_until(Duration::MAX, rate, &mut rng).await;
        };
        for period in (0..u32::MAX).map(|index| every.0.saturating_mul(index)) {
            let start =
                period + at.map_or_else(|| (every.0 - length.0).mul_f64(timing.f64()), |at| at.0);
            engine::sleep_until(start).await;
            // A run starts on a Monday, at midnight.
            if !weekdays_only || start.as_secs() / DAY.as_secs() % 7 < 5 {
                self.send_until(start + length.0, rate, &mut rng).await;
            }
        }
    }

    async fn send_until(&self, end: Duration, rate: f64, rng: &mut Rng) {
        let mut next = engine::now();
        loop {
            next = next.saturating_add(
                Duration::try_from_secs_f64(exponential(rng) / rate).unwrap_or(Duration::MAX),
            );
            if next >= end || self.tally.is_too_large() {
                return;
            }
            engine::sleep_until(next).await;
            self.send_from_new_caller(None);
        }
    }

    async fn fan_out(self, FanOut { every, size }: FanOut, share: f64) {
        while !self.tally.is_too_large() {
            engine::sleep(every.0).await;
            for _ in 0..(size.0 as f64 * share).round() as usize {
                self.send_from_new_caller(None);
            }
        }
    }

    async fn replay(&self, arrivals: impl Iterator<Item = &Arrival>) {
        for arrival in arrivals.take_while(|_| !self.tally.is_too_large()) {
            engine::sleep_until(arrival.at).await;
            self.send_from_new_caller(arrival.size);
        }
    }

    fn send_from_new_caller(&self, size: Option<f64>) {
        let (this, mut client) = (self.clone(), self.client());
        engine::spawn(async move { this.send(&mut client, size).await.map(drop).await });
    }

    fn client(&self) -> Client {
        self.stack.borrow().client.clone()
    }

    /// Waits for readiness and calls. The future that it returns gives our layers' refusal, if any.
    async fn send(
        &self,
        client: &mut Client,
        size: Option<f64>,
    ) -> impl Future<Output = Option<Rejected>> + use<> {
        let (tally, made_at) = (self.tally.clone(), engine::now());
        let number = tally.offered.replace(tally.offered.get() + 1);
        tally.open.set(tally.open.get() + 1);
        let seed = rng_for(tally.seed, number).get_seed();
        let class = Class::pick(&self.classes, rng_for(!tally.seed, number).f64());
        if let Some(calls) = &tally.calls {
            let made_at = made_at.as_secs_f32();
            calls.borrow_mut().push(Call { made_at, class, ending: Ending::Open });
        }
        let request = Request { client: self.index, made_at, seed, size, class };
        let mut response = client.ready().await.expect("the models are never broken").call(request);
        if let Some(limit) = self.outer_timeout {
            response = tokio::time::timeout(limit, response).map(|result| result?).boxed();
        }
        response.map(move |result| {
            tally.open.set(tally.open.get() - 1);
            // At the run's last instant, the calls may have been collected already.
            if let Some(calls) = &tally.calls
                && let Some(call) = calls.borrow_mut().get_mut(number as usize)
            {
                call.ending = match result {
                    Ok(()) => Ending::Served((engine::now() - made_at).as_secs_f32()),
                    Err(_) => Ending::Failed,
                };
            }
            let rejected = Rejected::find(&*result.err()?)?.clone();
            tally.rejected.set(tally.rejected.get() + 1);
            Some(rejected)
        })
    }
}
