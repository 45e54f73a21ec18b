//! The in-process schedule.

use std::{slice, time::Duration};

use super::{Rate, rate::validate_rates, schedule::Schedule};
use crate::{
    InvalidSetting,
    admission::{Demand, NextSlot},
    clock::Stamp,
};

/// Nanoseconds with 32 bits of fraction, so that a slot of 1/7 s doesn't drift.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed(4))] // Each key has two of these for each rate.
struct Fine {
    nanos: u64,
    fraction: u32,
}

impl Fine {
    const ZERO: Self = Self { nanos: 0, fraction: 0 };
    const FRACTION_BITS: u32 = u32::BITS;

    #[inline]
    fn of(time: Stamp) -> Self {
        Self { nanos: time.nanos(), fraction: 0 }
    }

    fn from_bits(bits: u128) -> Self {
        let nanos = u64::try_from(bits >> Self::FRACTION_BITS).unwrap_or(u64::MAX);
        Self { nanos, fraction: bits as u32 }
    }

    #[inline]
    fn bits(self) -> u128 {
        u128::from(self.nanos) << Self::FRACTION_BITS | u128::from(self.fraction)
    }

    #[inline(always)]
    fn plus(self, count: u64, slot: Self) -> Self {
        let fraction = u128::from(self.fraction) + u128::from(slot.fraction) * u128::from(count);
        let nanos = u128::from(self.nanos) + u128::from(slot.nanos) * u128::from(count);
        let nanos = u64::try_from(nanos + (fraction >> Self::FRACTION_BITS)).unwrap_or(u64::MAX);
        Self { nanos, fraction: fraction as u32 }
    }

    fn minus(self, other: Self) -> Self {
        Self::from_bits(self.bits().saturating_sub(other.bits()))
    }

    #[inline]
    fn rounded_up(self) -> Stamp {
        Stamp::from_nanos(self.nanos.saturating_add((self.fraction > 0).into()))
    }
}

/// The schedule of one rate.
#[derive(Clone, Debug)]
struct Lane {
    slot: Fine,
    /// When the slot of the latest release ends. Zero before the first.
    due: Fine,
    counts_requests: bool,
}

impl Lane {
    fn new(rate: Rate) -> Self {
        let period = Fine::of(Stamp::of(rate.period()));
        let slot = Fine::from_bits(period.bits() / u128::from(rate.quota()));
        Self { slot, due: Fine::ZERO, counts_requests: rate.counts_requests() }
    }

    /// Where the next slot starts: being a little late continues the schedule, more restarts it.
    #[inline(always)]
    fn start(&self, now: Stamp, allowance: Stamp) -> Fine {
        let lateness = now.nanos().checked_sub(self.due.rounded_up().nanos());
        match lateness {
            Some(late) if late >= allowance.nanos() || self.due == Fine::ZERO => Fine::of(now),
            _ => self.due,
        }
    }

    #[inline(always)]
    fn end_of(&self, demand: Demand, start: Fine) -> Fine {
        start.plus(if self.counts_requests { demand.requests } else { demand.cost }, self.slot)
    }
}

/// One rate is the usual case, and needs no allocation for each key.
#[derive(Clone, Debug)]
enum Lanes {
    One(Lane),
    Many(Box<[Lane]>),
}

impl Lanes {
    fn new(rates: &[Rate]) -> Self {
        let mut lanes = rates.iter().filter(|it| it.validate().is_ok()).map(|&it| Lane::new(it));
        match (rates.len(), lanes.next()) {
            (1, Some(lane)) => Self::One(lane),
            (_, first) => Self::Many(first.into_iter().chain(lanes).collect()),
        }
    }

    #[inline(always)]
    fn all(&mut self) -> &mut [Lane] {
        match self {
            Self::One(lane) => slice::from_mut(lane),
            Self::Many(lanes) => lanes,
        }
    }
}

/// Spaces releases evenly under one or more rates. A pure state machine, handed the time.
#[derive(Clone, Debug)]
pub struct Pacer {
    lanes: Lanes,
    allowance: Stamp,
    paused_until: Stamp,
}

impl Pacer {
    /// A pacer whose releases may be late by less than `allowance` without restarting it.
    pub fn new(rates: &[Rate], allowance: Duration) -> Result<Self, InvalidSetting> {
        validate_rates(rates).map(|()| Self::unchecked(rates, allowance))
    }

    pub(super) fn unchecked(rates: &[Rate], allowance: Duration) -> Self {
        let (allowance, paused_until) = (Stamp::of(allowance), Stamp::default());
        Self { lanes: Lanes::new(rates), allowance, paused_until }
    }

    pub(super) fn paused_until(&self) -> Duration {
        self.paused_until.time()
    }

    #[inline(always)]
    fn occupy(&mut self, now: Duration, demand: Demand) {
        let now = Stamp::of(now);
        for lane in self.lanes.all() {
            lane.due = lane.end_of(demand, lane.start(now, self.allowance));
        }
    }

    /// Shortens what is still to come. That never turns into credit, or ends a pause.
    fn give_back(&mut self, now: Duration, demand: Demand) {
        let floor = self.floor(now);
        for lane in self.lanes.all().iter_mut().filter(|lane| lane.due > floor) {
            lane.due = lane.due.minus(lane.end_of(demand, Fine::ZERO)).max(floor);
        }
    }

    fn floor(&self, now: Duration) -> Fine {
        Fine::of(Stamp::of(now).max(self.paused_until))
    }
}

impl Schedule for Pacer {
    #[inline(always)]
    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
        let (now, allowance) = (Stamp::of(now), self.allowance);
        let end = |lane: &Lane| lane.end_of(ahead, lane.start(now, allowance)).rounded_up();
        match self.lanes.all().iter().map(end).max() {
            Some(due) if due <= now => NextSlot::Now,
            Some(due) => NextSlot::At(due.time()),
            None => NextSlot::Unavailable,
        }
    }

    #[inline(always)]
    fn charge(&mut self, now: Duration, cost: u64) {
        self.occupy(now, Demand::new(1, cost));
    }

    fn settle(&mut self, now: Duration, estimated: u64, actual: u64) {
        self.occupy(now, Demand::new(0, actual.saturating_sub(estimated)));
        self.give_back(now, Demand::new(0, estimated.saturating_sub(actual)));
    }

    fn refund(&mut self, now: Duration, cost: u64) {
        self.give_back(now, Demand::new(1, cost));
    }

    /// What is left of the current slot is stretched or shrunk to the new rate.
    fn set_rates(&mut self, now: Duration, rates: &[Rate]) {
        let floor = self.floor(now);
        let mut old = std::mem::replace(&mut self.lanes, Lanes::new(rates)).all().to_vec();
        for lane in self.lanes.all() {
            let same_kind = old.iter().position(|old| old.counts_requests == lane.counts_requests);
            lane.due = match same_kind.map(|index| old.remove(index)) {
                Some(old) if old.slot == lane.slot => old.due,
                Some(old) => {
                    let slots_left = old.due.minus(floor).bits() as f64 / old.slot.bits() as f64;
                    floor.plus(1, Fine::from_bits((slots_left * lane.slot.bits() as f64) as u128))
                }
                None => floor,
            };
        }
    }

    fn pause(&mut self, until: Duration) {
        self.paused_until = self.paused_until.max(Stamp::of(until));
        for lane in self.lanes.all() {
            lane.due = lane.due.max(Fine::of(self.paused_until));
        }
    }

    /// The schedule starts now, so that a second service need not wait for this one's call.
    fn promise(&mut self, now: Duration) {
        self.occupy(now, Demand::NONE);
    }
}
