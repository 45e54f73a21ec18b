//! The shell around a schedule.

use std::time::Duration;

use super::{
    Rate,
    brakes::Brakes,
    debt,
    follow::{Answered, Follower},
    pacer::Pacer,
    rate::validate_rates,
    receipt::Receipt,
    schedule::{Correction, Schedule},
    settings::Settings,
    shadow::Shadow,
    slots::Slots,
    source::{self, Feature},
    telemetry::Metrics,
};
use crate::{
    InvalidSetting,
    admission::{
        Demand, Forecast, Kind, Limit, MaxCost, NextSlot, Observation, Policy, QueueLimits,
        Request, Rules, Setup,
    },
    clock::LONGEST_SPAN,
    cost::{Cost, Unit},
    quota::Quota,
};

pub(crate) struct RatePolicy {
    slots: Slots,
    brakes: Option<Box<Brakes>>,
    /// Charges are numbered, to tell which is the latest.
    next_number: u64,
    /// The sum of their costs.
    charged: u64,
}

impl RatePolicy {
    /// When the pause that the backend asked for ends.
    pub(super) fn paused_until(&self) -> Duration {
        self.slots.paused_until()
    }

    /// When the pauses that were made by hand end.
    pub(super) fn held_until(&self) -> Duration {
        self.brakes.as_ref().map_or(Duration::ZERO, |brakes| brakes.held_until())
    }

    pub(super) fn hold_key_until(&mut self, time: Duration) {
        self.brakes.get_or_insert_default().key_held_until = time;
    }

    pub(super) fn quotas(&self) -> Vec<Quota> {
        self.brakes.iter().flat_map(|it| &it.follower).flat_map(Follower::quotas).collect()
    }

    /// Gives back what is left of the slot of a request that was never sent. Once another request
    /// has left, nothing is: a refund would only bring the next one too close to that.
    pub(super) fn refund(&mut self, now: Duration, receipt: Receipt, cost: Cost) {
        let is_latest = receipt.number() + 1 == self.next_number;
        if is_latest && receipt.is_in(self.slots.account()) {
            self.slots.schedule().refund(now, cost, receipt.charged_at());
        }
        if let Some(follower) = self.follower().filter(|_| !receipt.is_exempt()) {
            follower.take_back(receipt.number());
        }
    }

    /// The correction of a permit's charge, unless that was made to a schedule which is set aside.
    pub(super) fn correction(
        &self,
        receipt: Receipt,
        estimated: Cost,
        actual: Cost,
    ) -> Option<Correction> {
        let charged_at = Some(receipt.charged_at());
        receipt.is_in(self.slots.account()).then_some(Correction { estimated, actual, charged_at })
    }

    /// Returns the cost that was applied, which is lower if the debt would be too long.
    pub(super) fn correct(
        &mut self,
        now: Duration,
        mut correction: Correction,
        settings: &Settings,
    ) -> Cost {
        let Correction { estimated, actual, .. } = correction;
        if actual.input() > estimated.input() || actual.output() > estimated.output() {
            let next = self.slots.next_slot(now, Demand::NONE, Cost::ONE).time().unwrap_or(now);
            let owed = next.saturating_sub(now.max(self.paused_until()));
            let room = settings.max_debt().saturating_sub(owed);
            correction = debt::bounded(correction, room, settings.full_rates());
        }
        self.slots.schedule().correct(now, correction);
        correction.actual
    }

    pub(super) fn clear_debt(&mut self, now: Duration, settings: &Settings) {
        let owed = |rate: Rate| (rate.units_in(settings.max_debt()) as u64).max(rate.max_units());
        self.slots.clear_debt(now, settings.full_rates().map(owed).max().unwrap_or(0));
    }

    /// Takes in the quotas that the response to a request tells of.
    pub(super) fn follow(
        &mut self,
        now: Duration,
        receipt: Receipt,
        cost: Cost,
        quotas: impl Iterator<Item = Quota> + Clone,
        settings: &Settings,
    ) {
        let answered = Answered { number: receipt.number(), sent_at: receipt.charged_at(), cost };
        let burst_of = |unit: Unit| {
            let bursts = |own: bool| {
                settings.full_rates().filter(move |it| !own || it.unit() == unit).map(Rate::burst)
            };
            bursts(true).max().or_else(|| bursts(false).max()).unwrap_or(1)
        };
        let follower = &mut self.brakes.get_or_insert_default().follower;
        let follower = follower
            .get_or_insert_with(|| Follower::new(answered, self.next_number - 1, self.charged));
        let reset = quotas.clone().map(|quota| quota.reset).max().unwrap_or_default();
        let is_spent = quotas.clone().any(|quota| quota.remaining == 0);
        follower.report(now, answered, quotas, settings.patience_for(reset), burst_of);
        // Other processes that share the source haven't seen this response.
        let resumes_at = follower.next_slot(now, Demand::NONE, Cost::ONE);
        if is_spent && resumes_at > now && matches!(self.slots, Slots::Sourced { .. }) {
            self.hold_until(resumes_at.min(now + settings.patience_for(reset).min(LONGEST_SPAN)));
        }
    }

    #[inline(never)]
    fn next_braked_slot(&mut self, now: Duration, ahead: Demand, cost: Cost) -> NextSlot {
        let Self { slots, brakes, .. } = self;
        let schedule = |ahead| slots.next_slot(now, ahead, cost);
        brakes.get_or_insert_default().next_slot(now, ahead, cost, schedule)
    }

    #[inline(always)]
    fn follower(&mut self) -> Option<&mut Follower> {
        self.brakes.as_mut()?.follower.as_mut()
    }

    fn hold_bucket_until(&mut self, time: Duration, now: Duration) {
        if time > now || self.brakes.is_some() {
            self.brakes.get_or_insert_default().bucket_held_until = time;
        }
    }
}

