//! The shell around an algorithm: it enforces the limit, and reports what the algorithm does.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use super::{
    Algorithm, Control, Reason, Slot,
    control::Bounds,
    slot::Timing,
    telemetry::{Reported, Telemetry},
};
use crate::{
    InvalidSetting, Outcome,
    clock::{Clock, NEVER, Stamp},
    error::require,
    sync::{AtomicUsize, Ordering::Relaxed},
    wait::{
        Demand, Door, Gate, Limiter, Line, LineMetrics, MAX_LIMIT, NextSlot, Observer, QueueLimits,
        Scope,
    },
};

/// A spaced start that is late by less than this, as timers are, doesn't delay the next one.
const SPACING_ALLOWANCE: Duration = Duration::from_millis(2);

pub(super) type MakeAlgorithm = Arc<dyn Fn() -> Box<dyn Algorithm> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Blueprint {
    pub(super) clock: Clock,
    pub(super) wall_origin: Duration,
    pub(super) algorithm: MakeAlgorithm,
    pub(super) initial: usize,
    pub(super) bounds: Bounds,
    pub(super) queue: Option<QueueLimits>,
    pub(super) grace: Duration,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) label_keys: bool,
}

impl Bounds {
    pub(super) fn new(min: usize, max: usize) -> Result<Self, InvalidSetting> {
        let range = format_args!("from 1 to {MAX_LIMIT}");
        require((1..=MAX_LIMIT).contains(&max), "max_concurrency_limit", max, range)?;
        let range = format_args!("from 1 to the maximum, {max}");
        require((1..=max).contains(&min), "min_concurrency", min, range)?;
        Ok(Self { min, max })
    }
}

#[repr(C)] // Keeps `skip` next to the door, and the gap after it.
pub(crate) struct Shared {
    /// How many more requests go untimed.
    skip: AtomicUsize,
    /// Keeps what requests only read out of the cache line that they all write.
    _gap: [u8; 56],
    pub(super) telemetry: Arc<Telemetry>,
}

impl Shared {
    /// Racing threads may lose a decrement, which only moves a sample; that is cheaper than a CAS.
    #[inline]
    pub(super) fn take_skip(&self) -> bool {
        let left = self.skip.load(Relaxed).checked_sub(1);
        left.inspect(|&left| self.skip.store(left, Relaxed)).is_some()
    }
}

impl Observer for Shared {
    #[inline]
    fn line_metrics(&self) -> &LineMetrics {
        &self.telemetry.metrics().line
    }

    fn held_back(&self, now: Duration, waiting: usize) {
        self.telemetry.held_back(now, waiting);
    }
}

pub(crate) struct ConcurrencyGate {
    pub(super) control: Control,
    algorithm: Box<dyn Algorithm>,
    /// When the latest spaced request was due.
    last_start: Duration,
    reported: Reported,
}

impl ConcurrencyGate {
    #[inline]
    fn is_paced(&self, now: Duration) -> bool {
        !self.control.spacing().is_zero() || self.control.paused_until > now
    }

    fn earliest_start(&self) -> Duration {
        (self.last_start + self.control.spacing()).max(self.control.paused_until)
    }

    /// Brings the control up to date, runs the algorithm, and reports what that changed.
    fn consult<R>(
        &mut self,
        now: Duration,
        waiting: usize,
        door: &Door,
        ask: impl FnOnce(&mut dyn Algorithm, &mut Control) -> R,
    ) -> R {
        let Self { control, algorithm, reported, .. } = self;
        (control.now, control.waiting, control.in_flight) = (now, waiting, door.in_flight());
        let answer = ask(algorithm.as_mut(), control);
        reported.catch_up(control);
        answer
    }
}

impl Limiter<ConcurrencyGate> {
    /// Tells the algorithm of a start.
    #[cold]
    pub(super) fn start_timed(&self) -> Timing {
        self.consult(|algorithm, control| {
            let timing = Timing::start(control);
            control.started += 1;
            self.shared.telemetry.started(control.in_flight);
            algorithm.on_start(control);
            timing
        })
    }

    #[cold]
    pub(super) fn report_first_data(&self, timing: &mut Timing) {
        self.consult(|algorithm, control| {
            timing.first_data_at = Stamp::of(control.now);
            algorithm.on_first_data(&timing.sample(control.now, None), control);
        });
    }

