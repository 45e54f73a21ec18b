//! One key's part of the fleet's bucket: its state behind a lock, and the tasks that take its leases.
//!
//! A task runs only while there is something to ask Redis. Each runtime that has work for it gets
//! its own, since a runtime can be alive and run nothing. They take turns.

use std::{
    sync::{Arc, LazyLock, Mutex, MutexGuard, Weak, atomic::Ordering::Relaxed},
    task::Waker,
    time::Duration,
};

use tokio::{
    runtime::{Handle, Id},
    time::{Instant, sleep},
};
use tower_sluice::leaky_bucket::source::{Demand, NextSlot};

use super::{
    common::{Common, lock},
    state::{Grant, Next, Order, State},
    terms::{LONGEST, Terms},
};
use crate::{connection::Script, telemetry};

static LEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lease.lua")));

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A task waits this long for the call of another runtime's, and then makes its own.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(150);
const TURN_CHECK: Duration = Duration::from_millis(2);

pub(super) struct Member {
    pub(super) common: Arc<Common>,
    pub(super) key: String,
    pub(super) origin: Instant,
    pub(super) waker: Waker,
    pub(super) locked: Mutex<Locked>,
}

pub(super) struct Locked {
    pub(super) state: State,
    /// The runtimes that have a task.
    tasks: Vec<Id>,
    /// The latest call to Redis, until it is over.
    call: Option<Call>,
}

struct Call {
    runtime: Id,
    since: Duration,
    order: Order,
}

impl Locked {
    pub(super) fn new(state: State) -> Self {
        Self { state, tasks: Vec::new(), call: None }
    }

    /// Takes back the debt and the pause of a call that may never be finished.
    fn give_up_call(&mut self, now: Duration, is_lost: impl FnOnce(&mut Call) -> bool) {
        if let Some(call) = self.call.take_if(is_lost) {
            self.state.failed(now, &call.order);
        }
    }
}

impl Member {
    /// Changes the state, and then starts leasing if that is called for.
    pub(super) fn update<R>(
        self: &Arc<Self>,
        now: Duration,
        change: impl FnOnce(&mut State) -> R,
    ) -> R {
        let mut locked = lock(&self.locked);
        self.notice_recovery(&mut locked);
        let result = change(&mut locked.state);
        self.lease_if_needed(now, locked);
        result
    }

    pub(super) fn next_slot(self: &Arc<Self>, now: Duration, ahead: Demand) -> NextSlot {
        let mut locked = lock(&self.locked);
        let mut slot = locked.state.next_slot(now, ahead);
        if slot != NextSlot::Now {
            if self.notice_recovery(&mut locked) {
                slot = locked.state.next_slot(now, ahead);
            }
            // What was in hand may have expired while requests wait.
            self.lease_if_needed(now, locked);
        }
        slot
    }

    /// Ends this key's outage if another key has found that Redis is back. Returns whether it did.
    fn notice_recovery(&self, locked: &mut Locked) -> bool {
        let is_back =
            locked.state.is_down && locked.tasks.is_empty() && self.common.is_up.load(Relaxed);
        locked.state.is_down &= !is_back;
        is_back
    }

    fn lease_if_needed(self: &Arc<Self>, now: Duration, mut locked: MutexGuard<'_, Locked>) {
        let has_work = locked.state.has_work(now);
        if (has_work || locked.state.is_down || locked.call.is_some())
            && let Ok(runtime) = Handle::try_current()
            && !locked.tasks.contains(&runtime.id())
            && (has_work
                || !locked.state.is_down
                || !lock(&self.common.probers).contains(&runtime.id()))
        {
            locked.tasks.push(runtime.id());
            drop(locked);
            let task =
                Task { member: Arc::downgrade(self), runtime: runtime.id(), probing_for: None };
            runtime.spawn(task.run());
        }
    }

    async fn lease(&self, order: Order) -> Result<(), String> {
        let asked_at = self.origin.elapsed();
        let mode = match (order.has_own_rates, order.has_new_terms) {
            (false, _) => "agreed",
            (true, false) => "own",
            (true, true) => "changed",
        };
        let pause = order.pause_until.unwrap_or_default().saturating_sub(asked_at);
        let [first_leaves, last_leaves] = order.patience.map(micros);
        let times = [
            micros(order.slot),
            micros(order.burst),
            micros(order.debt) - micros(order.credit),
            micros(pause),
            micros(order.least),
            micros(order.wanted),
            micros(order.needed),
            first_leaves,
            last_leaves,
        ];
        let args =
            (format!("{:020}", order.terms.revision), order.terms.encode_rates(), mode, &times[..]);
        let answer: Result<(String, u64, String, i64, u64), _> =
            self.common.settings.fleet.connection.run(&LEASE, &self.key, args).await;

        let now = self.origin.elapsed();
        if let Ok((verdict, .., backlog, length)) = &answer
            && verdict == "leased"
        {
            if !order.has_own_rates && *lock(&self.common.terms) == order.terms {
                self.common.is_unannounced.store(false, Relaxed);
            }
            let positive = |micros: i64| Duration::from_micros(micros.max(0).unsigned_abs());
            let grant = Grant {
                backlog: positive(*backlog),
                at_once: positive(-backlog),
                length: Duration::from_micros(*length),
                round_trip: now - asked_at,
                chance: fastrand::f64(),
            };
            lock(&self.locked).state.granted(now, &order, grant);
            return Ok(());
        }
        lock(&self.locked).state.failed(now, &order);
        let (_, revision, theirs, ..) = answer?;
        self.reconcile(&order.terms, revision, &theirs)
    }

