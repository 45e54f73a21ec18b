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
    backend::{Request, exponential},
    engine,
    scenario::{Bursts, MAX_CALLERS, MAX_REQUESTS, Traffic},
    stack::{Client, Stack},
};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_secs(86_400);

/// What the callers of all clients have counted.
#[derive(Debug, Default)]
pub struct Tally {
    pub offered: Cell<u64>,
    /// Refused by our own layers.
    pub rejected: Cell<u64>,
    open: Cell<usize>,
}

impl Tally {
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
}

impl Callers {
    /// Always has another request to send, while fewer than `callers` are open.
    pub async fn saturate(self, callers: usize) {
        let (mut client, callers) = (self.client(), Arc::new(Semaphore::new(callers)));
        while !self.tally.is_too_large() {
            let Ok(caller) = callers.clone().acquire_owned().await else { return };
            let response = self.send(&mut client).await;
            engine::spawn(async move {
                if let Some(rejected) = response.await {
                    engine::sleep(rejected.retry_after().unwrap_or_default().max(MIN_RETRY_DELAY))
                        .await;
                }
                drop(caller);
            });
        }
    }

    /// Sends at random, `rate` a second, each request from a new caller. `timing` places the
    /// bursts, and is the same for all clients.
    pub async fn poisson(self, traffic: Traffic, rate: f64, mut rng: Rng, mut timing: Rng) {
        let Some(Bursts { every, length, at, weekdays_only }) = traffic.bursts else {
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
            let (this, mut client) = (self.clone(), self.client());
            engine::spawn(async move { this.send(&mut client).await.map(drop).await });
        }
    }

    fn client(&self) -> Client {
        self.stack.borrow().client.clone()
    }

    /// Waits for readiness and calls. The future that it returns gives our layers' refusal, if any.
    async fn send(&self, client: &mut Client) -> impl Future<Output = Option<Rejected>> + use<> {
        let tally = self.tally.clone();
        tally.offered.set(tally.offered.get() + 1);
        tally.open.set(tally.open.get() + 1);
        let request = Request { client: self.index, made_at: engine::now() };
        let mut response = client.ready().await.expect("the models are never broken").call(request);
        if let Some(limit) = self.outer_timeout {
            response = tokio::time::timeout(limit, response).map(|result| result?).boxed();
        }
        response.map(move |result| {
            tally.open.set(tally.open.get() - 1);
            let rejected = Rejected::find(&*result.err()?)?.clone();
            tally.rejected.set(tally.rejected.get() + 1);
            Some(rejected)
        })
    }
}
