//! The schedule that a bucket runs on.

use std::{mem, time::Duration};

use super::{pacer::Pacer, receipt::Account, schedule::Schedule, shadow::Shadow};
use crate::{
    admission::{Demand, NextSlot},
    cost::Cost,
};

pub(super) enum Slots {
    /// Inline, since it is all that most keys ever hold.
    Own(Pacer),
    Sourced {
        schedule: Box<dyn Schedule>,
        paused_until: Duration,
    },
    /// The real slots are set aside while the layer only observes.
    Observed(Box<(Shadow, Slots)>),
}

impl Slots {
    pub(super) fn schedule(&mut self) -> &mut dyn Schedule {
        match self {
            Self::Own(pacer) => pacer,
            Self::Sourced { schedule, .. } => schedule.as_mut(),
            Self::Observed(both) => &mut both.0.pacer,
        }
    }

    /// Moves the slots out, for the caller to put others in their place.
    pub(super) fn take(&mut self) -> Self {
        mem::replace(self, Self::Own(Pacer::unchecked(&[], Duration::ZERO)))
    }

    #[inline(always)]
    pub(super) fn next_slot(&mut self, now: Duration, ahead: Demand, cost: Cost) -> NextSlot {
        if let Self::Own(pacer) = self {
            return pacer.next_slot_for_cost(now, ahead, cost);
        }
        match self.schedule().next_slot_for_cost(now, ahead, cost) {
            // A source that names a time in the past must not make the timer spin.
            NextSlot::At(time) => NextSlot::at(time, now),
            slot => slot,
        }
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, now: Duration, cost: Cost) -> Account {
        match self {
            Self::Own(pacer) => pacer.charge_cost(now, cost),
            Self::Sourced { schedule, .. } => schedule.charge_cost(now, cost),
            Self::Observed(both) if both.0.has_charged => return Account::Shadow,
            Self::Observed(_) => return Account::None,
        }
        Account::Real
    }

    /// The account that corrections go to now.
    pub(super) fn account(&self) -> Account {
        if matches!(self, Self::Observed(_)) { Account::Shadow } else { Account::Real }
    }

    pub(super) fn pause(&mut self, until: Duration) {
        if let Self::Sourced { paused_until, .. } = self {
            *paused_until = until.max(*paused_until);
        }
        self.schedule().pause(until);
    }

    pub(super) fn paused_until(&self) -> Duration {
        match self {
            Self::Own(pacer) => pacer.paused_until(),
            Self::Sourced { paused_until, .. } => *paused_until,
            Self::Observed(both) => both.0.pacer.paused_until(),
        }
    }

    pub(super) fn clear_debt(&mut self, now: Duration, most_owed: u64) {
        self.schedule().clear_debt(now, most_owed);
        if let Self::Observed(both) = self {
            both.1.clear_debt(now, most_owed);
        }
    }
}
