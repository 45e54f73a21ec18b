//! The shared state of one limit: a wait queue behind a lock, and the timers that move it.

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Duration,
};

use super::{
    list::WaiterId,
    policy::{ClockUse, Kind},
    queue::WaitQueue,
    rules::{Request, Rules},
    settings::{Limit, Setup, Shared, Versioned},
    telemetry::Telemetry,
    timer::{TimerState, Timers},
};
use crate::{
    class::{Class, Priority},
    clock::Clock,
    error::Rejected,
    key_text::StoredKey,
    keyed::Keyed,
    sync::{AtomicBool, Mutex, MutexGuard, Ordering::Relaxed},
};

pub(crate) struct Limiter<L: Limit> {
    state: Mutex<State<L>>,
    shared: Arc<Shared<L>>,
    pub(crate) telemetry: Arc<Telemetry<L::Metrics>>,
    /// A copy of the queue's flag, as a hint for those who don't hold the lock.
    has_backlog: AtomicBool,
    key: Option<StoredKey>,
}

pub(crate) struct State<L: Limit> {
    pub(crate) queue: WaitQueue<L>,
    pub(crate) current: Arc<Versioned<L>>,
    alerts: Option<Box<Alerts>>,
}

/// Where a change to a limiter gets the time from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Time {
    /// It was read just before.
    At(Duration),
    /// The clock is read only if there are waiters, or the policy needs it at least this much.
    IfNeeded(ClockUse),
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
        chosen: Option<L::Override>,
        telemetry: Arc<Telemetry<L::Metrics>>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| {
            let current = shared.latest(key.map(str::as_bytes), chosen);
            let new_waker = &|| LimiterWaker::of(this.clone());
            let setup = Setup { key, clock: shared.clock, telemetry: &telemetry, new_waker };
            let mut queue = WaitQueue::new(L::new(&current.settings, setup));
            follow_observe_only(&mut queue, &current);
            Self {
                state: Mutex::new(State { queue, current, alerts: None }),
                shared,
                telemetry,
                has_backlog: AtomicBool::new(false),
                key: key.map(StoredKey::new),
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

    /// The settings that are in force.
    pub(super) fn rules(&self) -> Rules {
        self.lock().current.rules
    }

    /// Counts a refusal, and says in it what kind of limit it came from.
    pub(super) fn refusal(&self, rejected: Rejected, class: Class) -> Rejected {
        self.telemetry.rejected(rejected.reason());
        if class.is_set() {
            self.shared.classes.rejected(class, rejected.reason());
        }
        rejected.by_rate_limit(L::KIND == Kind::Rate)
    }

    /// Counts a request that was admitted.
    #[inline(always)]
    pub(super) fn released(&self, class: Class, waited: Duration) {
        self.telemetry.released(waited);
        if class.is_set() {
            self.shared.classes.released(class, waited);
        }
    }

    /// Charges a request that may go: a waiter, or with `None` a newcomer. Also returns how long
    /// it waited.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        state: &mut State<L>,
        waiter: Option<WaiterId>,
        request: &Request,
    ) -> (L::Receipt, Duration) {
        if state.queue.is_open() {
            self.observe(state, *request);
        }
        match waiter {
            Some(id) => state.queue.admit(id),
            None => (state.queue.charge(request.cost), Duration::ZERO),
        }
    }

    #[inline(never)]
    fn observe(&self, State { queue, current, .. }: &mut State<L>, request: Request) {
        let now = queue.now();
        self.telemetry.observed(queue.policy().observe(now, request, &current.rules));
    }

    pub(crate) fn lock(&self) -> Locked<'_, L> {
        Locked { limiter: self, state: Some(self.lock_unsettled(self.clock().now())) }
    }

    /// [`lock`](Self::lock), for what every request does. `change` must not add a waiter.
    #[inline(always)]
    pub(crate) fn update<R>(&self, time: Time, change: impl FnOnce(&mut State<L>) -> R) -> R {
        let now = match time {
            Time::At(now) => now,
            // Before the lock, so that other threads don't wait for the clock too.
            Time::IfNeeded(_) if L::KIND == Kind::Rate => self.clock().now(),
            Time::IfNeeded(_) => Duration::ZERO,
        };
        let settle_on_panic = SettleOnDrop(self);
        let mut state = self.lock_unsettled(now);
        if let (Time::IfNeeded(need), Kind::Concurrency) = (time, L::KIND) {
            let last_seen = state.queue.now();
            if state.queue.is_active() || state.queue.policy().clock_use(last_seen) >= need {
                state.queue.set_time(self.clock().now());
            }
        }
        let result = change(&mut state);
        mem::forget(settle_on_panic);
        if state.queue.is_active() {
            self.unlock(state);
        }
        result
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
        let key = self.key.as_ref().map(StoredKey::bytes);
        let old = mem::replace(current, self.shared.latest(key, current.chosen.clone()));
        queue.set_time(current.changed_at);
        queue.change_rules(&old.rules, &current.rules);
        let now = queue.now();
        queue.policy().reconfigure(now, &old.settings, &current.settings);
        follow_observe_only(queue, current);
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
        if let Some((before, after)) = settled.depths {
            for priority in Priority::ALL {
                let change = after[priority as usize] as f64 - before[priority as usize] as f64;
                if change != 0.0 {
                    self.shared.classes.depth_changed(priority, change);
                }
            }
        }
        if queue.waiting() != settled.waited_before {
            self.telemetry.depth_changed(settled.waited_before, queue.waiting());
            if L::KIND == Kind::Concurrency && queue.holds_back() {
                self.telemetry.held_back_by_concurrency(queue.now(), queue.waiting());
            }
        }
    }

    fn free_unused(&self, State { queue, alerts, .. }: &mut State<L>) {
        // There may be very many keys, so they keep nothing that only waiters need.
        if self.key.is_none() {
            alerts.iter_mut().for_each(|alerts| alerts.timers.forget_extra_runtimes());
            return;
        }
        queue.shrink();
        if let Some(alerts) = alerts.take() {
            self.shared.subscribers.lock().remove(alerts.subscription);
        }
    }
}

fn follow_observe_only<L: Limit>(queue: &mut WaitQueue<L>, current: &Versioned<L>) {
    let (observe_only, now) = (current.rules.options.observe_only, queue.now());
    match (queue.is_open(), observe_only) {
        (false, true) => queue.policy().start_observing(&current.settings),
        (true, false) => queue.policy().stop_observing(now, &current.settings),
        _ => {}
    }
    queue.set_open(observe_only);
}

impl<L: Limit> Keyed for Limiter<L> {
    #[inline]
    fn key(&self) -> &[u8] {
        self.key.as_ref().map_or(&[], StoredKey::bytes)
    }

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

    #[inline]
    fn deref(&self) -> &State<L> {
        self.state.as_ref().expect("the lock is held until the drop")
    }
}

impl<L: Limit> DerefMut for Locked<'_, L> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State<L> {
        self.state.as_mut().expect("the lock is held until the drop")
    }
}

impl<L: Limit> Drop for Locked<'_, L> {
    fn drop(&mut self) {
        if let Some(state) = self.state.take().filter(|state| state.queue.is_active()) {
            self.limiter.unlock(state);
        }
    }
}

struct SettleOnDrop<'a, L: Limit>(&'a Limiter<L>);

impl<L: Limit> Drop for SettleOnDrop<'_, L> {
    fn drop(&mut self) {
        drop(self.0.lock());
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
