//! One running warm-up: the lock around its [`State`], its telemetry, and its background work.
//!
//! [`Warmup::with`] is the one way to read or change the state. On unlocking, it publishes what has
//! changed, and starts what the store is due. So nothing else has to remember to.
//!
//! Invariants:
//! - One exchange with the store runs at a time, and at most one task is started for the next.
//! - If an exchange will be due with no request to prompt it, a timer is set for it.
//! - A task or a timer whose runtime runs nothing is replaced by the next caller on another.
//! - With no store there is no task and no timer.
//!
//! Lock order: a pool's services, its members, a table of keys, a warm-up. Wakers and tasks are
//! run outside a warm-up's lock.

use std::{
    mem,
    pin::pin,
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
    time::Duration,
};

use fastrand::Rng;
use tokio::{
    runtime,
    time::{sleep, timeout},
};

use super::{
    context::{Context, overall_name},
    exchange::{Exchange, Initiator, LendState},
    lease::{IfBlank, LeaseState},
    model::{Plan, Rules},
    state::{News, State},
    store::{StoreError, StoreKey},
    task::{STUCK_AFTER, Task},
    telemetry::{Reported, Subject},
};
use crate::{
    clock::{Clock, LONGEST_SPAN, Stamp},
    keyed::Keyed,
    sync::{AtomicBool, Mutex, MutexGuard},
};

/// While an exchange is under way, what it will settle still looks due.
const MIN_TIMER: Duration = Duration::from_millis(100);

pub(super) struct Warmup {
    pub(super) context: Arc<Context>,
    pub(super) subject: Subject,
    /// Copies of the state, to be read without the lock.
    is_warm: AtomicBool,
    is_running: AtomicBool,
    locked: Mutex<Locked>,
    /// Held for the length of an exchange. With no store there is none.
    turn: Option<Box<tokio::sync::Mutex<()>>>,
}

struct Locked {
    state: State,
    reported: Reported,
    sync_task: Option<Weak<Task>>,
    /// The wall time for which the earliest timer is set.
    timer: Stamp,
}

impl Warmup {
    pub(super) fn new(
        context: Arc<Context>,
        subject: Subject,
        plan: Arc<Plan>,
        rng: Rng,
    ) -> Arc<Self> {
        let lease = context.storage.as_ref().map(|it| LeaseState::new(it.is_multi_process));
        let turn = lease.is_some().then(Box::default);
        let state = State::new(plan, lease, rng, context.origin, context.elapsed());
        let locked =
            Locked { state, reported: Reported::default(), sync_task: None, timer: Stamp::NEVER };
        Arc::new(Self {
            context,
            subject,
            is_warm: AtomicBool::new(false),
            is_running: AtomicBool::new(false),
            locked: Mutex::new(locked),
            turn,
        })
    }

    /// Whether the plan has ended, and every request is to go dedicated.
    #[inline]
    pub(super) fn is_warm(&self) -> bool {
        self.is_warm.load(SeqCst)
    }

    /// Whether it has been loaded, and is neither paused nor shut down.
    pub(super) fn is_running(&self) -> bool {
        self.is_running.load(SeqCst)
    }

    /// Lends the state to `access`, and then acts on what that has changed.
    #[inline(always)]
    pub(super) fn with<R>(self: &Arc<Self>, access: impl FnOnce(&mut State, &Rules) -> R) -> R {
        let mut locked = self.locked.lock();
        let result = access(&mut locked.state, &self.context.rules);
        let Locked { state, reported, .. } = &mut *locked;
        if state.news == News::Sent {
            state.news = News::None;
            reported.sent(state);
        }
        if state.news != News::None || state.lease.is_some() {
            self.settle(locked);
        }
        result
    }

