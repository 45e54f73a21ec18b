//! The schedule of one rate, with all that it can have: a burst, a strict window and refunds.

use std::time::Duration;

use super::{fine::Fine, pace::Pace, refunds::Refunds, window::Window};
use crate::{
    admission::Demand,
    clock::Stamp,
    cost::{Cost, Unit},
    leaky_bucket::{Rate, schedule::Correction},
};

/// What all the lanes of a pacer go by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Conditions {
    pub(super) now: Stamp,
    pub(super) allowance: Stamp,
    pub(super) paused_until: Stamp,
    pub(super) has_waiters: bool,
    pub(super) has_had_waiters: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Lane {
    pub(super) pace: Pace,
    /// So many units may run ahead of the pace. `None` is the same as 1, but for the allowance.
    burst: Option<u64>,
    /// Not known for what was an even pace.
    period: Option<Duration>,
    window: Option<Window>,
    refunds: Refunds,
}

impl Lane {
    pub(super) fn new(rate: Rate) -> Self {
        let window = rate.is_strict().then(|| Window::new(rate));
        Self {
            burst: rate.own_burst(),
            period: Some(rate.period()),
            window,
            ..Self::even(Pace::new(rate))
        }
    }

    pub(super) fn even(pace: Pace) -> Self {
        Self { pace, burst: None, period: None, window: None, refunds: Refunds::default() }
    }

    /// Whether its pace is all there is to it.
    pub(super) fn is_even(&self) -> bool {
        self.burst.is_none() && self.window.is_none() && self.refunds.is_empty()
    }

    pub(super) fn next_slot(&self, at: Conditions, ahead: Demand, cost: Cost) -> Stamp {
        let (ahead, own) = (ahead.count(self.pace.unit), self.pace.unit.of(cost));
        let due = self.due_after(self.refunds.likely_price(ahead), at);
        let paced = due.minus(self.head_start(own)).rounded_up();
        self.window.as_ref().map_or(paced, |window| paced.max(window.room_at(at.now, ahead, own)))
    }

    pub(super) fn charge(&mut self, at: Conditions, cost: Cost) {
        if !at.has_waiters && self.pace.due < Fine::of(at.now) {
            // Refunds are for those who wait. Idle time earns nothing but the burst.
            self.refunds = Refunds::default();
        }
        let units = self.pace.unit.of(cost);
        let price = self.refunds.pay(units);
        self.pace.due = self.due_after(price, at);
        self.window.iter_mut().for_each(|window| window.charge(at.now, units));
    }

    pub(super) fn correct(&mut self, at: Conditions, correction: Correction) {
        let [estimated, actual] =
            [correction.estimated, correction.actual].map(|cost| self.pace.unit.of(cost));
        let (extra, mut refund) =
            (actual.saturating_sub(estimated), estimated.saturating_sub(actual));
        if extra > 0 {
            self.pace.due = self.due_after(extra, at);
            self.refunds.on_extra_charge(extra);
        }
        // These are mostly known beforehand, and a correction would only make them count for longer.
        let was_known =
            estimated == actual && matches!(self.pace.unit, Unit::Requests | Unit::Input);
        if let Some(window) = self.window.as_mut().filter(|_| !was_known) {
            window.correct(at.now, correction.charged_at.map(Stamp::of), estimated, actual);
        }
        let floor = self.floor(at);
        if at.has_waiters && estimated > 0 && (refund > 0 || !self.refunds.is_empty()) {
            refund =
                self.refunds.keep(estimated, refund, self.pace.units_after(floor).ceil() as u64);
        }
        self.pace.give_back(refund, floor);
    }

    /// Takes back the latest charge.
    pub(super) fn refund(&mut self, at: Conditions, cost: Cost, charged_at: Stamp) {
        let units = self.pace.unit.of(cost);
        self.window
            .iter_mut()
            .for_each(|window| window.correct(at.now, Some(charged_at), units, 0));
        self.pace.give_back(self.refunds.latest_price(units), self.floor(at));
    }

    pub(super) fn clear_debt(&mut self, at: Conditions) {
        self.window.iter_mut().for_each(Window::clear);
        self.pace.due = self.pace.due.min(self.floor(at));
    }

    /// Restarts the schedule if it is idle.
    pub(super) fn start(&mut self, at: Conditions) {
        self.pace.due = self.due_after(0, at);
    }

    pub(super) fn pause(&mut self, until: Stamp) {
        self.pace.due = self.pace.due.max(self.end_of_pause(until));
    }

    pub(super) fn is_idle(&self, now: Stamp) -> bool {
        self.pace.due.rounded_up() <= now && self.window.iter().all(|it| it.empty_at() <= now)
    }

    /// How unlike `other` it is, by period and then by pace. `None` if they count different things.
    pub(super) fn distance_to(&self, other: &Self) -> Option<(u128, u128)> {
        let ratio = |a: u128, b: u128| (a.max(b) << 16) / a.min(b);
        let periods =
            self.period.zip(other.period).map_or(0, |(a, b)| ratio(a.as_nanos(), b.as_nanos()));
        (self.pace.unit == other.pace.unit)
            .then(|| (periods, ratio(self.pace.slot.bits(), other.pace.slot.bits())))
    }

    /// Takes over what `old`, a lane of the same unit, has let through.
    pub(super) fn continue_from(&mut self, old: Self, at: Conditions) {
        self.pace.continue_from(&old.pace, Fine::of(at.now.max(at.paused_until)));
        self.refunds = old.refunds;
        if let (Some(window), Some(old)) = (&mut self.window, old.window) {
            window.continue_from(old);
        }
    }

    /// The allowance makes up for timers that fire late. Until a request has had to wait for one, a
    /// burst is an exact token bucket.
    fn due_after(&self, units: u64, at: Conditions) -> Fine {
        let is_exact = self.burst.is_some() && !at.has_had_waiters;
        self.pace.due_after(units, at.now, if is_exact { Stamp::default() } else { at.allowance })
    }

    /// How far ahead of the pace a request of `own` units may leave. One that is larger than the
    /// burst waits for all of it, and the rest delays those after it.
    fn head_start(&self, own: u64) -> Fine {
        self.pace.span_of(self.burst.map_or(0, |burst| burst.saturating_sub(own.max(1))))
    }

    /// A pause uses up the burst, so that the bucket resumes evenly.
    fn end_of_pause(&self, until: Stamp) -> Fine {
        match until == Stamp::default() {
            true => Fine::ZERO,
            false => Fine::of(until).plus(1, self.head_start(1)),
        }
    }

    /// Refunds never turn into more than the burst, or end a pause.
    fn floor(&self, at: Conditions) -> Fine {
        Fine::of(at.now).max(self.end_of_pause(at.paused_until))
    }
}
