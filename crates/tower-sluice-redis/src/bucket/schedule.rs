//! The schedule that a bucket sees.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    task::Waker,
    time::Duration,
};

use tokio::time::Instant;
use tower_sluice::leaky_bucket::{
    Rate,
    source::{Demand, NextSlot, Pacer, Schedule, Setup},
};

use super::{
    Common,
    leasing::lease_in_background,
    lock,
    terms::{LONGEST, Terms},
    wallet::Wallet,
};

pub(super) const ONE: Demand = Demand::new(1, 1);

/// One key's part of the fleet's bucket, in this process.
pub(super) struct Member {
    pub(super) common: Arc<Common>,
    pub(super) key: String,
    pub(super) origin: Instant,
    pub(super) waker: Waker,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) terms: Terms,
    pub(super) wallet: Wallet,
    /// A pause that the fleet has yet to be told of ends then.
    pub(super) pause_until: Option<Duration>,
    /// The fleet has yet to be told of a change of rates.
    pub(super) has_new_terms: bool,
    pub(super) is_down: bool,
    pub(super) is_leasing: bool,
    waiting: Demand,
    /// Keeps this process evenly spaced when it uses slots late.
    pacer: Pacer,
    fallback: Option<Pacer>,
}

impl State {
    /// The least and the most to lease, if there is any reason to call Redis.
    pub(super) fn wish(&mut self, now: Duration) -> Option<(Duration, Duration)> {
        self.wallet.expire(now, self.terms.span_of(ONE));
        let mean_cost = self.waiting.cost.checked_div(self.waiting.requests).unwrap_or(1);
        let request = self.terms.span_of(Demand::new(1, mean_cost.max(1)));
        let waiting = self.terms.span_of(Demand::new(
            self.waiting.requests,
            self.waiting.cost.max(self.waiting.requests),
        ));
        let wanted = self.wallet.shortfall(now, waiting, request);
        let has_news = self.wallet.debt != self.wallet.credit
            || self.pause_until.is_some()
            || self.has_new_terms;
        (has_news || !wanted.is_zero()).then_some((request.min(wanted), wanted))
    }

    pub(super) fn adopt(&mut self, now: Duration, terms: &Terms) {
        if self.terms.rates != terms.rates {
            self.pacer.set_rates(now, &terms.rates);
            self.wallet.clear();
        }
        self.terms.clone_from(terms);
    }

    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
        self.wallet.expire(now, self.terms.span_of(ONE));
        let allowed = match (self.wallet.slot_after(self.terms.span_of(ahead)), &mut self.fallback)
        {
            (Some(time), _) if time <= now => NextSlot::Now,
            (Some(time), _) => NextSlot::At(time),
            (None, _) if !self.is_down => NextSlot::Unknown,
            (None, Some(fallback)) => fallback.next_slot(now, ahead),
            (None, None) => return NextSlot::Unavailable,
        };
        match (allowed, self.pacer.next_slot(now, ahead)) {
            (NextSlot::At(first), NextSlot::At(second)) => NextSlot::At(first.max(second)),
            (allowed, NextSlot::Now) => allowed,
            (_, spaced) => spaced,
        }
    }
}

pub(super) struct FleetSchedule(Arc<Member>);

impl FleetSchedule {
    pub(super) fn new(common: Arc<Common>, setup: Setup<'_>) -> Self {
        let settings = &common.settings;
        let mut state = State {
            terms: Terms::new(0, setup.rates),
            wallet: Wallet::default(),
            pause_until: None,
            has_new_terms: false,
            is_down: false,
            is_leasing: false,
            waiting: Demand::NONE,
            pacer: setup.pacer(),
            fallback: settings.fallback.and_then(|rate| Pacer::new(&[rate], setup.allowance).ok()),
        };
        state.adopt(Duration::ZERO, &lock(&common.terms));
        let key = settings.fleet.key("bucket", &settings.name, setup.key);
        Self(Arc::new(Member {
            key,
            origin: setup.origin,
            waker: setup.waker,
            state: Mutex::new(state),
            common,
        }))
    }

