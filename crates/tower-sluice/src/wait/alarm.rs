//! A limiter's one timer. It wakes the limiter itself, so the line moves with no waiter polled.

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

use crate::clock::NEVER;

/// The state of the timer, kept under the limiter's lock.
///
/// Setting a tokio timer can run its waker on the spot, and ours takes that lock. So one thread at
/// a time borrows the timer and sets it with the lock released; the others only update `wanted`.
#[derive(Debug)]
pub(super) struct Alarm {
    pub(super) wanted: Duration,
    set_for: Duration,
    timer: Option<Timer>,
    borrowed: bool,
    /// The runtime of the newest timer.
    runtime: Option<Id>,
    /// Whether the present waiters have been seen on more than one runtime.
    pub(super) contested: bool,
}

impl Alarm {
    pub(super) fn new() -> Self {
        Self {
            wanted: NEVER,
            set_for: NEVER,
            timer: None,
            borrowed: false,
            runtime: None,
            contested: false,
        }
    }

    /// Moves the timer to the current runtime, which, unlike the last one, is known to be running.
    pub(super) fn adopt_current_runtime(&mut self, waker: impl FnOnce() -> Waker) {
        let Ok(runtime) = Handle::try_current().map(|handle| handle.id()) else {
            if self.runtime.is_none() && self.wanted != NEVER {
                tracing::error!("a request is waiting outside a tokio runtime, with no timer");
            }
            return;
        };
        if self.runtime != Some(runtime) {
            let sleep = Box::pin(sleep_until(Instant::now()));
            self.timer = Some(Timer { sleep, waker: waker() });
            self.contested |= self.runtime.replace(runtime).is_some();
            self.set_for = NEVER;
        }
    }

    pub(super) fn rang(&mut self) {
        self.set_for = NEVER;
    }

    /// Lends the timer out if it must be set, with the time to set it for.
    ///
    /// A timer that is set too early is left alone: ringing for nothing is cheaper than moving it.
    pub(super) fn borrow(&mut self) -> Option<(Timer, Duration)> {
        if self.borrowed || self.wanted >= self.set_for {
            return None;
        }
        let timer = self.timer.take()?;
        self.borrowed = true;
        self.set_for = self.wanted;
        Some((timer, self.wanted))
    }

    pub(super) fn give_back(&mut self, timer: Timer, state: TimerState) {
        self.borrowed = false;
        if state != TimerState::Set {
            self.rang();
        }
        match state {
            _ if self.timer.is_some() => {} // Another runtime was adopted meanwhile.
            TimerState::Dead => self.runtime = None,
            TimerState::Set | TimerState::Due => self.timer = Some(timer),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TimerState {
    Set,
    /// The time has come already.
    Due,
    /// The timer's runtime has shut down.
    Dead,
}

#[derive(Debug)]
pub(super) struct Timer {
    sleep: Pin<Box<Sleep>>,
    waker: Waker,
}

impl Timer {
    pub(super) fn set(&mut self, deadline: Instant) -> TimerState {
        self.sleep.as_mut().reset(deadline);
        // A runtime that has shut down fires every timer at once, and panics if one is polled.
        if self.sleep.is_elapsed() {
            return if Instant::now() < deadline { TimerState::Dead } else { TimerState::Due };
        }
        // Seen from another thread, it can still shut down between that check and this poll.
        let poll = catch_unwind(AssertUnwindSafe(|| {
            pin!(unconstrained(self.sleep.as_mut())).poll(&mut Context::from_waker(&self.waker))
        }));
        match poll {
            Ok(poll) if poll.is_pending() => TimerState::Set,
            Ok(_) => TimerState::Due,
            Err(_) => TimerState::Dead,
        }
    }
}