    #[cold]
    pub(super) fn finish_timed(&self, timing: &Timing, outcome: Option<Outcome>) {
        self.consult(|algorithm, control| {
            let sample = timing.sample(control.now, outcome);
            self.shared.telemetry.finished(&sample, control.in_flight.saturating_sub(1));
            algorithm.on_finish(&sample, control);
        });
    }

    #[cold]
    pub(super) fn untimed_overload(&self, retry_after: Option<Duration>) {
        self.consult(|algorithm, control| algorithm.on_untimed_overload(retry_after, control));
    }

    #[inline]
    pub(super) fn free_place(&self) {
        if self.door.leave() {
            self.update(|_| ());
        }
        self.shared.telemetry.in_flight_changed(-1.0);
    }

    fn consult<R>(&self, ask: impl FnOnce(&mut dyn Algorithm, &mut Control) -> R) -> R {
        self.update(|line| {
            let (now, waiting) = (line.now(), line.waiting());
            let answer = line.gate.consult(now, waiting, &self.door, ask);
            if let Some(skip) = line.gate.control.skip.take() {
                self.shared.skip.store(skip, Relaxed);
            }
            answer
        })
    }
}

impl Gate for ConcurrencyGate {
    const STRICT_ORDER: bool = false;
    const LIMITS_RATE: bool = false;

    type Shared = Shared;
    type Pass = Slot;
    type Blueprint = Blueprint;

    fn build(blueprint: &Blueprint, scope: Scope<'_>) -> Arc<Limiter<Self>> {
        let telemetry = match scope.key().filter(|_| blueprint.label_keys) {
            Some(key) => Arc::new(Telemetry::new(blueprint.telemetry.identity.with("key", key))),
            None => blueprint.telemetry.clone(),
        };
        let control = Control::new(blueprint.initial, blueprint.bounds, blueprint.wall_origin);
        let gate = Self {
            reported: Reported::new(telemetry.clone()),
            control,
            algorithm: (blueprint.algorithm)(),
            last_start: Duration::ZERO,
        };
        let shared = Shared { telemetry, skip: AtomicUsize::new(0), _gap: [0; 56] };
        Limiter::new(blueprint.clock, blueprint.queue, blueprint.grace, shared, |_| gate)
    }

    fn reconfigure(line: &mut Line<Self>, blueprint: &Blueprint) {
        line.set_limits(blueprint.queue);
        let Self { control, reported, .. } = &mut line.gate;
        control.bounds = blueprint.bounds;
        control.set_limit(control.limit(), Reason::Bounds);
        reported.catch_up(control);
    }

    #[inline]
    fn next_slot(&mut self, now: Duration, ahead: Demand, door: &Door) -> NextSlot {
        if self.is_paced(now) {
            let spaced_out = self
                .control
                .spacing()
                .saturating_mul(u32::try_from(ahead.requests).unwrap_or(u32::MAX));
            let start = self.earliest_start().max(now).saturating_add(spaced_out);
            if start > now {
                return NextSlot::At(start);
            }
        }
        let has_room = (door.in_flight() as u64 + ahead.requests) < self.control.limit() as u64;
        if has_room { NextSlot::Now } else { NextSlot::Unknown }
    }

    fn tick(&mut self, now: Duration, waiting: usize, door: &Door) -> Duration {
        if self.control.timer <= now {
            self.control.timer = NEVER;
            // This may run in tokio's timer or in a drop, where a panic would strand the waiters.
            let on_timer = |algorithm: &mut dyn Algorithm, control: &mut Control| {
                catch_unwind(AssertUnwindSafe(|| algorithm.on_timer(control)))
            };
            if self.consult(now, waiting, door, on_timer).is_err() {
                tracing::error!("the algorithm panicked in `on_timer`");
            }
        }
        // A timer that is set for now must not fire again before time has moved.
        self.control.timer.max(now + Duration::from_nanos(1))
    }

    fn admit(&mut self, now: Duration, _cost: u64, door: &Door) {
        let due = self.last_start + self.control.spacing();
        self.last_start = if now <= due + SPACING_ALLOWANCE { due } else { now };
        door.enter();
    }

    #[inline]
    fn pass(limiter: &Arc<Limiter<Self>>) -> Slot {
        Slot::start(limiter.clone())
    }

    fn is_at_rest(&mut self, now: Duration) -> bool {
        self.earliest_start() <= now
    }

    fn express_limit(&self, now: Duration) -> usize {
        if self.is_paced(now) { 0 } else { self.control.limit() }
    }

    fn places_taken(&mut self, _now: Duration, waiting: usize, offered: usize) -> usize {
        waiting - offered
    }
}
