//! The shared state of one limit: a wait queue behind a lock, and the timers that move it.

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Duration,
};

use super::{
    policy::{ClockUse, Kind},
    queue::WaitQueue,
    settings::{Limit, Setup, Shared, Versioned},
    telemetry::Telemetry,
    timer::{TimerState, Timers},
};
use crate::{
    clock::Clock,
    error::Rejected,
    keyed::Evict,
    sync::{AtomicBool, Mutex, MutexGuard, Ordering::Relaxed},
};

pub(crate) struct Limiter<L: Limit> {
    state: Mutex<State<L>>,
    shared: Arc<Shared<L>>,
    pub(crate) telemetry: Arc<Telemetry<L::Metrics>>,
    /// A copy of the queue's flag, as a hint for those who don't hold the lock.
    has_backlog: AtomicBool,
    /// There may be very many of these, so they free what they need only for waiters.
    is_for_key: bool,
}

pub(crate) struct State<L: Limit> {
    pub(crate) queue: WaitQueue<L>,
    pub(crate) current: Arc<Versioned<L::Settings>>,
    alerts: Option<Box<Alerts>>,
}

/// What makes a limiter look at its queue when no request does.
struct Alerts {
    timers: Timers,
    /// Its index among the layer's subscribers to changes.
    subscription: usize,
}

impl<L: Limit> Limiter<L> {
    pub(super) fn new(
        shared: Arc<Shared<L>>,
        key: Option<&str>,
        telemetry: Arc<Telemetry<L::Metrics>>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| {
            let (current, new_waker) = (shared.latest(), &|| LimiterWaker::of(this.clone()));
            let setup = Setup { key, clock: shared.clock, telemetry: &telemetry, new_waker };
            let queue = WaitQueue::new(L::new(&current.settings, setup));
            Self {
                state: Mutex::new(State { queue, current, alerts: None }),
                shared,
                telemetry,
                has_backlog: AtomicBool::new(false),
                is_for_key: key.is_some(),
            }
        })
    }

    #[inline]
    pub(crate) fn clock(&self) -> Clock {
        self.shared.clock
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.has_backlog.load(Relaxed)
    }

    /// Counts a refusal, and says in it what kind of limit it came from.
    pub(super) fn refusal(&self, rejected: Rejected) -> Rejected {
        self.telemetry.rejected(rejected.reason());
        rejected.by_rate_limit(L::KIND == Kind::Rate)
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_, L> {
        self.lock_at(self.clock().now())
    }

    /// Locks with a time that was read just before.
    #[inline(always)]
    pub(crate) fn lock_at(&self, now: Duration) -> Locked<'_, L> {
        Locked { limiter: self, state: Some(self.lock_unsettled(now)) }
    }

    /// Locks, and reads the clock only if there are waiters or the policy needs it as much as that.
    #[inline(always)]
    pub(crate) fn lock_for(&self, need: ClockUse) -> Locked<'_, L> {
        if L::KIND == Kind::Rate {
            return self.lock();
        }
        let mut locked = self.lock_at(Duration::ZERO);
        let last_seen = locked.queue.now();
        if locked.queue.is_active() || locked.queue.policy().clock_use(last_seen) >= need {
            locked.queue.set_time(self.clock().now());
        }
        locked
    }

    /// The bare lock, whose release wakes nobody. So it may be held while another is taken, but if
    /// there are waiters, a [`lock`](Self::lock) must follow any change.
    #[inline(always)]
    pub(super) fn lock_unsettled(&self, now: Duration) -> MutexGuard<'_, State<L>> {
        let mut state = self.state.lock();
        if state.current.version != self.shared.version() {
            self.adopt_settings(&mut state);
        }
        state.queue.set_time(now);
        state
    }

    #[cold]
    fn adopt_settings(&self, State { queue, current, .. }: &mut State<L>) {
        let old = std::mem::replace(current, self.shared.latest());
        queue.set_time(current.changed_at);
        queue.change_rules(&old.rules, &current.rules);
        let now = queue.now();
        queue.policy().reconfigure(now, &old.settings, &current.settings);
    }

    /// Makes sure that time and changes of the settings move the queue, for a waiter that parks.
    pub(super) fn watch(self: &Arc<Self>, state: &mut State<L>) {
        if state.alerts.is_none() {
            let waker = LimiterWaker::of(Arc::downgrade(self));
            let subscription = self.shared.subscribers.lock().insert(waker.clone());
            state.alerts = Some(Box::new(Alerts { timers: Timers::new(waker), subscription }));
            // A change may have come since the lock was taken, and found no subscriber.
            self.adopt_settings(state);
        }
        state.alerts.iter_mut().for_each(|alerts| alerts.timers.add_current_runtime());
    }

    /// Settles the queue, sets the timers, and wakes whoever may go, with the lock released.
    #[inline(never)]
    fn unlock<'a>(&'a self, mut state: MutexGuard<'a, State<L>>) {
        self.settle(&mut state);
        loop {
            let timer = state.alerts.as_mut().and_then(|alerts| alerts.timers.borrow());
            let wakeups = state.queue.take_wakeups();
            if !state.queue.is_active() {
                self.free_unused(&mut state);
            }
            drop(state);
            drop(wakeups);

            let Some(mut timer) = timer else { return };
            let timer_state = timer.set(self.clock());
            state = self.state.lock();
            if let Some(alerts) = &mut state.alerts {
                alerts.timers.give_back(timer, timer_state);
            }
            if let TimerState::Due(time) = timer_state
                && state.queue.is_active()
            {
                state.queue.set_time(self.clock().now().max(time));
                self.settle(&mut state);
            }
        }
    }

    fn settle(&self, State { queue, alerts, .. }: &mut State<L>) {
        let settled = queue.settle();
        alerts.iter_mut().for_each(|alerts| alerts.timers.wanted = settled.next_at);
        self.has_backlog.store(queue.has_backlog(), Relaxed);
        if queue.waiting() != settled.waited_before {
            self.telemetry.depth_changed(settled.waited_before, queue.waiting());
            if L::KIND == Kind::Concurrency && queue.holds_back() {
                self.telemetry.held_back_by_concurrency(queue.now(), queue.waiting());
            }
        }
    }

    fn free_unused(&self, State { queue, alerts, .. }: &mut State<L>) {
        if !self.is_for_key {
            alerts.iter_mut().for_each(|alerts| alerts.timers.forget_extra_runtimes());
            return;
        }
        queue.shrink();
        if let Some(alerts) = alerts.take() {
            self.shared.subscribers.lock().remove(alerts.subscription);
        }
    }
}

