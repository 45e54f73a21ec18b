//! One warm-up as one process sees it: the model, and its lease. It is pure.
//!
//! Methods are handed `elapsed`, the time on the layer's clock. Adding `origin` gives the wall time,
//! which is what the model and a store go by.

use std::{mem, sync::Arc, time::Duration};

use fastrand::Rng;

use super::{
    lease::{Draft, LeaseState, Proposal, Toss},
    model::{Change, Observed, Plan, Progress, RecentOutcomes, Rules, Sampler, Steering},
};
use crate::clock::Stamp;

pub(super) struct State {
    pub(super) steering: Steering,
    pub(super) progress: Progress,
    pub(super) plan: Arc<Plan>,
    /// The wall time at `build()`, as this warm-up reckons it.
    pub(super) origin: Duration,
    /// With no store there is none, and `progress` is the only copy.
    pub(super) lease: Option<Box<LeaseState>>,
    pub(super) shut_down: bool,
    /// What the driver has yet to publish.
    pub(super) news: News,
    /// The layer above is paused, and no request has come through since.
    is_held_from_above: bool,
    recent: RecentOutcomes,
    /// Only if dedicated is judged against shared.
    sampler: Option<Box<Sampler>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum News {
    #[default]
    None,
    /// Only the count of what was sent has changed.
    Sent,
    Anything,
}

/// A request, as a warm-up sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    pub(super) cost: u64,
    /// A sticky user's place from 0 to 1, which takes the place of the coin.
    pub(super) fraction: Option<f64>,
    /// How many of the layer's requests it stands for. A pool's member sees only some of them.
    pub(super) weight: f64,
}

/// Quota that was charged for one request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    pub(super) units: u64,
    pub(super) at: Stamp,
    /// When the request was routed, on the layer's clock.
    pub(super) routed_at: Stamp,
    pub(super) purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)] // A charge travels in a future, and one made of whole words is moved faster.
pub(super) enum Purpose {
    Traffic,
    /// To find out whether a rested backend has recovered.
    Probe,
    /// It goes to shared, for nothing, and dedicated is compared with its outcome.
    Baseline,
}

/// What a request says about its backend's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Success,
    Failure,
    Neither,
}

impl State {
    pub(super) fn new(
        plan: Arc<Plan>,
        lease: Option<LeaseState>,
        rng: Rng,
        origin: Duration,
        elapsed: Duration,
    ) -> Self {
        Self {
            steering: Steering::new(rng, origin + elapsed),
            progress: Progress::new(&plan, origin + elapsed),
            plan,
            origin,
            lease: lease.map(Box::new),
            shut_down: false,
            news: News::None,
            is_held_from_above: false,
            recent: RecentOutcomes::default(),
            sampler: None,
        }
    }

    /// False before the store has loaded, when the progress is a stand-in, and after shutdown.
    #[inline]
    pub(super) fn is_live(&self) -> bool {
        !self.shut_down && self.lease.as_ref().is_none_or(|lease| lease.is_loaded())
    }

    /// Whether the plan has ended, and every request is to go dedicated.
    pub(super) fn is_warm(&self) -> bool {
        let is_well = !self.progress.is_stopped() && self.progress.rest.is_none();
        self.is_live() && is_well && !self.has_caps() && self.percent().is_none()
    }

    #[inline]
    pub(super) fn unspent(&self) -> u64 {
        self.lease.as_ref().map_or(0, |lease| lease.unspent())
    }

    pub(super) fn probability(&self) -> f64 {
        let has_room = self.progress.remaining() > 0 || self.unspent() > 0;
        let may_send = self.is_live() && !self.progress.is_stopped() && has_room;
        if may_send { self.steering.probability } else { 0.0 }
    }

    #[inline]
    fn has_caps(&self) -> bool {
        !self.progress.windows.is_empty()
            || self.lease.as_ref().is_some_and(|lease| lease.store_has_caps())
    }