    /// Changes the state, and then starts leasing if that is called for.
    fn update<R>(&self, now: Duration, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.0.state);
        let result = change(&mut state);
        let needs_probe = state.is_down && !self.0.common.has_prober.load(Relaxed);
        if !state.is_leasing && (needs_probe || state.wish(now).is_some()) {
            state.is_leasing = true;
            drop(state);
            lease_in_background(&self.0);
        }
        result
    }
}

impl Schedule for FleetSchedule {
    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
        let mut state = lock(&self.0.state);
        // Another key may have found that Redis is back.
        state.is_down &= state.is_leasing || !self.0.common.is_up.load(Relaxed);
        let slot = state.next_slot(now, ahead);
        drop(state);
        // What was in hand may have expired while requests wait.
        if matches!(slot, NextSlot::Unknown | NextSlot::Unavailable) {
            self.update(now, |_| ());
        }
        slot
    }

    fn charge(&mut self, now: Duration, cost: u64) {
        self.update(now, |state| {
            state.pacer.charge(now, cost);
            match &mut state.fallback {
                Some(fallback)
                    if state.is_down && state.wallet.slot_after(Duration::ZERO).is_none() =>
                {
                    fallback.charge(now, cost);
                }
                _ => state.wallet.spend(now, state.terms.span_of(Demand::new(1, cost))),
            }
        });
    }

    fn settle(&mut self, now: Duration, estimated: u64, actual: u64) {
        self.update(now, |state| {
            state.pacer.settle(now, estimated, actual);
            if let Some(fallback) = state.fallback.as_mut().filter(|_| state.is_down) {
                return fallback.settle(now, estimated, actual);
            }
            let [charged, due] =
                [estimated, actual].map(|cost| state.terms.span_of(Demand::new(1, cost)));
            state.wallet.spend(now, due.saturating_sub(charged));
            state.wallet.credit = (state.wallet.credit + charged.saturating_sub(due)).min(LONGEST);
        });
    }

    /// What this process has leased lies behind the debt, so it leases again.
    fn clear_debt(&mut self, now: Duration, most_owed: u64) {
        self.update(now, |state| {
            state.pacer.clear_debt(now, most_owed);
            state.fallback.iter_mut().for_each(|fallback| fallback.clear_debt(now, most_owed));
            state.wallet.clear();
            state.wallet.debt = Duration::ZERO;
            state.wallet.credit = state.terms.span_of(Demand::new(1, most_owed));
        });
    }

    fn set_rates(&mut self, now: Duration, rates: &[Rate]) {
        let terms = {
            let mut terms = lock(&self.0.common.terms);
            let next = Terms::new(terms.revision.saturating_add(1), rates);
            // Every key is told of one change, which takes one revision.
            if terms.rates != next.rates {
                *terms = next;
                self.0.common.is_unannounced.store(true, Relaxed);
            }
            terms.clone()
        };
        self.update(now, |state| {
            state.adopt(now, &terms);
            state.has_new_terms = true;
        });
    }

    fn pause(&mut self, until: Duration) {
        self.update(self.0.origin.elapsed(), |state| {
            state.pacer.pause(until);
            state.pause_until = state.pause_until.max(Some(until));
        });
    }

    /// Leases that are dropped only go unused.
    fn is_idle(&mut self, now: Duration) -> bool {
        let state = &mut *lock(&self.0.state);
        state.wallet.debt.is_zero()
            && state.pacer.is_idle(now)
            && state.fallback.as_mut().is_none_or(|it| it.is_idle(now))
    }

    fn promise(&mut self, now: Duration) {
        lock(&self.0.state).pacer.promise(now);
    }

    fn observe(&mut self, now: Duration, waiting: Demand) {
        self.update(now, |state| state.waiting = waiting);
    }
}
