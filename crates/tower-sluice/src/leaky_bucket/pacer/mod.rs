//! The in-process schedule: a lane for each rate, all of which must allow a request.

mod fine;
mod lane;
mod pace;
mod refunds;
mod window;

use std::{mem, time::Duration};

use self::{
    fine::Fine,
    lane::{Conditions, Lane},
    pace::Pace,
};
use super::{
    Rate,
    rate::validate_rates,
    schedule::{Correction, Schedule},
};
use crate::{
    InvalidSetting,
    admission::{Demand, NextSlot},
    clock::Stamp,
    cost::Cost,
};

#[derive(Clone, Debug)]
enum Lanes {
    /// One even rate is the usual case, and needs no allocation for each key.
    Even(Pace),
    Full(Box<[Lane]>),
}

impl Lanes {
    fn of(rates: &[Rate]) -> Vec<Lane> {
        rates.iter().filter(|rate| rate.validate().is_ok()).map(|&rate| Lane::new(rate)).collect()
    }

    fn new(lanes: Vec<Lane>) -> Self {
        match <[Lane; 1]>::try_from(lanes) {
            Ok([lane]) => Self::single(lane),
            Err(lanes) => Self::Full(lanes.into()),
        }
    }

    fn single(lane: Lane) -> Self {
        if lane.is_even() { Self::Even(lane.pace) } else { Self::Full([lane].into()) }
    }

    fn into_vec(self) -> Vec<Lane> {
        match self {
            Self::Even(pace) => vec![Lane::even(pace)],
            Self::Full(lanes) => lanes.into(),
        }
    }

    fn for_each(&mut self, mut change: impl FnMut(&mut Lane)) {
        match self {
            Self::Even(pace) => {
                let mut lane = Lane::even(*pace);
                change(&mut lane);
                *self = Self::single(lane);
            }
            Self::Full(lanes) => lanes.iter_mut().for_each(change),
        }
    }
}

/// Spaces releases under one or more rates. A pure state machine, handed the time.
#[derive(Clone, Debug)]
pub struct Pacer {
    lanes: Lanes,
    paused_until: Stamp,
    allowance_nanos: u32,
    has_waiters: bool,
    has_had_waiters: bool,
}

impl Pacer {
    /// A pacer whose releases may be late by less than `allowance` without restarting it.
    /// An allowance counts as 4 s at most.
    ///
    /// # Errors
    ///
    /// If `rates` is empty, or one of them is [invalid](Rate::validate).
    pub fn new(rates: &[Rate], allowance: Duration) -> Result<Self, InvalidSetting> {
        validate_rates(rates).map(|()| Self::unchecked(rates, allowance))
    }

    pub(super) fn unchecked(rates: &[Rate], allowance: Duration) -> Self {
        Self {
            lanes: Lanes::new(Lanes::of(rates)),
            paused_until: Stamp::default(),
            allowance_nanos: allowance.min(Duration::from_secs(4)).as_nanos() as u32,
            has_waiters: false,
            has_had_waiters: false,
        }
    }

    pub(super) fn paused_until(&self) -> Duration {
        self.paused_until.time()
    }

    /// Takes over what `other`, a pacer of the same rates, has let through.
    pub(super) fn inherit(&mut self, other: &Self) {
        (self.lanes, self.paused_until) = (other.lanes.clone(), other.paused_until);
    }

    #[inline(always)]
    fn at(&self, now: Duration) -> Conditions {
        let Self { paused_until, has_waiters, has_had_waiters, .. } = *self;
        let (now, allowance) = (Stamp::of(now), Stamp::from_nanos(self.allowance_nanos.into()));
        Conditions { now, allowance, paused_until, has_waiters, has_had_waiters }
    }
}

#[inline(never)]
fn latest_slot(lanes: &[Lane], at: Conditions, ahead: Demand, cost: Cost) -> Option<Stamp> {
    lanes.iter().map(|lane| lane.next_slot(at, ahead, cost)).max()
}

#[inline(never)]
fn charge_all(lanes: &mut [Lane], at: Conditions, cost: Cost) {
    lanes.iter_mut().for_each(|lane| lane.charge(at, cost));
}