impl<L: Limit> Evict for Limiter<L> {
    fn may_evict(self: &Arc<Self>) -> bool {
        let queue = &mut self.lock_unsettled(self.clock().now()).queue;
        let now = queue.now();
        !queue.is_active() && queue.policy().is_idle(now)
    }
}

/// The limiter's lock. Releasing it settles the queue, even when a user's code has panicked, so no
/// code path can forget a wake-up.
pub(crate) struct Locked<'a, L: Limit> {
    limiter: &'a Limiter<L>,
    state: Option<MutexGuard<'a, State<L>>>,
}

impl<L: Limit> Deref for Locked<'_, L> {
    type Target = State<L>;

    #[inline(always)]
    fn deref(&self) -> &State<L> {
        self.state.as_ref().expect("the lock is held until the drop")
    }
}

impl<L: Limit> DerefMut for Locked<'_, L> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State<L> {
        self.state.as_mut().expect("the lock is held until the drop")
    }
}

impl<L: Limit> Drop for Locked<'_, L> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(state) = self.state.take().filter(|state| state.queue.is_active()) {
            self.limiter.unlock(state);
        }
    }
}

/// A waker that settles a limiter's queue.
struct LimiterWaker<L: Limit>(Weak<Limiter<L>>);

impl<L: Limit> LimiterWaker<L> {
    fn of(limiter: Weak<Limiter<L>>) -> Waker {
        Arc::new(Self(limiter)).into()
    }
}

impl<L: Limit> Wake for LimiterWaker<L> {
    fn wake(self: Arc<Self>) {
        if let Some(limiter) = self.0.upgrade() {
            drop(limiter.lock());
        }
    }
}

/// A request's reference to its limiter. While there is one, its key is not evicted.
pub(crate) struct LimiterRef<L: Limit> {
    limiter: Arc<Limiter<L>>,
    /// If the limiter is shared between keys, this shows that the request's key still uses it.
    _guest: Option<Arc<()>>,
}

impl<L: Limit> LimiterRef<L> {
    #[inline]
    pub(super) fn own(limiter: Arc<Limiter<L>>) -> Self {
        Self { limiter, _guest: None }
    }

    pub(super) fn guest(limiter: Arc<Limiter<L>>, guest: Arc<()>) -> Self {
        Self { limiter, _guest: Some(guest) }
    }
}

impl<L: Limit> Clone for LimiterRef<L> {
    #[inline]
    fn clone(&self) -> Self {
        Self { limiter: self.limiter.clone(), _guest: self._guest.clone() }
    }
}

impl<L: Limit> Deref for LimiterRef<L> {
    type Target = Arc<Limiter<L>>;

    #[inline]
    fn deref(&self) -> &Arc<Limiter<L>> {
        &self.limiter
    }
}
