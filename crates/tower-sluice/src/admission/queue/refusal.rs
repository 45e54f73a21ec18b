//! Whether a request may wait, and if not, why, and when to try again.

use std::time::Duration;

use super::capacity::Capacity;
use crate::{
    admission::{
        list::WaiterId,
        policy::{Demand, Kind, NextSlot, Policy},
        rules::{Request, Rules},
    },
    clock::NEVER,
    cost::Cost,
    error::{RejectReason, Rejected},
};

/// Who a request finds in the queue.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Crowd {
    pub(super) waiting: Demand,
    /// Those of them who have a turn.
    pub(super) offered: Demand,
    /// Those of them who would go before the request.
    pub(super) ahead: Demand,
}

/// The terms on which a request may wait.
pub(super) struct Place {
    pub(super) expires: Duration,
    /// Who has to leave for it.
    pub(super) displaced: Option<WaiterId>,
}

/// Checks a request that has waited `since` then. `to_displace` is asked if the queue is full.
pub(super) fn check<P: Policy>(
    capacity: &mut Capacity<P>,
    crowd: Crowd,
    to_displace: impl FnOnce() -> Option<WaiterId>,
    since: Duration,
    request: Request,
    rules: &Rules,
) -> Result<Place, Rejected> {
    let max_wait = rules.limits.map_or(NEVER, |limits| limits.max_wait);
    let expires = since.saturating_add(max_wait).min(request.deadline);
    if expires < capacity.now {
        return Err(expired(request, capacity.now));
    }
    check_request(request, capacity.now, rules)?;
    let mut place = Place { expires, displaced: None };
    if rules.limits.is_none() && expires == NEVER {
        return Ok(place);
    }

    let slot = slot_behind(capacity, crowd, request.cost);
    let excess = slot.time().filter(|&time| time > expires).map(|time| time - expires);
    if let Some(limits) = rules.limits {
        if slot == NextSlot::Unavailable {
            return Err(Rejected::new(RejectReason::Unavailable, None));
        }
        let would_wait = crowd.waiting.requests > 0 || slot != NextSlot::Now;
        let surplus =
            places_taken(capacity, crowd, request.cost).checked_sub(limits.capacity as u64);
        if let Some(surplus) = surplus.filter(|_| would_wait) {
            place.displaced = to_displace();
            if place.displaced.is_none() {
                let retry_after =
                    time_to_free(capacity, crowd.waiting, surplus, request.cost).max(excess);
                return Err(Rejected::new(RejectReason::QueueFull, retry_after));
            }
        }
    }
    if excess.is_some() { Err(Rejected::new(RejectReason::WaitTooLong, excess)) } else { Ok(place) }
}

/// The refusal of a request that could not go at once, and will not wait.
pub(super) fn without_waiting<P: Policy>(
    capacity: &mut Capacity<P>,
    crowd: Crowd,
    request: Request,
    rules: &Rules,
) -> Rejected {
    check_request(request, capacity.now, rules).err().unwrap_or_else(|| {
        match slot_behind(capacity, crowd, request.cost) {
            NextSlot::Unavailable => Rejected::new(RejectReason::Unavailable, None),
            slot => {
                let wait = slot.time().map(|time| time.saturating_sub(capacity.now));
                Rejected::new(RejectReason::WaitTooLong, wait)
            }
        }
    })
}

pub(super) fn expired(request: Request, now: Duration) -> Rejected {
    let is_own = request.deadline <= now;
    Rejected::new(
        if is_own { RejectReason::DeadlineExceeded } else { RejectReason::TimedOut },
        None,
    )
}

fn check_request(request: Request, now: Duration, rules: &Rules) -> Result<(), Rejected> {
    if request.deadline <= now {
        Err(expired(request, now))
    } else if !rules.max_cost.allows(request.cost) {
        Err(Rejected::new(RejectReason::CostTooHigh, None))
    } else {
        Ok(())
    }
}

fn slot_behind<P: Policy>(capacity: &mut Capacity<P>, crowd: Crowd, cost: Cost) -> NextSlot {
    // With no room to wait, this is the only time that the policy sees a request held back.
    capacity.policy.tick(capacity.now, crowd.waiting.requests as usize + 1);
    capacity.slot_after(crowd.ahead, cost)
}

/// How much of the queue's capacity is in use, for a request of `cost`.
pub(super) fn places_taken<P: Policy>(capacity: &mut Capacity<P>, crowd: Crowd, cost: Cost) -> u64 {
    let Crowd { waiting, offered, .. } = crowd;
    match P::KIND {
        Kind::Concurrency => waiting.requests - offered.requests,
        // The latest request to leave keeps its place until its slot ends.
        Kind::Rate => {
            let slot = capacity.policy.next_slot(capacity.now, Demand::NONE, cost);
            waiting.requests + u64::from(slot.time().is_some())
        }
    }
}

/// How long until a place is free, in a queue that holds `surplus` more than its capacity.
fn time_to_free<P: Policy>(
    capacity: &mut Capacity<P>,
    waiting: Demand,
    surplus: u64,
    cost: Cost,
) -> Option<Duration> {
    // If the head is due already, a place frees when the slot that it is about to take ends.
    let time = (surplus..)
        .take(2)
        .find_map(|count| capacity.slot_after(waiting.typical(count), cost).time())?;
    Some(time.saturating_sub(capacity.now))
}
