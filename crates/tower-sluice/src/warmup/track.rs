//! One warm-up in this process: the whole layer's, or one key's.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;

use super::{
    Plan, Snapshot, Status,
    change::Change,
    health::Watch,
    progress::Progress,
    router::Context,
    snapshot,
    state::{Charge, Purpose, State},
    steering::Steering,
    store::{Link, sync_in_background},
    telemetry::Reported,
    ticket::Ticket,
};
use crate::{
    Outcome,
    keyed::Keyed,
    sync::{AtomicBool, Mutex, Ordering::Relaxed},
};

/// A request that is dropped after this long was probably timed out, and counts as a failure.
const SLOW_CANCELLATION: Duration = Duration::from_secs(1);

pub(super) struct Track {
    pub(super) context: Arc<Context>,
    pub(super) key: Option<Arc<str>>,
    /// Whether every request goes dedicated, for `poll_ready` to read without the lock.
    uncapped: AtomicBool,
    state: Mutex<State>,
}

impl Track {
    pub(super) fn new(
        context: Arc<Context>,
        key: Option<Arc<str>>,
        plan: Arc<Plan>,
        rng: Rng,
    ) -> Arc<Self> {
        let now = context.origin + context.clock.now();
        let state = State {
            steering: Steering::new(rng, now),
            progress: Progress::new(&plan, now),
            origin: context.origin,
            link: context.store_is_multi_process.map(|is_shared| Box::new(Link::new(is_shared))),
            shut_down: false,
            watch: Watch::default(),
            reported: Reported::default(),
            plan,
        };
        Arc::new(Self { context, key, uncapped: AtomicBool::new(false), state: Mutex::new(state) })
    }

    #[inline]
    pub(super) fn is_uncapped(&self) -> bool {
        self.uncapped.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn route(self: &Arc<Self>, cost: u64, now: Duration) -> Option<Ticket> {
        let charge = self.access(
            #[inline(always)]
            |state| {
                self.tick_if_due(state, now);
                let won = state.steering.toss(cost, &self.context.controller);
                state.try_charge(cost, won, now, &self.context)
            },
        );
        charge.map(|charge| Ticket::new(self.clone(), charge))
    }

    /// `None` before the store has loaded, and after shutdown. The main track's pause stops all keys.
    pub(super) fn is_paused(self: &Arc<Self>, now: Duration) -> Option<bool> {
        self.access(|state| {
            self.tick_if_due(state, now);
            state.is_live().then_some(state.progress.paused)
        })
    }

    pub(super) fn stand_still(self: &Arc<Self>) {
        if !self.access(|state| state.progress.dormant) {
            self.command(Change::StandStill);
        }
    }

    /// Applies a change after which the quota in hand may no longer be spent.
    pub(super) fn command(self: &Arc<Self>, change: Change) {
        self.update(|state| {
            state.return_lease(&self.context);
            state.apply(change, &self.context);
        });
    }

    /// Takes back a charge whose request went to shared after all.
    pub(super) fn refund(self: &Arc<Self>, charge: Charge) {
        self.access(|state| {
            state.watch.next_probe_at = Duration::ZERO;
            let back_in_hand = state
                .link
                .as_mut()
                .is_some_and(|link| link.put_back(charge.units, charge.at.time()));
            if !back_in_hand {
                state.apply(
                    Change::Refund { charged_at: charge.at.time(), units: charge.units },
                    &self.context,
                );
            }
            state.reported.sent(&state.progress, state.unspent());
        });
    }

    /// Notes how a charged request ended; `None` is a cancellation.
    #[inline(always)]
    pub(super) fn finish(self: &Arc<Self>, charge: Charge, outcome: Option<Outcome>) {
        let context = &*self.context;
        let failed = match outcome {
            Some(Outcome::Success) => Some(false),
            Some(Outcome::Overload { .. }) => Some(true),
            Some(Outcome::Ignore) => None,
            None => {
                (context.clock.now() >= charge.routed_at.time() + SLOW_CANCELLATION).then_some(true)
            }
        };
        let succeeded = if failed == Some(false) { charge.units } else { 0 };
        let verdict = self.access(
            #[inline(always)]
            |state| {
                state.apply(
                    Change::Sent { charged_at: charge.at.time(), units: charge.units, succeeded },
                    context,
                );
                state.judge_health(charge.purpose == Purpose::Probe, failed, context)
            },
        );
        if let Some(change) = verdict {
            self.apply(change);
        }
    }

    pub(super) fn apply(self: &Arc<Self>, change: Change) {
        self.update(|state| state.apply(change, &self.context));
    }

    /// Changes the state as of now, and makes the steering and the telemetry follow.
    pub(super) fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> R) -> R {
        self.access(|state| self.change_now(state, change))
    }

