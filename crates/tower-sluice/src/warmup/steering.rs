//! The biased coin, and the tick that sets its bias.

use std::time::Duration;

use fastrand::Rng;

use super::{Cap, Controller, Pid, controller::response_time, progress::Progress, stage::HOUR};

/// Arrivals are a surge when a tick has this many requests, and twice the units expected.
const SURGE_REQUESTS: u32 = 4;
const SURGE_FACTOR: f64 = 2.0;

/// The control loop of one window, which starts afresh with the next.
#[derive(Debug)]
struct Loop {
    window: (Cap, Duration),
    pid: Pid,
    ceiling: u64,
}

#[derive(Debug)]
pub(super) struct Steering {
    /// Requests before this time use the probability as it is.
    pub(super) next_tick: Duration,
    pub(super) probability: f64,
    rng: Rng,
    /// What has arrived since the last tick.
    units: u64,
    requests: u32,
    surge_at: u64,
    surged: bool,
    /// Units a second, here and in the whole fleet.
    rate: f64,
    pub(super) fleet_rate: f64,
    /// The lowest output of the loops, which is the one that counts.
    output: f64,
    ticked_at: Duration,
    tick: Duration,
    loops: Vec<Loop>,
}

impl Steering {
    pub(super) fn new(rng: Rng, now: Duration) -> Self {
        Self {
            next_tick: Duration::ZERO,
            probability: 0.0,
            rng,
            units: 0,
            requests: 0,
            surge_at: 0,
            surged: false,
            rate: 0.0,
            fleet_rate: 0.0,
            output: 0.0,
            ticked_at: now,
            tick: Duration::ZERO,
            loops: Vec::new(),
        }
    }

    /// Counts an arrival, and tosses the coin for it.
    #[inline]
    pub(super) fn toss(&mut self, cost: u64, controller: &Controller) -> bool {
        self.units = self.units.saturating_add(cost);
        self.requests = self.requests.saturating_add(1);
        if self.units > self.surge_at && self.requests >= SURGE_REQUESTS {
            self.surged = true;
            self.rate = self.units as f64 / self.tick.as_secs_f64();
            self.set_probability(controller);
        }
        self.probability >= 1.0 || self.rng.f64() < self.probability
    }

    pub(super) fn random(&mut self) -> f64 {
        self.rng.f64()
    }

    /// Whether no window is further ahead of its setpoint than the margin.
    #[inline]
    pub(super) fn is_on_pace(&self, progress: &Progress) -> bool {
        self.loops.iter().zip(&progress.windows).all(|(it, window)| window.used <= it.ceiling)
    }

    /// Whether anything has arrived since the last tick.
    pub(super) fn has_arrivals(&self) -> bool {
        self.requests > 0
    }

    /// Ends the tick's count of arrivals, and returns their units.
    pub(super) fn measure(&mut self, progress: &Progress, now: Duration) -> u64 {
        let elapsed = now.saturating_sub(self.ticked_at).max(self.tick).as_secs_f64();
        let units = std::mem::take(&mut self.units);
        if elapsed > 0.0 {
            let memory = response_time(shortest_window(progress)).as_secs_f64();
            let weight = if self.surged { 1.0 } else { 1.0 - (-elapsed / memory).exp() };
            self.rate += weight * (units as f64 / elapsed - self.rate);
        }
        (self.requests, self.surged) = (0, false);
        units
    }

    /// Sets the probability. `unspent` of what the windows have used is still in this process's hand.
    pub(super) fn steer(&mut self, progress: &Progress, unspent: u64, controller: &Controller) {
        let now = progress.now;
        let elapsed = now.saturating_sub(self.ticked_at);
        self.loops.truncate(progress.windows.len());
        self.loops.reserve_exact(progress.windows.len() - self.loops.len());
        self.output = f64::INFINITY;
        for (index, window) in progress.windows.iter().enumerate() {
            let id = (window.cap, window.start);
            let fresh = || Loop { window: id, pid: controller.pid(window.cap), ceiling: 0 };
            match self.loops.get_mut(index) {
                Some(it) if it.window == id => {}
                Some(it) => *it = fresh(),
                None => self.loops.push(fresh()),
            }
            let error =
                controller.setpoint(window, now) - window.used.saturating_sub(unspent) as f64;
            let elapsed = elapsed.min(now.saturating_sub(window.start));
            self.output = self.output.min(self.loops[index].pid.update(error, elapsed));
            self.loops[index].ceiling = controller.ceiling(window, now);
        }
        self.ticked_at = now;
        self.tick = controller.tick(shortest_window(progress));
        let rest_ends = progress.rest.map(|rest| rest.until).filter(|&until| until > now);
        self.next_tick =
            (now + self.tick).min(rest_ends.unwrap_or(Duration::MAX)).min(progress.next_boundary());
        self.set_probability(controller);
    }

    /// The units that this process expects to send in `span`.
    pub(super) fn expected_in(&self, span: Duration) -> f64 {
        self.probability * self.rate * span.as_secs_f64()
    }

    fn set_probability(&mut self, controller: &Controller) {
        self.probability = controller.probability(self.output, self.rate.max(self.fleet_rate));
        self.surge_at = (SURGE_FACTOR * self.rate * self.tick.as_secs_f64()) as u64;
    }
}

pub(super) fn shortest_window(progress: &Progress) -> Duration {
    progress.windows.first().map_or(HOUR, |window| window.cap.window)
}
