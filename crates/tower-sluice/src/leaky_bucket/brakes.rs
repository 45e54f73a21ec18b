//! What can hold a bucket back besides its schedule. Most buckets have none of it.

use std::time::Duration;

use super::follow::Follower;
use crate::{
    admission::{Demand, NextSlot},
    cost::Cost,
};

/// Pauses by hand are kept apart from the schedule, which has no way to end one early.
#[derive(Clone, Debug, Default)]
pub(super) struct Brakes {
    /// When the pause of the whole bucket ends.
    pub(super) bucket_held_until: Duration,
    /// When the pause of this key ends.
    pub(super) key_held_until: Duration,
    pub(super) follower: Option<Follower>,
}

impl Brakes {
    pub(super) fn held_until(&self) -> Duration {
        self.bucket_held_until.max(self.key_held_until)
    }

    /// When a request may leave that `schedule` has a slot for, given those ahead of it.
    pub(super) fn next_slot(
        &mut self,
        now: Duration,
        ahead: Demand,
        cost: Cost,
        mut schedule: impl FnMut(Demand) -> NextSlot,
    ) -> NextSlot {
        let slot = schedule(ahead);
        let scheduled = slot.time().unwrap_or(now);
        let mut earliest = self.live_follower(now).map_or(now, |it| it.next_slot(now, ahead, cost));
        if self.held_until() > now {
            // Those ahead take as long after the pause as they would now.
            let first = schedule(Demand::NONE).time().unwrap_or(now);
            earliest =
                earliest.max(self.held_until().saturating_add(scheduled.saturating_sub(first)));
        }
        match slot {
            NextSlot::Unavailable => slot,
            _ if earliest > scheduled => NextSlot::At(earliest),
            _ => slot,
        }
    }

    fn live_follower(&mut self, now: Duration) -> Option<&mut Follower> {
        self.follower.take_if(|follower| follower.has_lapsed(now));
        self.follower.as_mut()
    }

    /// A pause of the whole bucket doesn't count, since a new key would have it too.
    pub(super) fn is_idle(&mut self, now: Duration) -> bool {
        self.key_held_until <= now
            && self
                .live_follower(now)
                .is_none_or(|it| it.next_slot(now, Demand::NONE, Cost::ONE) <= now)
    }
}
