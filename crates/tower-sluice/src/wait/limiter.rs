//! A line behind a lock, with a door beside it and a timer to move it.

use std::{
    mem,
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Duration,
};

use super::{
    Door, Gate, Observer, QueueLimits,
    alarm::{Alarm, TimerState},
    door::Promise,
    line::{Claim, LONG_LINE, Line, Step},
    list::{Arrival, Inner, Key},
};
use crate::{
    clock::Clock,
    error::Rejected,
    keyed::Evict,
    sync::{AtomicUsize, Mutex, MutexGuard, Ordering::Relaxed},
};

/// The words that each request writes come first, so that they tend to share a cache line with
/// the `Arc`'s count.
#[repr(C)]
pub(crate) struct Limiter<G: Gate> {
    pub(crate) door: Door,
    pub(crate) shared: G::Shared,
    pub(super) clock: Clock,
    /// The length of the line, for readers that don't hold the lock.
    waiting: AtomicUsize,
    state: Mutex<State<G>>,
}

struct State<G> {
    line: Line<G>,
    alarm: Alarm,
}

impl<G: Gate> Limiter<G> {
    /// `gate` is given a waker that makes the line ask it again.
    pub(crate) fn new(
        clock: Clock,
        limits: Option<QueueLimits>,
        grace: Duration,
        shared: G::Shared,
        gate: impl FnOnce(Waker) -> G,
    ) -> Arc<Self> {
        let limiter = Arc::new_cyclic(|this| {
            let line = Line::new(gate(Bell::waker(this.clone())), limits, grace);
            Self {
                door: Door::closed(),
                shared,
                clock,
                waiting: AtomicUsize::new(0),
                state: Mutex::new(State { line, alarm: Alarm::new() }),
            }
        });
        // Opens the door, if the gate has one.
        limiter.update(|_| ());
        limiter
    }

    #[inline]
    fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Whether a newcomer might go without joining the line.
    #[inline]
    pub(super) fn may_be_clear(&self) -> bool {
        self.waiting() == 0 || !self.door.is_closed()
    }

    pub(crate) fn now(&self) -> Duration {
        self.clock.now()
    }

    /// Changes the gate or the line, then wakes whoever may go as a result.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Line<G>) -> R) -> R {
        change(&mut self.lock().state().line)
    }

    /// Promises a turn if there is one without waiting.
    #[inline]
    pub(super) fn try_promise(&self) -> Option<Promise> {
        self.door.try_promise().or_else(|| self.promise_if_clear())
    }

    /// At a modest rate the door stays closed even though nobody waits.
    fn promise_if_clear(&self) -> Option<Promise> {
        if !G::LIMITS_RATE || self.waiting() > 0 {
            return None;
        }
        let mut locked = self.lock_closed();
        let line = &mut locked.state().line;
        if line.is_clear(&self.door) { line.promise(&self.door) } else { None }
    }

    /// Admits a request on a promise, or as a debt if there is none or it has lapsed.
    #[inline]
    pub(super) fn redeem(&self, promise: Option<Promise>) {
        if !promise.is_some_and(|promise| self.door.try_redeem(promise)) {
            self.redeem_locked(promise);
        }
    }

    fn redeem_locked(&self, promise: Option<Promise>) {
        let mut locked = self.lock_closed();
        let line = &mut locked.state().line;
        if let Some(promise) = promise {
            line.end_promise(promise, &self.door);
        }
        line.gate.admit(line.now, 1, &self.door);
    }

    pub(super) fn end_promise(&self, promise: Promise) {
        self.lock_closed().state().line.end_promise(promise, &self.door);
    }

    /// Joins the line, or with `may_go` and a clear way, is admitted and returns no key.
    pub(super) fn join(&self, arrival: Arrival, may_go: bool) -> Result<Option<Key>, Rejected> {
        let mut locked = self.lock_closed();
        let line = &mut locked.state().line;
        line.advance(&self.door);
        let fits = arrival.cost <= line.gate.max_cost() && arrival.deadline > line.now;
        if may_go && fits && line.is_clear(&self.door) {
            line.gate.admit(line.now, arrival.cost, &self.door);
            return Ok(None);
        }
        line.join(arrival, line.now, &self.door).map(Some)
    }

    pub(super) fn step(
        self: &Arc<Self>,
        key: &mut Key,
        inner: Inner,
        claim: Claim,
        waker: &Waker,
    ) -> Step {
        let mut locked = self.lock_closed();
        let State { line, alarm } = locked.state();
        let step = line.step(key, inner, claim, waker, &self.door);
        if matches!(step, Step::Parked) {
            alarm.adopt_current_runtime(|| Bell::waker(Arc::downgrade(self)));
        }
        step
    }

    pub(super) fn leave(&self, key: Key) {
        let leaves_later = self.waiting() > LONG_LINE && {
            let State { line, alarm } = &mut *self.state.lock();
            !alarm.contested && line.leave_later(key)
        };
        if !leaves_later {
            self.lock_closed().state().line.leave(key);
        }
    }

    fn lock(&self) -> Locked<'_, G> {
        let mut state = self.state.lock();
        self.catch_up(&mut state.line);
        Locked { limiter: self, state: Some(state) }
    }

    /// Reads the clock, and charges a rate for those who came through the door before that.
    fn catch_up(&self, line: &mut Line<G>) {
        line.finish_leaving();
        let was_open = G::LIMITS_RATE && self.door.close();
        line.set_time(self.clock.now());
        if was_open && self.door.in_flight() + self.door.promised() > 0 {
            line.gate.charge_express(line.now, self.door.take_entries());
        }
    }

    fn lock_closed(&self) -> Locked<'_, G> {
        let locked = self.lock();
        self.door.close();
        locked
    }

    /// Advances the line, and makes the door and the counts agree with it.
    fn settle(&self, State { line, alarm }: &mut State<G>) {
        if !line.is_empty() {
            self.door.close();
        }
        alarm.wanted = line.advance(&self.door);
        let (before, waiting) = (self.waiting(), line.waiting());
        match line.express_limit(&self.door) {
            0 => _ = self.door.close(),
            limit => self.door.open(limit),
        }
        if waiting == before {
            return;
        }
        self.waiting.store(waiting, Relaxed);
        alarm.contested &= waiting > 0;
        if alarm.contested && waiting < before {
            // The timer's runtime may have stopped with its last waiter. Let another adopt it.
            line.nudge(1);
        }
        line.gate.observe(line.now, line.list.total());
        self.shared.line_metrics().depth_changed(before, waiting);
        if line.list.first_queued().is_some() {
            self.shared.held_back(line.now, waiting);
        }
    }
}

