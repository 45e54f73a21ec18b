//! The shell around a schedule, and the settings that it is made from.

use std::{sync::Arc, time::Duration};

use super::{
    Rate,
    source::{Pacer, Schedule, Setup, SlotSource, validate_rates},
    telemetry::Telemetry,
};
use crate::{
    InvalidSetting,
    clock::Clock,
    error::require,
    wait::{
        Demand, Door, Gate, Limiter, Line, LineMetrics, NextSlot, Observer, QueueLimits, Scope,
    },
};

/// The wait timeout when neither it nor the capacity is set, unless the period is longer.
const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(10);

/// The settings that a handle can change.
#[derive(Clone, Debug, Default)]
pub(crate) struct Shape {
    pub(crate) rates: Vec<Rate>,
    pub(crate) capacity: Option<usize>,
    pub(crate) max_wait: Option<Duration>,
    pub(super) has_costs: bool,
    pub(super) backpressure: bool,
}

impl Shape {
    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        validate_rates(&self.rates)?;
        let unset = "unset in back-pressure mode, which refuses nothing";
        if let Some(capacity) = self.capacity {
            require(!self.backpressure, "capacity", capacity, unset)?;
            require(capacity >= 1, "capacity", capacity, "at least 1")?;
        }
        self.max_wait.map_or(Ok(()), |wait| require(!self.backpressure, "max_wait", wait, unset))
    }

    /// The capacity and the wait timeout, each derived from the other if it is not set.
    fn queue_limits(&self) -> Option<QueueLimits> {
        let rates = || self.rates.iter().copied();
        let longest_wait = |rate: Rate| match self.capacity {
            None => rate.period().max(DEFAULT_MAX_WAIT),
            // A request may cost as much as a whole period's quota.
            Some(places) if self.has_costs && !rate.counts_requests() => {
                Rate::new(1, rate.period()).time_for(places)
            }
            Some(places) => rate.time_for(places),
        };
        let max_wait = self.max_wait.or_else(|| rates().map(longest_wait).max())?;
        let capacity =
            self.capacity.or_else(|| rates().map(|rate| rate.units_in(max_wait)).min())?;
        (!self.backpressure).then_some(QueueLimits { capacity: capacity.max(1), max_wait })
    }

    fn max_cost(&self) -> u64 {
        let by_cost = self.rates.iter().filter(|rate| !rate.counts_requests());
        by_cost.map(|rate| rate.quota()).min().unwrap_or(u64::MAX)
    }
}

#[derive(Clone)]
pub(crate) struct Blueprint {
    pub(super) clock: Clock,
    pub(super) shape: Shape,
    pub(super) source: Option<Arc<dyn SlotSource>>,
    pub(super) allowance: Duration,
    pub(super) grace: Duration,
    pub(super) max_pause: Duration,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) label_keys: bool,
}

pub(crate) struct Shared {
    telemetry: Arc<Telemetry>,
    /// Zero if responses can't pause the bucket.
    max_pause: Duration,
}

impl Observer for Shared {
    #[inline]
    fn line_metrics(&self) -> &LineMetrics {
        &self.telemetry.metrics().line
    }
}

enum Slots {
    /// Only these can be spent with no look at the clock: another source's may expire.
    Own(Pacer),
    Sourced(Box<dyn Schedule>),
}

pub(crate) struct BucketGate {
    slots: Slots,
    pub(super) paused_until: Duration,
    max_cost: u64,
    pub(super) rates: Vec<Rate>,
}

impl BucketGate {
    #[inline]
    pub(super) fn schedule(&mut self) -> &mut dyn Schedule {
        match &mut self.slots {
            Slots::Own(pacer) => pacer,
            Slots::Sourced(schedule) => schedule.as_mut(),
        }
    }
}

