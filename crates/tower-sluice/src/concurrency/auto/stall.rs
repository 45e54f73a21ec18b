//! Making room when requests that don't end have every slot: long polls, uploads, slow backends.

use std::{mem, time::Duration};

use super::{Seconds, backlog::Backlog, rounds::Rounds};
use crate::concurrency::Control;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// With no start for this many spans, one more request is let through.
const STALL_IN_SPANS: f64 = 4.0;
/// Each answer leaves this share of the slowest time before it.
const SLOWEST_KEPT: f64 = 0.8;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stall {
    last_start: Duration,
    /// Zero before the first start.
    next_check: Duration,
    /// How many have been let through with no answer since. Each doubles the wait for the next,
    /// so a backend that hangs gets few.
    unanswered: i32,
    /// The longest time of the last few answers. Behind a cache, the mean says little of it.
    slowest: Seconds,
}

impl Stall {
    pub(super) fn on_start(&mut self, now: Duration) {
        // After a lull, the request that has just started gets its full time.
        if now - mem::replace(&mut self.last_start, now) > CHECK_EVERY || self.next_check.is_zero()
        {
            self.next_check = now + CHECK_EVERY;
        }
    }

    pub(super) fn on_answer(&mut self, held: Seconds) {
        self.unanswered = 0;
        self.slowest = held.max(self.slowest * SLOWEST_KEPT);
    }

    pub(super) fn next_check(&self) -> Duration {
        self.next_check
    }

    /// Returns how many should be allowed in flight, if that is more than now. `starting` is the
    /// backlog, for as long as nothing is known against a higher limit.
    pub(super) fn on_timer(
        &mut self,
        control: &Control,
        rounds: &Rounds,
        starting: Option<&mut Backlog>,
    ) -> Option<usize> {
        let (now, in_flight) = (control.now(), control.in_flight());
        if now < self.next_check {
            return None;
        }
        self.next_check = now + CHECK_EVERY;
        let interval = CHECK_EVERY.as_secs_f64();
        let is_urgent = starting.is_some_and(|backlog| {
            backlog.look(control);
            // Doubling once a round takes minutes if requests are slow, and arrivals don't wait.
            let is_slow = !rounds.has_success() || 2.0 * rounds.duration() > interval;
            is_slow && backlog.is_piling_up()
        });
        if in_flight < control.limit() {
            return None;
        } else if is_urgent {
            return Some(2 * in_flight);
        }
        let patience = (STALL_IN_SPANS * rounds.span()).max(self.slowest).max(interval)
            * 2f64.powi(self.unanswered);
        ((now - self.last_start).as_secs_f64() >= patience).then(|| {
            self.unanswered += 1;
            in_flight + 1
        })
    }
}