    fn settle(self: &Arc<Self>, mut locked: MutexGuard<'_, Locked>) {
        let has_ticked = mem::take(&mut locked.state.news) == News::Anything;
        let has_cooled = has_ticked && self.publish(&mut locked);
        // Looking once a tick is often enough.
        let task = locked.sync_task.as_ref().filter(|_| has_ticked).and_then(Weak::upgrade);
        let (job, origin) = (locked.claim_job(self.context.clock), locked.state.origin);
        drop(locked);
        if let Some(task) = task.filter(|task| task.is_stuck()) {
            task.cancel();
            self.with(|_, _| ());
        }
        if has_cooled && matches!(self.subject, Subject::Backend) {
            self.context.no_longer_warm.notify_waiters();
        }
        match job {
            Some((runtime, Job::Sync(task))) => {
                task.start(&runtime, SyncClaim(Arc::downgrade(self)).sync(self.clone()))
            }
            Some((runtime, Job::Timer(due))) => {
                let wait = due.time().saturating_sub(origin + self.context.elapsed());
                runtime.spawn(TimerClaim { warmup: Arc::downgrade(self), due }.wait(wait));
            }
            None => {}
        }
    }

    /// Returns whether it has stopped being warm.
    fn publish(&self, Locked { state, reported, .. }: &mut Locked) -> bool {
        let (is_warm, is_running) = (state.is_warm(), state.is_live() && !state.progress.paused);
        let was_warm = self.is_warm.swap(is_warm, SeqCst);
        let was_running = self.is_running.swap(is_running, SeqCst);
        let stops_its_keys = matches!(self.subject, Subject::Backend) && is_running != was_running;
        if let Some(membership) = &self.context.membership
            && (is_warm != was_warm || stops_its_keys)
        {
            membership.pool_version.fetch_add(1, SeqCst);
        }
        if state.is_live() {
            reported.catch_up(&self.context.telemetry, &self.subject, state);
        }
        was_warm && !is_warm
    }

    /// An exchange that the user waits for. With no store it does nothing.
    pub(super) async fn sync(self: Arc<Self>) -> Result<(), StoreError> {
        self.exchange(Initiator::User).await
    }

    /// Waits until no exchange is under way.
    pub(super) async fn take_turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        let turn = self.turn.as_ref()?;
        if let Ok(turn) = turn.try_lock() {
            return Some(turn);
        }
        let mut waiting = pin!(turn.lock());
        loop {
            if let Ok(turn) = timeout(STUCK_AFTER, &mut waiting).await {
                return Some(turn);
            }
            let task = self.locked.lock().sync_task.as_ref().and_then(Weak::upgrade);
            task.filter(|task| task.is_stuck()).inspect(|task| task.cancel());
        }
    }

    async fn exchange(self: &Arc<Self>, initiator: Initiator) -> Result<(), StoreError> {
        let Some(_turn) = self.take_turn().await else { return Ok(()) };
        let context = &*self.context;
        let store = context.store();
        let draft = self.with(|state, rules| {
            state.update(context.elapsed(), rules, |state| {
                let lease = state.lease.as_mut()?;
                if store.is_none() || (state.shut_down && initiator == Initiator::Background) {
                    lease.stop_syncing();
                    return None;
                }
                let prepares_for_traffic = initiator == Initiator::User && !state.shut_down;
                if prepares_for_traffic {
                    lease.want_first_unit();
                }
                let if_blank = match self.subject.key() {
                    None => IfBlank::Keep,
                    Some(_) if prepares_for_traffic => IfBlank::Write,
                    Some(_) => IfBlank::Skip,
                };
                Some(lease.begin(
                    state.plan.clone(),
                    state.progress.clone(),
                    state.origin,
                    if_blank,
                ))
            })
        });
        let (Some((storage, store)), Some(draft)) = (store, draft) else {
            return Ok(());
        };

        let overall = matches!(self.subject, Subject::Overall).then(|| overall_name(&storage.name));
        let key = StoreKey::new(overall.as_deref().unwrap_or(&storage.name), self.subject.key());
        let result = Exchange::new(self, initiator, draft).run(&*store, key).await;
        let was_failing = storage.is_failing.swap(result.is_err(), SeqCst);
        match &result {
            Err(error) => {
                context.telemetry.store_failed(error, !was_failing);
                let message = error.to_string().into();
                self.with(|state, _| state.lease.as_mut().map(|it| it.error.replace(message)));
            }
            Ok(()) if was_failing => context.telemetry.store_recovered(),
            Ok(()) => {}
        }
        result
    }
}

