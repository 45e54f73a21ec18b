//! A policy, less what services in back-pressure mode have reserved of it.

use std::time::Duration;

use crate::{
    admission::policy::{Demand, NextSlot, Policy},
    cost::Cost,
};

/// A turn that `poll_ready` set aside for a service's next `call`.
///
/// Reservations are only counted, so this is no more than the epoch in which it was made. It is
/// *fresh* in that epoch, *stale* in the next, and has lapsed after that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::admission) struct Reservation(u32);

#[derive(Debug)]
pub(super) struct Capacity<P> {
    pub(super) policy: P,
    pub(super) now: Duration,
    /// Whether the limit only observes, and so has room for all.
    pub(super) is_open: bool,
    epoch: u32,
    fresh: u32,
    stale: u32,
}

impl<P: Policy> Capacity<P> {
    pub(super) fn new(policy: P) -> Self {
        Self { policy, now: Duration::ZERO, is_open: false, epoch: 0, fresh: 0, stale: 0 }
    }

    /// When a request of `cost` may leave that has all reservations and `ahead` before it.
    ///
    /// This is the only place that asks the policy for a turn.
    #[inline(always)]
    pub(super) fn slot_after(&mut self, ahead: Demand, cost: Cost) -> NextSlot {
        if self.is_open {
            return NextSlot::Now;
        }
        let reserved = self.reserved();
        self.policy.next_slot(self.now, ahead + Demand::new(reserved, reserved), cost)
    }

    #[inline(always)]
    pub(super) fn has_room_after(&mut self, ahead: Demand, cost: Cost) -> bool {
        self.slot_after(ahead, cost) == NextSlot::Now
    }

    #[inline]
    pub(super) fn reserved(&self) -> u64 {
        u64::from(self.fresh) + u64::from(self.stale)
    }

    #[inline]
    pub(super) fn reserve(&mut self) -> Reservation {
        self.policy.on_reserve(self.now);
        self.fresh = self.fresh.saturating_add(1);
        Reservation(self.epoch)
    }

    pub(super) fn is_fresh(&self, reservation: Reservation) -> bool {
        reservation.0 == self.epoch
    }

    /// Ends a reservation, used or not. Returns whether it was still valid.
    #[inline]
    pub(super) fn release(&mut self, reservation: Reservation) -> bool {
        let count = match self.epoch.wrapping_sub(reservation.0) {
            0 => &mut self.fresh,
            1 => &mut self.stale,
            _ => return false,
        };
        *count = count.saturating_sub(1);
        true
    }

    /// Stale reservations lapse, and fresh ones become stale.
    pub(super) fn next_epoch(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.stale = std::mem::take(&mut self.fresh);
    }
}
