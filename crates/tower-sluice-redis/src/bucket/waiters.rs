//! How long this process's waiters will stay, so that no slot is leased for one that has gone.

use std::{collections::VecDeque, time::Duration};

use tower_sluice::leaky_bucket::source::Demand;

/// Only the newest waiters' times are looked at, since they stay longest.
const MAX_LOOKED_AT: usize = 256;

/// One who is still counted this long after their time was mistaken for another.
const OVERDUE: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(super) struct Waiters {
    /// As the bucket last reported it.
    pub(super) total: Demand,
    /// When each leaves, in the order of arrival. The bucket doesn't say who has gone, so that is
    /// taken to be the oldest.
    leave_at: VecDeque<Duration>,
    /// The turns that were taken since the last report.
    served: u64,
}

/// The waiters that a lease could still serve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Need {
    pub(super) requests: u64,
    pub(super) first_leaves: Duration,
    pub(super) last_leaves: Duration,
}

impl Waiters {
    pub(super) fn join(&mut self, leaves_at: Duration) {
        self.leave_at.push_back(leaves_at);
    }

    pub(super) fn note_served(&mut self) {
        self.served += u64::from(!self.leave_at.is_empty());
    }

    /// Takes the bucket's report. Returns whether anyone gave up before their time.
    pub(super) fn observe(&mut self, now: Duration, total: Demand) -> bool {
        self.total = total;
        let gone = self.leave_at.len().saturating_sub(total.requests as usize);
        let early = self.leave_at.drain(..gone).filter(|&time| time > now).count();
        if self.leave_at.is_empty() {
            self.leave_at.shrink_to(MAX_LOOKED_AT);
        }
        early as u64 > std::mem::take(&mut self.served)
    }

    /// Whether the bucket has waiters whose times aren't known.
    pub(super) fn is_unsure(&self, now: Duration) -> bool {
        let is_overdue =
            self.leave_at.front().is_some_and(|&time| time.saturating_add(OVERDUE) < now);
        is_overdue || (self.leave_at.len() as u64) < self.total.requests
    }

    /// Those whom no slot in hand will serve, and who stay until `earliest` at least. `slot(n)` is
    /// the time of the slot in hand that follows `n` others.
    pub(super) fn need(
        &self,
        slot: impl Fn(u64) -> Option<Duration>,
        earliest: Duration,
    ) -> Option<Need> {
        let (mut covered, mut passed) = (0, 0);
        for &leaves_at in &self.leave_at {
            let Some(time) = slot(covered) else { break };
            covered += u64::from(leaves_at >= time);
            passed += 1;
        }
        let newest = self.leave_at.range(passed..).rev().take(MAX_LOOKED_AT);
        let staying = newest.copied().filter(|&time| time >= earliest);
        let requests = match staying.clone().count() {
            MAX_LOOKED_AT => self.leave_at.len() - passed,
            count => count,
        };
        let (first_leaves, last_leaves) = (staying.clone().min()?, staying.max()?);
        Some(Need { requests: requests as u64, first_leaves, last_leaves })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiters(leave_at: &[u64]) -> Waiters {
        let mut waiters = Waiters::default();
        leave_at.iter().for_each(|&second| waiters.join(Duration::from_secs(second)));
        waiters
    }

    #[test]
    fn nothing_is_needed_for_those_who_have_a_slot_or_will_have_left() {
        let [five, six, nine] = [5, 6, 9].map(Duration::from_secs);
        let slot_at_three = |ahead| (ahead == 0).then_some(Duration::from_secs(3));
        let need = |earliest| waiters(&[1, 3, 4, 6, 9]).need(slot_at_three, earliest);
        assert_eq!(need(five), Some(Need { requests: 2, first_leaves: six, last_leaves: nine }));
        assert_eq!(need(nine + five), None);
    }

    #[test]
    fn only_one_who_leaves_early_and_unserved_has_given_up() {
        let (mut waiters, now) = (waiters(&[1, 5, 6]), Duration::from_secs(2));
        assert!(!waiters.observe(now, Demand::new(2, 2)));
        waiters.note_served();
        assert!(!waiters.observe(now, Demand::new(1, 1)));
        assert!(waiters.observe(now, Demand::NONE));
    }
}