    /// Redis has `theirs` as `revision`, which is not below that of the terms that were `asked`.
    fn reconcile(&self, asked: &Terms, revision: u64, theirs: &str) -> Result<(), String> {
        let stored = Terms::decode(revision, theirs)
            .ok_or_else(|| format!("can't read the rates at {}", self.key))?;
        let mut current = lock(&self.common.terms);
        if *current != *asked {
            // Another key, or the handle, has moved them on since.
        } else if self.common.is_unannounced.load(Relaxed) && revision < u64::MAX {
            // This process was behind when its handle was used, and that change is the newest.
            current.revision = revision + 1;
        } else if current.revision < revision {
            telemetry::rates_adopted(&self.common.settings.name, revision, theirs);
            *current = stored;
        } else {
            return Err(format!(
                "the fleet has the rates {theirs} and this process {}, both as revision {revision}; \
                 give the newer ones a higher revision",
                asked.encode_rates()
            ));
        }
        drop(current);
        lock(&self.locked).state.has_new_terms = true;
        Ok(())
    }
}

/// Keeps its fraction, since at high rates a slot is shorter than a microsecond.
fn micros(span: Duration) -> f64 {
    span.min(LONGEST).as_nanos() as f64 / 1e3
}

/// Dropping it lets another task start, even if that is because its runtime shuts down.
struct Task {
    member: Weak<Member>,
    runtime: Id,
    /// Set while this task is the one that keeps trying a Redis that is down.
    probing_for: Option<Arc<Common>>,
}

impl Task {
    async fn run(mut self) {
        while let Some(member) = self.member.upgrade() {
            let wait = match self.next(&member) {
                Next::Stop => return,
                Next::Wait(wait) => wait,
                Next::Call(order) => call(&member, order, self.runtime).await,
            };
            drop(member);
            if !wait.is_zero() {
                sleep(wait).await;
            }
        }
    }

    /// If that is to stop, the task is marked as ended under the same lock.
    fn next(&mut self, member: &Member) -> Next {
        let (now, terms) = (member.origin.elapsed(), lock(&member.common.terms).clone());
        let locked = &mut *lock(&member.locked);
        locked.give_up_call(now, |call| now >= call.since + TAKE_OVER_AFTER);
        let Locked { state, tasks, call } = locked;
        if !state.is_down {
            self.stop_probing();
        } else if lock(&member.common.probers).insert(self.runtime) {
            self.probing_for = Some(member.common.clone());
        }
        if call.is_some() {
            return Next::Wait(TURN_CHECK);
        }
        if !state.has_own_rates {
            state.adopt(now, &terms);
        }
        let next = state.next(now, self.probing_for.is_some());
        match &next {
            Next::Call(order) => {
                *call = Some(Call { runtime: self.runtime, since: now, order: order.clone() })
            }
            Next::Wait(_) => {}
            Next::Stop => {
                tasks.retain(|runtime| *runtime != self.runtime);
                self.member = Weak::new();
            }
        }
        next
    }

    fn stop_probing(&mut self) {
        if let Some(common) = self.probing_for.take() {
            lock(&common.probers).remove(&self.runtime);
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop_probing();
        if let Some(member) = self.member.upgrade() {
            let mut locked = lock(&member.locked);
            locked.tasks.retain(|runtime| *runtime != self.runtime);
            locked.give_up_call(member.origin.elapsed(), |call| call.runtime == self.runtime);
        }
    }
}

/// Returns how long to wait before the next call.
async fn call(member: &Member, order: Order, runtime: Id) -> Duration {
    let (common, result) = (&member.common, member.lease(order).await);
    let error = result.as_ref().err().map(String::as_str);
    let was_up = common.is_up.swap(error.is_none(), Relaxed);
    let settings = &common.settings;
    telemetry::bucket_leased(&settings.name, error, was_up, settings.fallback.is_some());
    {
        let locked = &mut *lock(&member.locked);
        locked.state.is_down = error.is_some();
        locked.call.take_if(|call| call.runtime == runtime);
    }
    member.waker.wake_by_ref();
    if error.is_some() { RETRY_DELAY } else { Duration::ZERO }
}