    fn percent(&self) -> Option<f64> {
        let stored = self.lease.as_ref().and_then(|lease| lease.store_percent());
        self.progress.percent.into_iter().chain(stored).reduce(f64::min)
    }

    /// Brings the warm-up up to date, unless that was done within the controller's tick.
    #[inline(always)]
    pub(super) fn tick(&mut self, elapsed: Duration, rules: &Rules) {
        if self.origin + elapsed >= self.steering.next_tick {
            self.refresh(elapsed, rules);
        }
    }

    #[inline(never)]
    fn refresh(&mut self, elapsed: Duration, rules: &Rules) {
        self.update(elapsed, rules, |_| ());
    }

    /// Brings the warm-up up to date, changes it, and sets the probability anew.
    pub(super) fn update<R>(
        &mut self,
        elapsed: Duration,
        rules: &Rules,
        change: impl FnOnce(&mut Self) -> R,
    ) -> R {
        self.catch_up(self.origin + elapsed, rules);
        let result = change(self);
        self.steer(rules);
        result
    }

    /// Charges a request, if it is to go dedicated.
    #[inline(always)]
    pub(super) fn route(
        &mut self,
        offer: Offer,
        elapsed: Duration,
        rules: &Rules,
    ) -> Option<Charge> {
        self.tick(elapsed, rules);
        self.is_held_from_above = false;
        self.steering.note_arrival(offer.cost, &rules.controller);
        let toss = match (self.steering.toss(offer.fraction, offer.weight), offer.fraction) {
            (true, None) => Toss::Won,
            (true, Some(_)) => Toss::WonByUser,
            (false, _) if self.lease.as_ref().is_some_and(|lease| lease.is_owed()) => Toss::Lost,
            (false, _) => return None,
        };
        let is_probe = self.progress.rest.is_some();
        let is_too_soon = is_probe && elapsed < self.recent.next_probe_at;
        if !self.is_live() || self.progress.is_stopped() || is_too_soon {
            return None;
        }
        let has_caps = self.has_caps();
        let at = match &mut self.lease {
            // Charges with the same time are one entry in the journal.
            _ if !has_caps => self.progress.started_at,
            Some(lease) => lease.spend(offer.cost, toss, &self.progress, &self.steering)?,
            None if offer.cost <= self.progress.remaining()
                && self.steering.is_on_pace(&self.progress) =>
            {
                self.progress.charge(offer.cost);
                self.progress.now
            }
            None => return None,
        };
        if is_probe {
            self.recent.start_probe(elapsed, &rules.health);
        }
        self.news = self.news.max(News::Sent);
        let purpose = if is_probe { Purpose::Probe } else { Purpose::Traffic };
        Some(Charge {
            units: offer.cost,
            at: Stamp::of(at),
            routed_at: Stamp::of(elapsed),
            purpose,
        })
    }

    /// Takes back a charge whose request went to shared after all.
    pub(super) fn refund(&mut self, charge: Charge, rules: &Rules) {
        let (units, charged_at) = (charge.units, charge.at.time());
        if charge.purpose == Purpose::Probe {
            self.recent.next_probe_at = Duration::ZERO;
        }
        if !self.lease.as_mut().is_some_and(|lease| lease.put_back(units, charged_at)) {
            self.apply(Change::Refund { charged_at, units }, rules);
        }
        self.news = self.news.max(News::Sent);
    }

