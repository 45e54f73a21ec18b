//! The shell around a schedule.

use std::{mem, num::NonZeroU64, time::Duration};

use super::{
    pacer::Pacer, schedule::Schedule, settings::Settings, shadow::Shadow, source,
    telemetry::Metrics,
};
use crate::admission::{
    Demand, Forecast, Kind, Limit, NextSlot, Observation, Policy, QueueLimits, Request, Rules,
    Setup,
};

enum Slots {
    /// Inline, since it is all that most keys ever hold.
    Own(Pacer),
    Sourced {
        schedule: Box<dyn Schedule>,
        paused_until: Duration,
    },
    /// The real slots are set aside while the layer only observes.
    Observed(Box<(Shadow, Slots)>),
}

impl Slots {
    fn schedule(&mut self) -> &mut dyn Schedule {
        match self {
            Self::Own(pacer) => pacer,
            Self::Sourced { schedule, .. } => schedule.as_mut(),
            Self::Observed(both) => &mut both.0.pacer,
        }
    }

    /// Moves the slots out, for the caller to put others in their place.
    fn take(&mut self) -> Self {
        mem::replace(self, Self::Own(Pacer::unchecked(&[], Duration::ZERO)))
    }
}

pub(crate) struct RatePolicy {
    slots: Slots,
    /// Charges are numbered, to tell whether one is still the latest.
    next_number: NonZeroU64,
}

/// One request's charge.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receipt {
    pub(super) cost: u64,
    number: NonZeroU64,
}

impl Receipt {
    /// That of a request which was not charged.
    pub(super) const EXEMPT: Self = Self { cost: 0, number: NonZeroU64::MAX };

    pub(super) fn is_exempt(self) -> bool {
        self.number == Self::EXEMPT.number
    }
}

impl RatePolicy {
    pub(super) fn schedule(&mut self) -> &mut dyn Schedule {
        self.slots.schedule()
    }

    pub(super) fn paused_until(&self) -> Duration {
        match &self.slots {
            Slots::Own(pacer) => pacer.paused_until(),
            Slots::Sourced { paused_until, .. } => *paused_until,
            Slots::Observed(both) => both.0.pacer.paused_until(),
        }
    }

    /// Gives back what is left of the slot of a request that was never sent. Once another request
    /// has left, nothing is: a refund would only bring the next one too close to that.
    pub(super) fn refund(&mut self, now: Duration, receipt: Receipt) {
        if receipt.number.checked_add(1) == Some(self.next_number) {
            self.schedule().refund(now, receipt.cost);
        }
    }
}

impl Policy for RatePolicy {
    const KIND: Kind = Kind::Rate;

    type Receipt = Receipt;

    #[inline(always)]
    fn next_slot(&mut self, now: Duration, ahead: Demand) -> NextSlot {
        match &mut self.slots {
            Slots::Own(pacer) => pacer.next_slot(now, ahead),
            Slots::Sourced { schedule, .. } => match schedule.next_slot(now, ahead) {
                // A source that names a time in the past must not make the timer spin.
                NextSlot::At(time) => NextSlot::at(time, now),
                slot => slot,
            },
            Slots::Observed(both) => both.0.pacer.next_slot(now, ahead),
        }
    }

    #[inline(always)]
    fn charge(&mut self, now: Duration, cost: u64, _waiting: usize) -> Receipt {
        match &mut self.slots {
            Slots::Own(pacer) => pacer.charge(now, cost),
            Slots::Sourced { schedule, .. } => schedule.charge(now, cost),
            Slots::Observed(_) => {}
        }
        let number = self.next_number;
        self.next_number = number.saturating_add(1);
        Receipt { cost, number }
    }

    fn is_idle(&mut self, now: Duration) -> bool {
        self.schedule().is_idle(now)
    }

    fn hold_until(&mut self, time: Duration) {
        if let Slots::Sourced { paused_until, .. } = &mut self.slots {
            *paused_until = time.max(*paused_until);
        }
        self.schedule().pause(time);
    }

    fn on_reserve(&mut self, now: Duration) {
        self.schedule().promise(now);
    }

    fn on_waiting(&mut self, now: Duration, waiting: Demand) {
        self.schedule().observe(now, waiting);
    }
}

impl Limit for RatePolicy {
    type Settings = Settings;
    type Metrics = Metrics;

    fn new(settings: &Settings, setup: Setup<'_, Metrics>) -> Self {
        let (rates, allowance) = (&settings.rates, settings.allowance);
        let slots = match &settings.source {
            None => Slots::Own(Pacer::unchecked(rates, allowance)),
            Some(source) => {
                let (origin, waker) = (setup.clock.instant_of(Duration::ZERO), (setup.new_waker)());
                let setup = source::Setup { key: setup.key, rates, allowance, origin, waker };
                Slots::Sourced { schedule: source.open(setup), paused_until: Duration::ZERO }
            }
        };
        Self { slots, next_number: NonZeroU64::MIN }
    }

    fn queue_limits(settings: &Settings) -> Option<QueueLimits> {
        settings.queue_limits()
    }

    fn max_cost(settings: &Settings) -> u64 {
        settings.max_cost()
    }

    fn reconfigure(&mut self, now: Duration, old: &Settings, new: &Settings) {
        if old.rates != new.rates {
            self.schedule().set_rates(now, &new.rates);
            if let Slots::Observed(both) = &mut self.slots {
                both.1.schedule().set_rates(now, &new.rates);
            }
        }
    }

    fn start_observing(&mut self, settings: &Settings) {
        let mut pacer = Pacer::unchecked(&settings.rates, settings.allowance);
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
