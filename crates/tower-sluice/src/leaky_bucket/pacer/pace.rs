//! The even pace of one rate.

use super::fine::Fine;
use crate::{clock::Stamp, cost::Unit, leaky_bucket::Rate};

/// Each unit that leaves occupies one slot of time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    pub(super) slot: Fine,
    /// When the slots of all that has left end. Zero before the first.
    pub(super) due: Fine,
    pub(super) unit: Unit,
}

impl Pace {
    pub(super) fn new(rate: Rate) -> Self {
        let period = Fine::of(Stamp::of(rate.period()));
        let slot = Fine::from_bits(period.bits() / u128::from(rate.quota()));
        Self { slot, due: Fine::ZERO, unit: rate.unit() }
    }

    /// Where the next slot starts: being a little late continues the schedule, more restarts it.
    #[inline(always)]
    pub(super) fn start(&self, now: Stamp, allowance: Stamp) -> Fine {
        let lateness = now.nanos().checked_sub(self.due.rounded_up().nanos());
        match lateness {
            Some(late) if late >= allowance.nanos() || self.due == Fine::ZERO => Fine::of(now),
            _ => self.due,
        }
    }

    /// When the slots would end if `units` more left now.
    #[inline(always)]
    pub(super) fn due_after(&self, units: u64, now: Stamp, allowance: Stamp) -> Fine {
        self.start(now, allowance).plus(units, self.slot)
    }

    pub(super) fn span_of(&self, units: u64) -> Fine {
        Fine::ZERO.plus(units, self.slot)
    }

    /// How many slots are still to come after `time`.
    pub(super) fn units_after(&self, time: Fine) -> f64 {
        self.due.minus(time).bits() as f64 / self.slot.bits() as f64
    }

    /// Shortens what is still to come, but not to before `floor`.
    pub(super) fn give_back(&mut self, units: u64, floor: Fine) {
        if self.due > floor {
            self.due = self.due.minus(self.span_of(units)).max(floor);
        }
    }

    /// Takes over what `old` has left after `floor`, stretched or shrunk to this pace.
    pub(super) fn continue_from(&mut self, old: &Self, floor: Fine) {
        self.due = if old.slot == self.slot {
            old.due
        } else {
            let left = old.units_after(floor) * self.slot.bits() as f64;
            floor.plus(1, Fine::from_bits(left as u128))
        };
    }
}
