//! The schedule that a bucket sees.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use tower_sluice::leaky_bucket::{
    Rate,
    source::{Demand, NextSlot, Pacer, Schedule, Setup},
};

use super::{
    common::{Common, lock},
    member::{Locked, Member},
    state::State,
    terms::Terms,
};

pub(super) struct FleetSchedule(Arc<Member>);

impl FleetSchedule {
    pub(super) fn new(common: Arc<Common>, setup: Setup<'_>) -> Self {
        let settings = &common.settings;
        let fallback = settings.fallback.and_then(|rate| Pacer::new(&[rate], setup.allowance).ok());
        let mut state = State::new(setup.rates, setup.pacer(), fallback);
        state.has_own_rates = setup.has_own_rates;
        if !setup.has_own_rates {
            state.adopt(Duration::ZERO, &lock(&common.terms));
        }
        let key = settings.fleet.key("bucket", &settings.name, setup.key);
        let locked = Mutex::new(Locked::new(state));
        Self(Arc::new(Member { key, origin: setup.origin, waker: setup.waker, locked, common }))
    }
}

impl Schedule for FleetSchedule {
    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
        self.0.next_slot(now, ahead)
    }

    fn charge(&mut self, now: Duration, cost: u64) {
        self.0.update(now, |state| state.charge(now, cost));
    }

    fn settle(&mut self, now: Duration, estimated: u64, actual: u64) {
        self.0.update(now, |state| state.settle(now, estimated, actual));
    }

    fn clear_debt(&mut self, now: Duration, most_owed: u64) {
        self.0.update(now, |state| state.clear_debt(now, most_owed));
    }

    fn set_rates(&mut self, now: Duration, rates: &[Rate]) {
        let common = &self.0.common;
        let terms = {
            let (mut terms, mut given) = (lock(&common.terms), lock(&common.given));
            let next = Terms::new(terms.revision.saturating_add(1), rates);
            // Every key is told of one change, which takes one revision. So is a key that only
            // loses its own rates, which changes nothing for the others.
            if *given != next.rates && terms.rates != next.rates {
                terms.clone_from(&next);
                common.is_unannounced.store(true, Relaxed);
            }
            *given = next.rates;
            terms.clone()
        };
        self.0.update(now, |state| {
            state.has_own_rates = false;
            state.set_rates(now, rates, &terms);
        });
    }

    fn set_own_rates(&mut self, now: Duration, rates: &[Rate]) {
        self.0.update(now, |state| {
            state.has_own_rates = true;
            state.set_rates(now, rates, &Terms::new(0, rates));
        });
    }

    fn pause(&mut self, until: Duration) {
        self.0.update(self.0.origin.elapsed(), |state| state.pause(until));
    }

    fn is_idle(&mut self, now: Duration) -> bool {
        lock(&self.0.locked).state.is_idle(now)
    }

    fn promise(&mut self, now: Duration) {
        lock(&self.0.locked).state.promise(now);
    }

    fn expect(&mut self, now: Duration, until: Duration) {
        self.0.update(now, |state| state.expect(now, until));
    }

    fn observe(&mut self, now: Duration, waiting: Demand) {
        self.0.update(now, |state| state.observe(now, waiting));
    }
}
