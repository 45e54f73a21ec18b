//! A limiter's timers. They wake the limiter itself, so its queue moves with no waiter polled.
//!
//! There is one on each runtime on which a request has waited, and all are set for the same time.
//! A runtime that blocks or shuts down thus delays nobody on another.

use std::{
    future::Future,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    task::{Context, Waker},
    time::Duration,
};

use tokio::{
    runtime::{Handle, Id},
    task::coop::unconstrained,
    time::{Instant, Sleep, sleep_until},
};

use crate::clock::{Clock, NEVER};

/// Kept under the limiter's lock.
///
/// Setting a tokio timer can run its waker on the spot, and ours takes that lock. So a thread
/// borrows a timer and sets it with the lock released, while others only update `wanted`.
#[derive(Debug)]
pub(super) struct Timers {
    pub(super) wanted: Duration,
    waker: Waker,
    /// A runtime's timer is `None` while it is borrowed.
    runtimes: Vec<(Id, Option<Timer>)>,
}

impl Timers {
    pub(super) fn new(waker: Waker) -> Self {
        Self { wanted: NEVER, waker, runtimes: Vec::new() }
    }

    pub(super) fn add_current_runtime(&mut self) {
        let Ok(runtime) = Handle::try_current().map(|handle| handle.id()) else {
            if self.runtimes.is_empty() && self.wanted != NEVER {
                tracing::error!("a request is waiting outside a tokio runtime, with no timer");
            }
            return;
        };
        if self.runtimes.iter().all(|(known, _)| *known != runtime) {
            let (sleep, waker) = (Box::pin(sleep_until(Instant::now())), self.waker.clone());
            self.runtimes.push((runtime, Some(Timer { runtime, sleep, waker, set_for: NEVER })));
        }
    }

    /// For an empty queue. Most programs have one runtime, and that one is worth keeping.
    pub(super) fn forget_extra_runtimes(&mut self) {
        if self.runtimes.len() > 1 {
            self.runtimes.clear();
        }
    }

    /// Lends out a timer that must be set.
    ///
    /// One that is set too early is left alone: firing for nothing is cheaper than moving it.
    pub(super) fn borrow(&mut self) -> Option<Timer> {
        let wanted = Some(self.wanted).filter(|&time| time != NEVER)?;
        let is_late = |timer: &mut Timer| wanted < timer.set_for || timer.sleep.is_elapsed();
        let timer = self.runtimes.iter_mut().find_map(|(_, timer)| timer.take_if(is_late))?;
        Some(Timer { set_for: wanted, ..timer })
    }

    pub(super) fn give_back(&mut self, timer: Timer, state: TimerState) {
        let is_its_place =
            |(id, slot): &(Id, Option<Timer>)| *id == timer.runtime && slot.is_none();
        match self.runtimes.iter().position(is_its_place) {
            Some(index) if state == TimerState::Dead => _ = self.runtimes.swap_remove(index),
            Some(index) => self.runtimes[index].1 = Some(timer),
            None => {}
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TimerState {
    Set,
    /// This time has come already.
    Due(Duration),
    /// The timer's runtime has shut down.
    Dead,
}

#[derive(Debug)]
pub(super) struct Timer {
    runtime: Id,
    sleep: Pin<Box<Sleep>>,
    waker: Waker,
    set_for: Duration,
}

impl Timer {
    pub(super) fn set(&mut self, clock: Clock) -> TimerState {
        let (deadline, due) = (clock.instant_of(self.set_for), TimerState::Due(self.set_for));
        self.sleep.as_mut().reset(deadline);
        // A runtime that has shut down fires every timer at once, and panics if one is polled.
        if self.sleep.is_elapsed() {
            return if Instant::now() < deadline { TimerState::Dead } else { due };
        }
        // Seen from another thread, it can still shut down between that check and this poll.
        let poll = catch_unwind(AssertUnwindSafe(|| {
            pin!(unconstrained(self.sleep.as_mut())).poll(&mut Context::from_waker(&self.waker))
        }));
        match poll {
            Ok(poll) if poll.is_pending() => TimerState::Set,
            Ok(_) => due,
            Err(_) => TimerState::Dead,
        }
    }
}