    /// [`update`](Self::update), for an exchange, which must not start another.
    pub(super) fn update_quietly<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        self.change_now(&mut self.state.lock(), change)
    }

    /// [`access`](Self::access), for an exchange.
    pub(super) fn access_quietly<R>(&self, access: impl FnOnce(&mut State) -> R) -> R {
        access(&mut self.state.lock())
    }

    fn change_now<R>(&self, state: &mut State, change: impl FnOnce(&mut State) -> R) -> R {
        state.catch_up(self.context.clock.now(), &self.context);
        let result = change(state);
        self.steer(state);
        result
    }

    pub(super) fn snapshot(self: &Arc<Self>) -> Snapshot {
        let now = self.context.clock.now();
        self.access(|state| {
            self.tick_if_due(state, now);
            let State { progress, plan, .. } = &*state;
            let trouble = state.link.as_ref().and_then(|link| link.status());
            let mut windows: Vec<_> = snapshot::windows(progress, state.unspent()).collect();
            let since_tick = (state.origin + now).saturating_sub(progress.now);
            windows.iter_mut().for_each(|it| it.ends_in = it.ends_in.saturating_sub(since_tick));
            Snapshot {
                stage: progress.stage,
                stage_count: plan.stages().len(),
                windows,
                probability: state.probability(),
                status: match trouble {
                    _ if state.shut_down => Status::ShutDown,
                    Some(status) => status,
                    None => Status::of(progress, plan),
                },
            }
        })
    }

    /// Locks the state, and afterwards starts an exchange with the store if one is wanted.
    #[inline(always)]
    pub(super) fn access<R>(self: &Arc<Self>, access: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = access(&mut state);
        if state.link.as_mut().is_some_and(|link| link.start_background_sync()) {
            drop(state);
            sync_in_background(self.clone());
        }
        result
    }

    #[inline(always)]
    fn tick_if_due(&self, state: &mut State, now: Duration) {
        if state.origin + now >= state.steering.next_tick {
            state.catch_up(now, &self.context);
            self.steer(state);
        }
    }

    fn steer(&self, state: &mut State) {
        state.steering.steer(&state.progress, state.unspent(), &self.context.controller);
        if let Some(link) = &state.link {
            state.steering.next_tick = state.steering.next_tick.min(link.lease_expiry());
        }
        let is_open = state.is_live() && !state.progress.paused;
        self.uncapped.store(is_open && state.is_uncapped(), Relaxed);
        if state.is_live() {
            let (unspent, probability) = (state.unspent(), state.probability());
            let telemetry = &self.context.telemetry;
            state.reported.catch_up(telemetry, self.key.as_deref(), &state.progress, &state.plan);
            state.reported.sent(&state.progress, unspent);
            state.reported.probability(probability);
        }
    }
}

impl Keyed for Track {
    fn key(&self) -> &[u8] {
        self.key.as_deref().unwrap_or_default().as_bytes()
    }

    fn may_evict(self: &Arc<Self>) -> bool {
        self.update(|state| {
            state.return_lease(&self.context);
            let State { progress, plan, link, .. } = state;
            match link {
                Some(link) => link.flush_for_eviction(),
                None => {
                    let is_unused = progress.windows.iter().all(|window| window.counted() == 0);
                    let is_plain = !progress.met && !progress.paused && progress.rest.is_none();
                    progress.stage == plan.first_stage && is_unused && is_plain
                }
            }
        })
    }
}
