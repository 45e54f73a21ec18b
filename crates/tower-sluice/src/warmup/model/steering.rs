//! The biased coin, and the tick that sets its bias.

use std::time::Duration;

use fastrand::Rng;

use super::{
    controller::{Controller, response_time},
    pid::Pid,
    progress::Progress,
    stage::Cap,
};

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

/// What the probability follows.
#[derive(Clone, Copy, Debug)]
enum Target {
    /// A stage's share, from 0 to 1.
    Share(f64),
    /// The lowest output of the loops, which is the one that counts.
    Output(f64),
}

#[derive(Debug)]
pub(crate) struct Steering {
    /// Requests before this time use the probability as it is.
    pub(crate) next_tick: Duration,
    pub(crate) probability: f64,
    rng: Rng,
    /// What has arrived since the last tick.
    units: u64,
    requests: u32,
    surge_at: u64,
    surged: bool,
    /// Units a second, here and in the whole fleet.
    rate: f64,
    pub(crate) fleet_rate: f64,
    target: Target,
    ticked_at: Duration,
    tick: Duration,
    loops: Vec<Loop>,
}

impl Steering {
    pub(crate) fn new(rng: Rng, now: Duration) -> Self {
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
            target: Target::Output(0.0),
            ticked_at: now,
            tick: Duration::ZERO,
            loops: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn note_arrival(&mut self, cost: u64, controller: &Controller) {
        self.units = self.units.saturating_add(cost);
        self.requests = self.requests.saturating_add(1);
        if self.units > self.surge_at && self.requests >= SURGE_REQUESTS {
            self.surged = true;
            self.rate = self.units as f64 / self.tick.as_secs_f64();
            self.set_probability(controller);
        }
    }

    /// Tosses the coin, or takes a sticky user's `fraction` as the toss. The request stands for
    /// `weight` requests of the traffic that a percentage is measured in.
    #[inline]
    pub(crate) fn toss(&mut self, fraction: Option<f64>, weight: f64) -> bool {
        let probability = match self.target {
            Target::Share(share) => share * weight,
            Target::Output(_) => self.probability,
        };
        probability >= 1.0 || fraction.unwrap_or_else(|| self.rng.f64()) < probability
    }

    pub(crate) fn random(&mut self) -> f64 {
        self.rng.f64()
    }

    /// Whether no window is further ahead of its setpoint than the margin.
    #[inline]
    pub(crate) fn is_on_pace(&self, progress: &Progress) -> bool {
        self.loops.iter().zip(&progress.windows).all(|(it, window)| window.used <= it.ceiling)
    }

    /// Whether anything has arrived since the last tick.
    pub(crate) fn has_arrivals(&self) -> bool {
        self.requests > 0
    }

    /// Ends the tick's count of arrivals, and returns their units.
    pub(crate) fn measure(&mut self, progress: &Progress, now: Duration) -> u64 {
        let elapsed = now.saturating_sub(self.ticked_at).max(self.tick).as_secs_f64();
        let units = std::mem::take(&mut self.units);
        if elapsed > 0.0 {
            let memory = response_time(progress.shortest_window()).as_secs_f64();
            let weight = if self.surged { 1.0 } else { 1.0 - (-elapsed / memory).exp() };
            self.rate += weight * (units as f64 / elapsed - self.rate);
        }
        (self.requests, self.surged) = (0, false);
        units
    }

    /// Sets the probability: to `percent` if there is one, or else by the controller. `unspent` of
    /// what the windows have used is still in this process's hand.
    pub(crate) fn steer(
        &mut self,
        progress: &Progress,
        percent: Option<f64>,
        unspent: u64,
        controller: &Controller,
    ) {
        let now = progress.now;
        self.target = match percent {
            Some(percent) => {
                self.loops.clear();
                Target::Share(percent / 100.0)
            }
            None => Target::Output(self.run_loops(progress, unspent, controller)),
        };
        self.ticked_at = now;
        self.tick = controller.tick(progress.shortest_window());
        let rest_ends = progress.rest.map(|rest| rest.until).filter(|&until| until > now);
        self.next_tick =
            (now + self.tick).min(rest_ends.unwrap_or(Duration::MAX)).min(progress.next_boundary());
        self.set_probability(controller);
    }

    fn run_loops(&mut self, progress: &Progress, unspent: u64, controller: &Controller) -> f64 {
        let now = progress.now;
        let elapsed = now.saturating_sub(self.ticked_at);
        self.loops.truncate(progress.windows.len());
        self.loops.reserve_exact(progress.windows.len() - self.loops.len());
        let mut lowest = f64::INFINITY;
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
            let output = self.loops[index].pid.update(error, elapsed);
            let campaign = progress.campaigns.last_length.filter(|_| error > 0.0);
            let hurried = campaign.and_then(|it| controller.campaign_rate(window.cap, it.time()));
            lowest = lowest.min(hurried.map_or(output, |rate| rate.max(output)));
            self.loops[index].ceiling = controller.ceiling(window, now);
        }
        lowest
    }

    /// The units that this process expects to send in `span`.
    pub(crate) fn expected_in(&self, span: Duration) -> f64 {
        self.probability * self.rate * span.as_secs_f64()
    }

    fn set_probability(&mut self, controller: &Controller) {
        self.probability = match self.target {
            Target::Share(share) => share,
            Target::Output(output) => {
                controller.probability(output, self.rate.max(self.fleet_rate))
            }
        };
        self.surge_at = (SURGE_FACTOR * self.rate * self.tick.as_secs_f64()) as u64;
    }
}