impl Limiter<BucketGate> {
    /// Honours a delay that the backend asked for.
    pub(super) fn pause(&self, asked: Duration) {
        let delay = asked.min(self.shared.max_pause);
        let began = self.update(|line| {
            let now = line.now();
            let was_running = line.gate.paused_until <= now;
            line.gate.paused_until = line.gate.paused_until.max(now + delay);
            line.gate.schedule().pause(now + delay);
            was_running
        });
        if began && !delay.is_zero() {
            self.shared.telemetry.paused(delay);
        }
    }
}

impl Gate for BucketGate {
    const STRICT_ORDER: bool = true;
    const LIMITS_RATE: bool = true;

    type Shared = Shared;
    /// The limiter to pause, if responses can do that.
    type Pass = Option<Arc<Limiter<Self>>>;
    type Blueprint = Blueprint;

    fn build(blueprint: &Blueprint, scope: Scope<'_>) -> Arc<Limiter<Self>> {
        let Blueprint { clock, ref shape, allowance, grace, max_pause, .. } = *blueprint;
        let key = scope.key();
        let telemetry = match key.filter(|_| blueprint.label_keys) {
            Some(key) => Arc::new(Telemetry::new(blueprint.telemetry.identity.with("key", key))),
            None => blueprint.telemetry.clone(),
        };
        let origin = clock.instant_of(Duration::ZERO);
        Limiter::new(clock, shape.queue_limits(), grace, Shared { telemetry, max_pause }, |waker| {
            let setup = Setup { key, rates: &shape.rates, allowance, origin, waker };
            Self {
                slots: match &blueprint.source {
                    None => Slots::Own(setup.pacer()),
                    Some(source) => Slots::Sourced(source.open(setup)),
                },
                paused_until: Duration::ZERO,
                max_cost: shape.max_cost(),
                rates: shape.rates.clone(),
            }
        })
    }

    fn reconfigure(line: &mut Line<Self>, Blueprint { shape, .. }: &Blueprint) {
        line.set_limits(shape.queue_limits());
        if line.gate.rates != shape.rates {
            let now = line.now();
            line.gate.schedule().set_rates(now, &shape.rates);
            line.gate.max_cost = shape.max_cost();
            line.gate.rates.clone_from(&shape.rates);
        }
    }

    #[inline]
    fn next_slot(&mut self, now: Duration, ahead: Demand, _: &Door) -> NextSlot {
        match self.schedule().next_slot(now, ahead) {
            // A source that names a time in the past must not make the timer spin.
            NextSlot::At(time) => NextSlot::at(time, now),
            slot => slot,
        }
    }

    #[inline]
    fn admit(&mut self, now: Duration, cost: u64, _: &Door) {
        self.schedule().charge(now, cost);
    }

    #[inline]
    fn pass(limiter: &Arc<Limiter<Self>>) -> Self::Pass {
        (!limiter.shared.max_pause.is_zero()).then(|| limiter.clone())
    }

    fn is_at_rest(&mut self, now: Duration) -> bool {
        self.schedule().is_idle(now)
    }

    #[inline]
    fn express_limit(&self, now: Duration) -> usize {
        match &self.slots {
            Slots::Own(pacer) => pacer.spare(now),
            Slots::Sourced(_) => 0,
        }
    }

    fn charge_express(&mut self, now: Duration, count: usize) {
        if let Slots::Own(pacer) = &mut self.slots {
            pacer.charge_spare(now, count);
        }
    }

    fn promise(&mut self, now: Duration) {
        self.schedule().promise(now);
    }

    #[inline]
    fn max_cost(&self) -> u64 {
        self.max_cost
    }

    /// The latest release holds its place until its slot ends.
    fn places_taken(&mut self, now: Duration, waiting: usize, _offered: usize) -> usize {
        waiting + usize::from(self.schedule().next_slot(now, Demand::NONE).time().is_some())
    }

    fn observe(&mut self, now: Duration, waiting: Demand) {
        self.schedule().observe(now, waiting);
    }
}
