//! What a track keeps under its lock, and the guard that holds the caps.

use std::{sync::Arc, time::Duration};

use super::{
    Plan, change::Change, health::Watch, progress::Progress, router::Context, steering::Steering,
    store::Link, telemetry::Reported,
};
use crate::clock::Stamp;

pub(super) struct State {
    pub(super) steering: Steering,
    pub(super) progress: Progress,
    pub(super) plan: Arc<Plan>,
    /// The wall time at `build()`, as this warm-up reckons it.
    pub(super) origin: Duration,
    /// Its tie to a store. With none, `progress` is the only copy.
    pub(super) link: Option<Box<Link>>,
    pub(super) shut_down: bool,
    pub(super) watch: Watch,
    pub(super) reported: Reported,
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
}

impl State {
    /// Whether the progress is real, not a stand-in until the store answers, and may be acted on.
    #[inline]
    pub(super) fn is_live(&self) -> bool {
        !self.shut_down && self.link.as_ref().is_none_or(|link| link.is_loaded())
    }

    /// In a fleet, the plan has ended only when the store says so: another process may have held it.
    #[inline]
    pub(super) fn is_uncapped(&self) -> bool {
        self.progress.windows.is_empty()
            && self.link.as_ref().is_none_or(|link| link.may_be_uncapped())
    }

    #[inline]
    pub(super) fn unspent(&self) -> u64 {
        self.link.as_ref().map_or(0, |link| link.unspent())
    }

    pub(super) fn probability(&self) -> f64 {
        let has_room = self.progress.remaining() > 0 || self.unspent() > 0;
        let may_send = self.is_live() && !self.progress.is_stopped() && has_room;
        if may_send { self.steering.probability } else { 0.0 }
    }

    pub(super) fn catch_up(&mut self, now: Duration, context: &Context) {
        let now = self.origin + now;
        let any_arrived = self.steering.has_arrivals();
        let units = self.steering.measure(&self.progress, now);
        if any_arrived {
            self.apply(Change::Arrived(units), context);
        }
        self.progress.advance_to(now, &self.plan);
        if let Some(refund) = self.link.as_mut().and_then(|link| link.pass_time(now)) {
            self.apply(refund, context);
        }
    }

    #[inline(always)]
    pub(super) fn apply(&mut self, change: Change, context: &Context) {
        let was_met = self.progress.met;
        self.progress.apply(change, &self.plan, &context.health);
        if let Some(link) = &mut self.link {
            link.record(self.progress.now, change, self.progress.met && !was_met);
        }
    }

    /// Gives back the quota in hand, which was granted under conditions that no longer hold.
    pub(super) fn return_lease(&mut self, context: &Context) {
        if let Some(refund) = self.link.as_mut().and_then(|link| link.give_up_lease()) {
            self.apply(refund, context);
        }
    }

    pub(super) fn replace_plan(&mut self, plan: Arc<Plan>, context: &Context) {
        self.return_lease(context);
        self.progress.adopt(&plan, self.plan.stages().len());
        self.plan = plan;
        if let Some(link) = &mut self.link {
            link.want_sync();
        }
    }

    #[inline(always)]
    pub(super) fn try_charge(
        &mut self,
        cost: u64,
        won: bool,
        now: Duration,
        context: &Context,
    ) -> Option<Charge> {
        let is_owed = self.link.as_ref().is_some_and(|link| link.is_owed());
        if !(won || is_owed) || !self.is_live() || self.progress.is_stopped() {
            return None;
        }
        let is_probe = self.progress.rest.is_some();
        if is_probe && now < self.watch.next_probe_at {
            return None;
        }
        let (on_pace, is_uncapped) = (self.steering.is_on_pace(&self.progress), self.is_uncapped());
        let at = match &mut self.link {
            _ if is_uncapped => self.progress.started_at,
            Some(link) => link.spend(cost, won, on_pace, &self.progress, &self.steering)?,
            None if on_pace && cost <= self.progress.remaining() => {
                self.progress.charge(cost);
                self.progress.now
            }
            None => return None,
        };
        if is_probe {
            self.watch.start_probe(now, &context.health);
        }
        self.reported.sent(&self.progress, self.unspent());
        let purpose = if is_probe { Purpose::Probe } else { Purpose::Traffic };
        Some(Charge { units: cost, at: Stamp::of(at), routed_at: Stamp::of(now), purpose })
    }

    /// The change of health, if any, that an outcome brings about.
    #[inline(always)]
    pub(super) fn judge_health(
        &mut self,
        was_probe: bool,
        failed: Option<bool>,
        context: &Context,
    ) -> Option<Change> {
        if was_probe {
            self.watch.next_probe_at = Duration::ZERO;
        }
        let change = match (self.progress.rest.is_some(), was_probe, failed?) {
            (false, _, failed) => {
                self.watch.note(failed, &context.health).then_some(Change::Failing)
            }
            (true, true, true) => Some(Change::Failing),
            (true, true, false) => self.watch.note_good_probe().then_some(Change::Recovered),
            // It was sent before the rest began, which it has no more to say about.
            (true, false, _) => None,
        }?;
        self.watch = Watch::default();
        Some(change)
    }
}