impl<G: Gate> Evict for Limiter<G> {
    fn may_evict(self: &Arc<Self>) -> bool {
        self.update(|line| line.waiting() == 0 && line.gate.is_at_rest(line.now))
    }
}

/// The limiter's lock. Releasing it settles the line, even when a user's code has panicked.
struct Locked<'a, G: Gate> {
    limiter: &'a Limiter<G>,
    state: Option<MutexGuard<'a, State<G>>>,
}

impl<G: Gate> Locked<'_, G> {
    fn state(&mut self) -> &mut State<G> {
        self.state.as_mut().expect("the lock is held until the drop")
    }
}

impl<G: Gate> Drop for Locked<'_, G> {
    fn drop(&mut self) {
        let Some(mut state) = self.state.take() else { return };
        let limiter = self.limiter;
        limiter.settle(&mut state);
        while let Some((mut timer, time)) = state.alarm.borrow() {
            unlock_and_wake(state);
            let timer_state = timer.set(limiter.clock.instant_of(time));
            state = limiter.state.lock();
            state.alarm.give_back(timer, timer_state);
            match timer_state {
                TimerState::Set => {}
                TimerState::Due => {
                    limiter.catch_up(&mut state.line);
                    state.line.set_time(time);
                    limiter.settle(&mut state);
                }
                // Waiters on other runtimes bring a new timer when they poll.
                TimerState::Dead => state.line.nudge(usize::MAX),
            }
        }
        unlock_and_wake(state);
    }
}

fn unlock_and_wake<G>(mut state: MutexGuard<'_, State<G>>) {
    let _wakeups = mem::take(&mut state.line.wakeups);
    drop(state);
}

/// A waker that advances a limiter's line.
struct Bell<G: Gate>(Weak<Limiter<G>>);

impl<G: Gate> Bell<G> {
    fn waker(limiter: Weak<Limiter<G>>) -> Waker {
        Arc::new(Self(limiter)).into()
    }
}

impl<G: Gate> Wake for Bell<G> {
    fn wake(self: Arc<Self>) {
        if let Some(limiter) = self.0.upgrade() {
            limiter.lock().state().alarm.rang();
        }
    }
}