impl Policy for RatePolicy {
    const KIND: Kind = Kind::Rate;

    type Receipt = Receipt;

    #[inline(always)]
    fn next_slot(&mut self, now: Duration, ahead: Demand, cost: Cost) -> NextSlot {
        match self.brakes {
            None => self.slots.next_slot(now, ahead, cost),
            Some(_) => self.next_braked_slot(now, ahead, cost),
        }
    }

    #[inline(always)]
    fn charge(&mut self, now: Duration, cost: Cost, _waiting: usize) -> Receipt {
        let account = self.slots.charge(now, cost);
        if let Some(follower) = self.follower() {
            follower.charge(now, cost);
        }
        self.next_number += 1;
        self.charged = self.charged.saturating_add(cost.total());
        Receipt::new(now, self.next_number - 1, account)
    }

    fn is_idle(&mut self, now: Duration) -> bool {
        self.slots.schedule().is_idle(now) && self.brakes.as_mut().is_none_or(|it| it.is_idle(now))
    }

    fn hold_until(&mut self, time: Duration) {
        self.slots.pause(time);
    }

    fn on_reserve(&mut self, now: Duration) {
        self.slots.schedule().promise(now);
    }

    #[inline]
    fn on_demand(&mut self, now: Duration, until: Duration) {
        if let Slots::Sourced { schedule, .. } = &mut self.slots {
            schedule.expect(now, until);
        }
    }

    fn on_waiting(&mut self, now: Duration, waiting: Demand) {
        self.slots.schedule().observe(now, waiting);
        if let Slots::Observed(both) = &mut self.slots {
            both.1.schedule().observe(now, Demand::NONE);
        }
    }
}

impl Limit for RatePolicy {
    type Settings = Settings;
    type Override = Vec<Rate>;
    type Metrics = Metrics;

    fn new(settings: &Settings, setup: Setup<'_, Metrics>) -> Self {
        let (rates, allowance) = (&settings.full_rates().collect::<Vec<_>>(), settings.allowance);
        let slots = match &settings.source {
            None => Slots::Own(Pacer::unchecked(rates, allowance)),
            Some(source) => {
                let (origin, waker) = (setup.clock.instant_of(Duration::ZERO), (setup.new_waker)());
                let setup = source::Setup {
                    key: setup.key,
                    rates,
                    has_own_rates: settings.has_own_rates,
                    allowance,
                    origin,
                    waker,
                };
                Slots::Sourced { schedule: source.open(setup), paused_until: Duration::ZERO }
            }
        };
        let mut policy = Self { slots, brakes: None, next_number: 1, charged: 0 };
        policy.hold_bucket_until(settings.held_until, setup.clock.now());
        policy
    }

    fn with_override(settings: &Settings, rates: &Vec<Rate>) -> Result<Settings, InvalidSetting> {
        settings.require_support(Feature::RatesPerKey, true)?;
        validate_rates(rates)?;
        // The bucket's burst may be more than a slow key could ever earn.
        let most = rates.iter().map(|rate| rate.units_in(LONGEST_SPAN) as u64).min();
        let burst = settings.burst.min(most);
        let settings =
            Settings { rates: rates.clone(), burst, has_own_rates: true, ..settings.clone() };
        settings.validate().map(|()| settings)
    }

    fn queue_limits(settings: &Settings) -> Option<QueueLimits> {
        settings.queue_limits()
    }

    fn max_cost(settings: &Settings) -> MaxCost {
        settings.max_cost()
    }

    fn reconfigure(&mut self, now: Duration, old: &Settings, new: &Settings) {
        self.hold_bucket_until(new.held_until, now);
        if old.full_rates().ne(new.full_rates()) || old.has_own_rates != new.has_own_rates {
            let rates: Vec<_> = new.full_rates().collect();
            let set_rates = |schedule: &mut dyn Schedule| match new.has_own_rates {
                true => schedule.set_own_rates(now, &rates),
                false => schedule.set_rates(now, &rates),
            };
            set_rates(self.slots.schedule());
            if let Slots::Observed(both) = &mut self.slots {
                set_rates(both.1.schedule());
            }
        }
    }

    fn inherit(&mut self, now: Duration, overflow: &mut Self) {
        if let (Slots::Own(pacer), Slots::Own(shared)) = (&mut self.slots, &overflow.slots) {
            pacer.inherit(shared);
        } else if let Some(time) = overflow.slots.next_slot(now, Demand::NONE, Cost::ONE).time() {
            self.hold_until(time);
        }
    }

    fn start_observing(&mut self, settings: &Settings) {
        let rates: Vec<_> = settings.full_rates().collect();
        let mut pacer = Pacer::unchecked(&rates, settings.allowance);
        pacer.pause(self.paused_until());
        self.slots = Slots::Observed(Box::new((Shadow::new(pacer), self.slots.take())));
    }

    fn stop_observing(&mut self, now: Duration, _settings: &Settings) {
        let paused_until = self.paused_until();
        self.slots = match self.slots.take() {
            Slots::Observed(both) => both.1,
            real => real,
        };
        if paused_until > now {
            self.hold_until(paused_until);
        }
    }

    fn observe(&mut self, now: Duration, request: Request, rules: &Rules) -> Forecast {
        let Slots::Observed(both) = &mut self.slots else { unreachable!("it is observing") };
        both.0.observe(now, request, rules)
    }

    fn observation(&self) -> Option<Observation> {
        let Slots::Observed(both) = &self.slots else { return None };
        Some(both.0.observation)
    }

    /// A fleet takes each change for news, so a late one could undo a newer one from elsewhere.
    fn may_reconfigure_late(settings: &Settings) -> bool {
        settings.source.is_none()
    }
}
