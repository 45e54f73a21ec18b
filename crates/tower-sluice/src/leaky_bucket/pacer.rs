//! The in-process schedule.

use std::time::Duration;

use super::{
    Rate,
    source::{Demand, NextSlot, Schedule, validate_rates},
};
use crate::InvalidSetting;

/// At most this much of a rate may leave with no look at the clock, and so perhaps all at once.
const SPARE_SPAN: Duration = Duration::from_micros(100);

/// Nanoseconds with 32 bits of fraction, so that a slot of 1/7 s doesn't drift.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Fine(u128);

impl Fine {
    const FRACTION_BITS: u32 = 32;

    #[inline]
    fn of(time: Duration) -> Self {
        Self(time.as_nanos() << Self::FRACTION_BITS)
    }

    #[inline]
    fn plus(self, count: u64, slot: Self) -> Self {
        Self(self.0.saturating_add(slot.0.saturating_mul(count.into())))
    }

    fn rounded_up(self) -> Duration {
        let nanos = self.0.div_ceil(1 << Self::FRACTION_BITS);
        u64::try_from(nanos).map_or(Duration::MAX, Duration::from_nanos)
    }
}

/// The schedule of one rate.
#[derive(Clone, Debug)]
struct Lane {
    slot: Fine,
    /// When the slot of the latest release ends.
    due: Fine,
    counts_requests: bool,
}

impl Lane {
    fn new(rate: Rate) -> Self {
        let slot = Fine(Fine::of(rate.period()).0 / u128::from(rate.quota()));
        Self { slot, due: Fine(0), counts_requests: rate.counts_requests() }
    }

    /// Where the next slot starts: being a little late continues the schedule, more restarts it.
    #[inline]
    fn start(&self, now: Fine, allowance: Fine) -> Fine {
        let is_new = self.due == Fine(0);
        if is_new || now.0.saturating_sub(self.due.0) >= allowance.0 {
            self.due.max(now)
        } else {
            self.due
        }
    }

    #[inline]
    fn end_of(&self, demand: Demand, start: Fine) -> Fine {
        start.plus(if self.counts_requests { demand.requests } else { demand.cost }, self.slot)
    }
}

/// Spaces releases evenly under one or more rates. A pure state machine, handed the time.
#[derive(Clone, Debug)]
pub struct Pacer {
    lanes: Vec<Lane>,
    allowance: Fine,
    paused_until: Fine,
}

impl Pacer {
    /// A pacer whose releases may be late by less than `allowance` without restarting it.
    pub fn new(rates: &[Rate], allowance: Duration) -> Result<Self, InvalidSetting> {
        validate_rates(rates).map(|()| Self::unchecked(rates, allowance))
    }

    pub(super) fn unchecked(rates: &[Rate], allowance: Duration) -> Self {
        Self { lanes: lanes(rates), allowance: Fine::of(allowance), paused_until: Fine(0) }
    }

    /// How many requests of cost 1 may leave from now on, whenever they come, within the bound.
    ///
    /// They use slots that have passed already, and are still inside the allowance.
    #[inline]
    pub(super) fn spare(&self, now: Duration) -> usize {
        let now = Fine::of(now);
        let spare = |lane: &Lane| {
            let lag = now.0.saturating_sub(lane.start(now, self.allowance).0);
            let span = lag.min(Fine::of(SPARE_SPAN).0) as u64;
            u64::try_from(lane.slot.0).map_or(0, |slot| span / slot)
        };
        self.lanes.iter().map(spare).min().unwrap_or(0) as usize
    }

    /// Charges [`spare`](Self::spare) slots. After a restart, they count as the ones just past.
    pub(super) fn charge_spare(&mut self, now: Duration, count: usize) {
        self.occupy(now, Demand::new(count as u64, count as u64));
        self.lanes.iter_mut().for_each(|lane| lane.due = lane.due.min(Fine::of(now)));
    }

    #[inline]
    fn occupy(&mut self, now: Duration, demand: Demand) {
        let now = Fine::of(now);
        for lane in &mut self.lanes {
            lane.due = lane.end_of(demand, lane.start(now, self.allowance));
        }
    }
}

fn lanes(rates: &[Rate]) -> Vec<Lane> {
    rates.iter().filter(|rate| rate.validate().is_ok()).map(|&rate| Lane::new(rate)).collect()
}

impl Schedule for Pacer {
    #[inline]
    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
        let now = Fine::of(now);
        let ends =
            self.lanes.iter().map(|lane| lane.end_of(ahead, lane.start(now, self.allowance)));
        match ends.max() {
            Some(due) if due <= now => NextSlot::Now,
            Some(due) => NextSlot::At(due.rounded_up()),
            None => NextSlot::Unavailable,
        }
    }

    #[inline]
    fn charge(&mut self, now: Duration, cost: u64) {
        self.occupy(now, Demand::new(1, cost));
    }

    fn settle(&mut self, now: Duration, estimated: u64, actual: u64) {
        self.occupy(now, Demand::new(0, actual.saturating_sub(estimated)));
        // A refund shortens what is still to come. It never turns into credit, or ends a pause.
        let floor = Fine::of(now).max(self.paused_until);
        for lane in self.lanes.iter_mut().filter(|lane| lane.due > floor) {
            let refund = lane.end_of(Demand::new(0, estimated.saturating_sub(actual)), Fine(0));
            lane.due = Fine(lane.due.0.saturating_sub(refund.0)).max(floor);
        }
    }

    /// What is left of the current slot is stretched or shrunk to the new rate.
    fn set_rates(&mut self, now: Duration, rates: &[Rate]) {
        let floor = Fine::of(now).max(self.paused_until);
        let mut old = std::mem::replace(&mut self.lanes, lanes(rates));
        for lane in &mut self.lanes {
            let same_kind = old.iter().position(|old| old.counts_requests == lane.counts_requests);
            lane.due = match same_kind.map(|index| old.remove(index)) {
                Some(old) if old.slot == lane.slot => old.due,
                Some(old) => {
                    let slots_left = old.due.0.saturating_sub(floor.0) as f64 / old.slot.0 as f64;
                    floor.plus(1, Fine((slots_left * lane.slot.0 as f64) as u128))
                }
                None => floor,
            };
        }
    }

    fn pause(&mut self, until: Duration) {
        self.paused_until = self.paused_until.max(Fine::of(until));
        for lane in &mut self.lanes {
            lane.due = lane.due.max(self.paused_until);
        }
    }

    /// The schedule starts now, so that a second service need not wait for this one's call.
    fn promise(&mut self, now: Duration) {
        self.occupy(now, Demand::NONE);
    }
}