    /// Notes how a request to dedicated ended. Most need no time, so the clock is read on demand.
    #[inline(always)]
    pub(super) fn finish(
        &mut self,
        charge: Charge,
        verdict: Verdict,
        clock: impl Fn() -> Duration,
        rules: &Rules,
    ) {
        let (units, successes) = (charge.units, u64::from(verdict == Verdict::Success));
        let (charged_at, succeeded) = (charge.at.time(), units * successes);
        self.apply(Change::Sent { charged_at, units, succeeded, successes }, rules);
        // A request that was in flight when the layer was paused doesn't end the hold.
        if self.progress.dormant && !self.is_held_from_above {
            self.apply(Change::Dormant(false), rules);
        }
        let is_probe = charge.purpose == Purpose::Probe;
        if is_probe {
            self.recent.next_probe_at = Duration::ZERO;
        }
        let failed = verdict == Verdict::Failure;
        let change = match (self.progress.rest.is_some(), is_probe) {
            _ if verdict == Verdict::Neither => None,
            (false, _) => {
                if let Some(sampler) =
                    self.sampler.as_mut().filter(|_| failed && !self.recent.has_failures())
                {
                    sampler.start_run();
                }
                let is_excused =
                    || self.sampler.as_ref().is_some_and(|it| it.may_excuse_run(clock()));
                (self.recent.note(failed, &rules.health) && !is_excused())
                    .then_some(Change::Failing)
            }
            (true, true) if failed => {
                self.recent = RecentOutcomes::default();
                let is_excused =
                    self.sampler.as_ref().is_some_and(|it| it.may_excuse_probe(clock()));
                (!is_excused).then_some(Change::Failing)
            }
            (true, true) => self.recent.note_good_probe().then_some(Change::Recovered),
            // It was sent before the rest began, which it has no more to say about.
            (true, false) => None,
        };
        if let Some(change) = change {
            self.change_health(change, clock(), rules);
        }
    }

    #[cold]
    fn change_health(&mut self, change: Change, elapsed: Duration, rules: &Rules) {
        self.recent = RecentOutcomes::default();
        self.update(elapsed, rules, |state| state.apply(change, rules));
    }

    /// Notes an outcome on either backend, to compare them by.
    pub(super) fn observe(
        &mut self,
        purpose: Purpose,
        observed: Observed,
        elapsed: Duration,
        rules: &Rules,
    ) {
        let sampler = self.sampler.get_or_insert_default();
        match purpose {
            Purpose::Baseline => sampler.note_shared(observed, elapsed, &rules.health),
            Purpose::Traffic => sampler.note_dedicated(observed, &rules.health),
            Purpose::Probe => {}
        }
    }

    /// Applies an operator's change.
    pub(super) fn command(&mut self, change: Change, elapsed: Duration, rules: &Rules) {
        self.update(elapsed, rules, |state| {
            if !matches!(change, Change::Signal(..) | Change::Pause(false)) {
                state.return_lease(rules);
            }
            state.apply(change, rules);
        });
    }

    /// Holds the stage, because the layer or member that this warm-up belongs to is paused.
    pub(super) fn hold(&mut self, elapsed: Duration, rules: &Rules) {
        self.is_held_from_above = true;
        if !self.progress.dormant {
            self.command(Change::Dormant(true), elapsed, rules);
        }
    }

    pub(super) fn replace_plan(&mut self, plan: Arc<Plan>, rules: &Rules) {
        self.return_lease(rules);
        self.progress.adopt(&plan, self.plan.stages().len());
        self.plan = plan;
        self.want_sync();
    }

    pub(super) fn shut_down(&mut self, rules: &Rules) {
        self.shut_down = true;
        self.return_lease(rules);
    }

    /// Whether forgetting this state gives its key nothing that it doesn't have already.
    pub(super) fn prepare_for_eviction(&mut self, rules: &Rules) -> bool {
        self.return_lease(rules);
        let Self { progress, plan, lease, .. } = self;
        match lease {
            Some(lease) => lease.flush_for_eviction(),
            None => {
                let is_unused = progress.windows.iter().all(|window| window.counted() == 0);
                let is_well = !progress.is_stopped() && progress.rest.is_none();
                let has_earned = progress.met || progress.successes > 0;
                progress.stage == plan.first_stage && is_unused && is_well && !has_earned
            }
        }
    }

