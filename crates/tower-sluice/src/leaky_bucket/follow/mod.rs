//! Following what a provider says is left of its quotas. A pure state machine, handed the time.
//!
//! It only ever adds delay to the bucket's own schedule, so the configured rate stays the ceiling.

mod others;
mod refilling;
mod report;
mod window;

use std::{collections::VecDeque, mem, time::Duration};

use self::{refilling::Refilling, report::Report, window::Window};
use crate::{
    admission::Demand,
    clock,
    cost::{Cost, Unit},
    quota::Quota,
};

/// A response's further quotas are ignored.
pub(super) const MAX_QUOTAS: usize = 8;
/// So many requests are remembered while no response tells of a quota.
const MAX_IN_FLIGHT: usize = 16_384;

/// The request whose response tells of the quotas.
#[derive(Clone, Copy, Debug)]
pub(super) struct Answered {
    /// Charges are numbered in the order in which they leave.
    pub(super) number: u64,
    pub(super) sent_at: Duration,
    pub(super) cost: Cost,
}

#[derive(Clone, Debug)]
enum Model {
    Window(Window),
    Refilling(Refilling),
}

#[derive(Clone, Debug)]
pub(super) struct Follower {
    quotas: Vec<(Quota, Model)>,
    /// The request of the latest report. A response to an earlier one is out of date.
    reported: u64,
    reported_at: Duration,
    /// The requests after that, and their sum.
    in_flight: VecDeque<Demand>,
    in_flight_sum: Demand,
    /// When a request last left, or a report last came.
    active_at: Duration,
    max_pause: Duration,
}

impl Follower {
    /// Starts at the first report, when `charges` requests have left that cost `charged` in all.
    /// Those in flight are taken to have cost the mean of the others.
    pub(super) fn new(first: Answered, charges: u64, charged: u64) -> Self {
        let mut follower = Self {
            quotas: Vec::new(),
            reported: first.number - 1,
            reported_at: Duration::ZERO,
            in_flight: VecDeque::new(),
            in_flight_sum: Demand::NONE,
            active_at: Duration::ZERO,
            max_pause: Duration::ZERO,
        };
        let mean = charged.saturating_sub(first.cost.total()) / (charges - 1).max(1);
        let output_share = first.cost.output() as f64 / first.cost.total().max(1) as f64;
        let output = ((mean as f64 * output_share) as u64).min(mean);
        follower.charge(Duration::ZERO, first.cost);
        let later = (charges - first.number).min(MAX_IN_FLIGHT as u64 - 1);
        (0..later).for_each(|_| follower.charge(Duration::ZERO, Cost::new(mean - output, output)));
        follower
    }

    /// The latest quotas, as they were announced.
    pub(super) fn quotas(&self) -> impl Iterator<Item = Quota> {
        self.quotas.iter().map(|(quota, _)| *quota)
    }

    /// These quotas replace all earlier ones. `burst_of` gives the bucket's burst in a unit.
    pub(super) fn report(
        &mut self,
        now: Duration,
        answered: Answered,
        quotas: impl Iterator<Item = Quota>,
        max_pause: Duration,
        burst_of: impl Fn(Unit) -> u64,
    ) {
        if answered.number <= self.reported {
            return;
        }
        let since_last = self.land(answered.number - self.reported);
        (self.reported_at, self.active_at, self.max_pause) = (now, now, max_pause);
        let mut count = 0;
        for quota in quotas.filter(|quota| quota.is_consistent()) {
            let report = Report {
                now: now.as_secs_f64(),
                sent_at: answered.sent_at.as_secs_f64(),
                limit: quota.limit.map(|limit| limit as f64),
                remaining: quota.remaining as f64,
                reset: quota.reset.as_secs_f64(),
                in_flight: self.in_flight_sum.count(quota.unit) as f64,
                since_last: since_last.count(quota.unit) as f64,
                burst: burst_of(quota.unit) as f64,
            };
            self.update(count, quota, report);
            count += 1;
        }
        self.quotas.truncate(count);
    }

    /// When a request may leave, if `ahead` leaves before it.
    pub(super) fn next_slot(&mut self, now: Duration, ahead: Demand, cost: Cost) -> Duration {
        let seconds = now.as_secs_f64();
        let slots = self.quotas.iter_mut().map(|(quota, model)| {
            let (ahead, own) = (ahead.count(quota.unit) as f64, quota.unit.of(cost) as f64);
            match model {
                Model::Window(window) => window.next_slot(seconds, ahead, own),
                Model::Refilling(refilling) => refilling.next_slot(seconds, ahead, own),
            }
        });
        let wait = clock::seconds(slots.fold(seconds, f64::max) - seconds);
        // Whatever the provider has said, a request goes each `max_pause` to ask again.
        let count = u32::try_from(ahead.requests.saturating_add(1)).unwrap_or(u32::MAX);
        let latest = self.active_at.saturating_add(self.max_pause.saturating_mul(count));
        now.saturating_add(wait).min(latest)
    }

    pub(super) fn charge(&mut self, now: Duration, cost: Cost) {
        if self.in_flight.len() == MAX_IN_FLIGHT {
            self.land(1);
        }
        self.in_flight.push_back(Demand::of(cost));
        (self.in_flight_sum, self.active_at) = (self.in_flight_sum + Demand::of(cost), now);
        self.count(Demand::of(cost), 1.0);
    }

    /// The request with this number was refused further in, and never sent.
    pub(super) fn take_back(&mut self, number: u64) {
        let place = number.checked_sub(self.reported + 1);
        let request = place.and_then(|place| self.in_flight.get_mut(place as usize));
        let request = request.map(mem::take).unwrap_or_default();
        self.in_flight_sum = self.in_flight_sum - request;
        self.count(request, -1.0);
    }

    fn count(&mut self, request: Demand, sign: f64) {
        for (quota, model) in &mut self.quotas {
            let (now, units) =
                (self.active_at.as_secs_f64(), sign * request.count(quota.unit) as f64);
            match model {
                Model::Window(window) => window.charge(now, units),
                Model::Refilling(refilling) => refilling.charge(now, units),
            }
        }
    }

    /// Brings a quota up to date, or starts it, and moves it to `place`.
    fn update(&mut self, place: usize, quota: Quota, report: Report) {
        let kind = |quota: &Quota| (quota.unit, quota.limit, quota.refills);
        let known = (place..self.quotas.len()).find(|&it| kind(&self.quotas[it].0) == kind(&quota));
        let Some(index) = known else {
            let model = match report.limit.filter(|_| quota.refills) {
                Some(limit) => Model::Refilling(Refilling::new(report, limit)),
                None => Model::Window(Window::new(report)),
            };
            return self.quotas.insert(place, (quota, model));
        };
        self.quotas.swap(place, index);
        self.quotas[place].0 = quota;
        match &mut self.quotas[place].1 {
            Model::Window(window) => window.update(report),
            Model::Refilling(refilling) => refilling.update(report),
        }
    }

    /// Takes the oldest `count` requests out of those in flight, and returns them.
    fn land(&mut self, count: u64) -> Demand {
        self.reported += count;
        let landed = self.in_flight.drain(..self.in_flight.len().min(count as usize));
        let sum = landed.fold(Demand::NONE, |sum, request| sum + request);
        self.in_flight_sum = self.in_flight_sum - sum;
        sum
    }

    /// What is not confirmed lapses, so that one odd response can't slow the bucket for good.
    pub(super) fn has_lapsed(&self, now: Duration) -> bool {
        now.saturating_sub(self.reported_at) >= self.max_pause.saturating_mul(2)
    }
}