impl LendState for Arc<Warmup> {
    fn context(&self) -> &Context {
        &self.context
    }

    fn with_state<R>(&self, access: impl FnOnce(&mut State, &Rules) -> R) -> R {
        self.with(access)
    }
}

impl Keyed for Warmup {
    fn key(&self) -> &[u8] {
        self.subject.key().unwrap_or_default().as_bytes()
    }

    fn may_evict(self: &Arc<Self>) -> bool {
        let elapsed = self.context.elapsed();
        self.with(|state, rules| state.update(elapsed, rules, |it| it.prepare_for_eviction(rules)))
    }
}

enum Job {
    Sync(Arc<Task>),
    /// Brings the state up to date at this wall time, which may make a sync due.
    Timer(Stamp),
}

impl Locked {
    /// The background job that is due and has no task yet. Outside a runtime it is left for later.
    fn claim_job(&mut self, clock: Clock) -> Option<(runtime::Handle, Job)> {
        let lease = self.state.lease.as_ref().filter(|_| self.sync_task.is_none())?;
        if lease.wants_sync_now() {
            let (runtime, task) = (runtime::Handle::try_current().ok()?, Task::new(clock));
            self.sync_task = Some(Arc::downgrade(&task));
            return Some((runtime, Job::Sync(task)));
        }
        let now = self.state.progress.now;
        let due = Stamp::of(lease.next_sync_at().max(now));
        let is_stuck = self.timer.time().saturating_add(STUCK_AFTER) < now;
        if due >= self.timer && !(is_stuck && due != Stamp::NEVER) {
            return None;
        }
        let runtime = runtime::Handle::try_current().ok()?;
        self.timer = due;
        Some((runtime, Job::Timer(due)))
    }
}

/// A claim on [`Job::Sync`]. It ends when this is dropped, even if that is with the task's runtime.
struct SyncClaim(Weak<Warmup>);

impl SyncClaim {
    async fn sync(self, warmup: Arc<Warmup>) {
        let delay = warmup.context.store().map_or(Duration::ZERO, |(_, store)| store.write_delay());
        let delay = delay.min(LONGEST_SPAN);
        warmup.with(|state, _| state.lease.as_mut().map(|it| it.write_delay = Stamp::of(delay)));
        if !delay.is_zero() {
            sleep(delay).await;
        }
        // An error is logged, and shows in the snapshot.
        let _ = warmup.exchange(Initiator::Background).await;
        drop(self);
        warmup.with(|_, _| ());
    }
}

impl Drop for SyncClaim {
    fn drop(&mut self) {
        // This must start no task: a runtime that is shutting down would drop that one at once.
        if let Some(warmup) = self.0.upgrade() {
            warmup.locked.lock().sync_task = None;
        }
    }
}

/// The same for [`Job::Timer`].
struct TimerClaim {
    warmup: Weak<Warmup>,
    due: Stamp,
}

impl TimerClaim {
    /// It doesn't keep its warm-up alive, so that a key can be evicted meanwhile.
    async fn wait(self, wait: Duration) {
        sleep(wait.clamp(MIN_TIMER, LONGEST_SPAN)).await;
        let Some(warmup) = self.warmup.upgrade() else { return };
        drop(self);
        warmup.with(|state, rules| state.update(warmup.context.elapsed(), rules, |_| ()));
    }
}

impl Drop for TimerClaim {
    fn drop(&mut self) {
        let Some(warmup) = self.warmup.upgrade() else { return };
        let locked = &mut *warmup.locked.lock();
        if locked.timer == self.due {
            locked.timer = Stamp::NEVER;
        }
    }
}