    /// Follows a pause or a rollback that an exchange has read, before that exchange is over.
    pub(super) fn learn_of_stop(&mut self, proposal: &Proposal, elapsed: Duration, rules: &Rules) {
        let Progress { paused, rolled_back, .. } = proposal.record.progress;
        let is_news =
            (paused && !self.progress.paused) || (rolled_back && !self.progress.rolled_back);
        if is_news && self.lease.as_ref().is_some_and(|lease| !lease.has_command()) {
            self.update(elapsed, rules, |state| {
                state.progress.paused |= paused;
                state.progress.rolled_back |= rolled_back;
            });
        }
    }

    /// Makes a proposal that the store has accepted this process's view.
    pub(super) fn commit(
        &mut self,
        draft: &Draft,
        proposal: Proposal,
        elapsed: Duration,
        rules: &Rules,
    ) {
        self.update(elapsed, rules, |state| {
            let Some(lease) = &mut state.lease else { return };
            state.origin = proposal.origin;
            let record = lease.commit(draft, proposal, state.progress.stage, elapsed, rules);
            let newest_plan = mem::replace(&mut state.plan, record.plan);
            (state.progress, state.steering.fleet_rate) = (record.progress, record.arrival_rate);
            // The plan was replaced during the exchange.
            if !Arc::ptr_eq(&newest_plan, &draft.own.plan) {
                state.replace_plan(newest_plan, rules);
            }
            if state.shut_down {
                state.return_lease(rules);
            }
            state.catch_up(state.origin + elapsed, rules);
        });
    }

    fn catch_up(&mut self, now: Duration, rules: &Rules) {
        let milestones = |it: &Progress| (it.percent, it.rest, it.is_doubtful());
        let before = milestones(&self.progress);
        let any_arrived = self.steering.has_arrivals();
        let units = self.steering.measure(&self.progress, now);
        if any_arrived {
            self.apply(Change::Arrived(units), rules);
        }
        if let Some(evidence) = self.sampler.as_mut().and_then(|it| it.take(now, &rules.health)) {
            self.apply(Change::Compared(evidence), rules);
        }
        // A percentage needs no lease, so nothing else would keep it from running ahead of a failing store.
        if self.progress.percent.is_some()
            && self.lease.as_ref().is_some_and(|it| it.error.is_some())
        {
            (self.progress.met, self.progress.successes) = (false, 0);
        }
        self.progress.advance_to(now, &self.plan);
        if let Some(refund) = self.lease.as_mut().and_then(|lease| lease.pass_time(now)) {
            self.apply(refund, rules);
        }
        if let Some(lease) = self.lease.as_mut().filter(|_| milestones(&self.progress) != before) {
            lease.note_milestone();
        }
    }

    fn steer(&mut self, rules: &Rules) {
        self.steering.steer(&self.progress, self.percent(), self.unspent(), &rules.controller);
        let lease_expires = self.lease.as_ref().map(|lease| lease.expires_at());
        // A stage with a percentage ends at any time, where others end with a window.
        let stage_ends =
            self.progress.percent.and_then(|_| self.progress.next_stage_at(&self.plan));
        let next_tick = &mut self.steering.next_tick;
        *next_tick = lease_expires.into_iter().chain(stage_ends).fold(*next_tick, Duration::min);
        self.news = News::Anything;
    }

    #[inline(always)]
    fn apply(&mut self, change: Change, rules: &Rules) {
        let was_met = self.progress.met;
        self.progress.apply(change, &self.plan, &rules.health);
        if let Some(lease) = &mut self.lease {
            lease.record(self.progress.now, change);
        }
        if self.progress.met && !was_met {
            self.want_sync();
            if self.progress.percent.is_some() {
                self.steering.next_tick = Duration::ZERO;
            }
        }
    }

    /// Gives back the quota in hand, which was granted under conditions that no longer hold.
    fn return_lease(&mut self, rules: &Rules) {
        if let Some(refund) = self.lease.as_mut().and_then(|lease| lease.give_up()) {
            self.apply(refund, rules);
        }
    }

    fn want_sync(&mut self) {
        if let Some(lease) = &mut self.lease {
            lease.want_sync();
        }
    }
}
