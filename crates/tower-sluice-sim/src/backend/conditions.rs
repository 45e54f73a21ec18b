//! What a backend's settings come to at a given time.

use std::{f64::consts::PI, time::Duration};

use fastrand::Rng;

use crate::scenario::{Backend, Distribution, Drift, Pauses, WhenBusy};

/// The backend's settings at one time. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// In each replica.
    pub workers: f64,
    /// The mean service time of the ordinary requests and of the slow ones.
    latency: f64,
    slow_latency: f64,
    slow_share: f64,
    pub errors: f64,
    pub hangs: bool,
    pub is_down: bool,
}

impl Conditions {
    pub fn at(spec: &Backend, time: Duration) -> Self {
        let (mut workers, mut latency) = (spec.workers.0 as f64, spec.latency.0.as_secs_f64());
        let (mut errors, mut hangs, mut is_down) = (spec.errors.0, false, false);
        for change in spec.changes.iter().filter(|change| change.at.0 <= time) {
            let done = (time - change.at.0).div_duration_f64(change.over.0).min(1.0);
            let approach =
                |value: &mut f64, to: Option<f64>| *value += done * (to.unwrap_or(*value) - *value);
            approach(&mut workers, change.workers.map(|it| it.0 as f64));
            approach(&mut latency, change.latency.map(|it| it.0.as_secs_f64()));
            approach(&mut errors, change.errors.map(|it| it.0));
            hangs = change.hangs.unwrap_or(hangs);
            is_down = change.down.unwrap_or(is_down);
        }
        let drift = spec.drift.map_or(1.0, |drift| drift_at(drift, spec.seed, time));
        let (slow_share, slow_latency) = spec.slow.map_or((0.0, 0.0), |slow| {
            let flipped = slow.flips.filter(|it| time.div_duration_f64(it.every.0) % 2.0 >= 1.0);
            (flipped.map_or(slow.share, |it| it.to).0, slow.latency.0.as_secs_f64())
        });
        Self {
            workers: workers.round(),
            latency: drift * latency,
            slow_latency: drift * slow_latency,
            slow_share,
            errors,
            hangs,
            is_down,
        }
    }

    pub fn mean_latency(&self) -> f64 {
        self.latency + self.slow_share * (self.slow_latency - self.latency)
    }

    /// The service time of one request. A `size` from a trace takes the place of the distribution.
    pub fn draw(&self, spec: &Backend, size: Option<f64>, rng: &mut Rng) -> f64 {
        let mean = if rng.f64() < self.slow_share { self.slow_latency } else { self.latency };
        mean * size.unwrap_or_else(|| match spec.distribution {
            Distribution::Exponential => exponential(rng),
            Distribution::Uniform => 2.0 * rng.f64(),
            Distribution::LogNormal => {
                let normal = (2.0 * exponential(rng)).sqrt() * (2.0 * PI * rng.f64()).cos();
                (spec.sigma.0 * (normal - spec.sigma.0 / 2.0)).exp()
            }
        })
    }

    /// Requests a second.
    fn capacity(&self, spec: &Backend) -> f64 {
        let full_batch =
            spec.batching.map_or(1.0, |it| it.step_time(self.workers) / it.step_time(1.0));
        // Each replica gets the same share, so the slowest one fills first.
        let slowest = spec.slow_replica.map_or(1.0, |it| it.0);
        let running = spec.pauses.map_or(1.0, |it| 1.0 - it.length.0.div_duration_f64(it.every.0));
        let misses = spec.cache.map_or(1.0, |it| 1.0 - it.hits.0);
        let by_workers = running * self.workers * spec.replicas.0 as f64
            / (self.mean_latency() * full_batch * slowest * misses);
        match spec.rate_limit {
            _ if self.hangs || self.is_down => 0.0,
            Some(limit) if spec.when_busy == WhenBusy::Ignore => limit.rate.0,
            Some(limit) => by_workers.min(limit.rate.0),
            None => by_workers,
        }
    }

    /// How many requests the backend could serve between two times.
    pub fn total_capacity(spec: &Backend, from: Duration, to: Duration) -> f64 {
        const STEPS: u32 = 600;
        let step = (to - from) / STEPS;
        let rates =
            (0..STEPS).map(|index| Self::at(spec, from + step * index + step / 2).capacity(spec));
        rates.sum::<f64>() * (to - from).as_secs_f64() / f64::from(STEPS)
    }

    pub fn unloaded_rtt(&self, spec: &Backend) -> f64 {
        let slower = spec.slow_replica.map_or(0.0, |it| it.0 - 1.0) / spec.replicas.0 as f64;
        let origin = self.mean_latency() * (1.0 + slower);
        let cached = spec.cache.map_or(0.0, |it| it.hits.0 * (it.latency.0.as_secs_f64() - origin));
        origin + cached + spec.path_delay.0.as_secs_f64()
    }
}

/// Glides along half a cosine from one random level to the next.
fn drift_at(drift: Drift, seed: u64, time: Duration) -> f64 {
    let position = time.div_duration_f64(drift.every.0);
    let level = |index: u64| 2.0 * rng_for(seed, index).f64() - 1.0;
    let (from, to) = (level(position as u64), level(position as u64 + 1));
    drift.factor.0.powf(from + (to - from) * (1.0 - (PI * position.fract()).cos()) / 2.0)
}

/// When `work` that begins at `start` is done. The process pauses at the end of each period.
pub fn finish_time(pauses: Option<Pauses>, start: Duration, work: f64) -> Duration {
    let Some(Pauses { every, length }) = pauses else {
        return start + Duration::from_secs_f64(work).max(Duration::from_nanos(1));
    };
    let (every, running) = (every.0.as_secs_f64(), (every.0 - length.0).as_secs_f64());
    let time = start.as_secs_f64();
    let done = (time % every).min(running) + work;
    let end = time - time % every + (done / running).floor() * every + done % running;
    Duration::from_secs_f64(end).max(start + Duration::from_nanos(1))
}

/// The `index`-th of the independent generators that `seed` stands for.
pub fn rng_for(seed: u64, index: u64) -> Rng {
    Rng::with_seed(Rng::with_seed(seed).u64(..) ^ Rng::with_seed(!index).u64(..))
}

/// A draw with mean 1.
pub fn exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}