/// The distance of the closest pair, and its places.
fn most_alike(new: &[Lane], old: &[Lane]) -> Option<((u128, u128), usize, usize)> {
    let pairs = (0..new.len()).flat_map(|to| (0..old.len()).map(move |from| (to, from)));
    pairs.filter_map(|(to, from)| Some((new[to].distance_to(&old[from])?, to, from))).min()
}

impl Schedule for Pacer {
    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
        self.next_slot_for_cost(now, ahead, Cost::ONE)
    }

    #[inline(always)]
    fn next_slot_for_cost(&mut self, now: Duration, ahead: Demand, cost: Cost) -> NextSlot {
        let at = self.at(now);
        let due = match &self.lanes {
            Lanes::Even(pace) => {
                Some(pace.due_after(ahead.count(pace.unit), at.now, at.allowance).rounded_up())
            }
            Lanes::Full(lanes) => latest_slot(lanes, at, ahead, cost),
        };
        match due {
            Some(due) if due <= at.now => NextSlot::Now,
            Some(due) => NextSlot::At(due.time()),
            None => NextSlot::Unavailable,
        }
    }

    fn charge(&mut self, now: Duration, cost: u64) {
        self.charge_cost(now, cost.into());
    }

    #[inline(always)]
    fn charge_cost(&mut self, now: Duration, cost: Cost) {
        let at = self.at(now);
        match &mut self.lanes {
            Lanes::Even(pace) => {
                pace.due = pace.due_after(pace.unit.of(cost), at.now, at.allowance)
            }
            Lanes::Full(lanes) => charge_all(lanes, at, cost),
        }
    }

    fn settle(&mut self, now: Duration, estimated: u64, actual: u64) {
        self.correct(now, Correction::new(estimated.into(), actual.into()));
    }

    fn correct(&mut self, now: Duration, correction: Correction) {
        let at = self.at(now);
        self.lanes.for_each(|lane| lane.correct(at, correction));
    }

    fn refund(&mut self, now: Duration, cost: Cost, charged_at: Duration) {
        let at = self.at(now);
        self.lanes.for_each(|lane| lane.refund(at, cost, Stamp::of(charged_at)));
    }

    fn clear_debt(&mut self, now: Duration, _most_owed: u64) {
        let at = self.at(now);
        self.lanes.for_each(|lane| lane.clear_debt(at));
    }

    /// What is left of the running slots is stretched or shrunk to the new rate.
    fn set_rates(&mut self, now: Duration, rates: &[Rate]) {
        let at = self.at(now);
        let mut old = mem::replace(&mut self.lanes, Lanes::new(Vec::new())).into_vec();
        let (mut new, mut done) = (Lanes::of(rates), Vec::new());
        // The most alike first, so that a rate that stays keeps its own count.
        while let Some((_, to, from)) = most_alike(&new, &old) {
            let mut lane = new.swap_remove(to);
            lane.continue_from(old.swap_remove(from), at);
            done.push(lane);
        }
        new.iter_mut().for_each(|lane| lane.pace.due = Fine::of(at.now));
        done.append(&mut new);
        if at.paused_until > at.now {
            done.iter_mut().for_each(|lane| lane.pause(at.paused_until));
        }
        self.lanes = Lanes::new(done);
    }

    fn pause(&mut self, until: Duration) {
        self.paused_until = self.paused_until.max(Stamp::of(until));
        self.lanes.for_each(|lane| lane.pause(self.paused_until));
    }

    fn is_idle(&mut self, now: Duration) -> bool {
        let mut is_idle = true;
        self.lanes.for_each(|lane| is_idle &= lane.is_idle(Stamp::of(now)));
        is_idle
    }

    /// The schedule starts now, so that a second service need not wait for this one's call.
    fn promise(&mut self, now: Duration) {
        let at = self.at(now);
        self.lanes.for_each(|lane| lane.start(at));
    }

    fn observe(&mut self, _now: Duration, waiting: Demand) {
        self.has_waiters = waiting.requests > 0;
        self.has_had_waiters |= self.has_waiters;
    }
}
