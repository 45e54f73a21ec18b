//! The shell around an algorithm: it enforces the limit, and reports what the algorithm does.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use super::{
    Algorithm, Control, Reason,
    control::Bounds,
    settings::Settings,
    telemetry::{Metrics, Reported},
    timing::Timing,
};
use crate::{
    Cost, InvalidSetting, Outcome,
    admission::{
        ClockUse, Demand, Forecast, Kind, Limit, NextSlot, Observation, Policy, QueueLimits,
        Request, Rules, Setup,
    },
    clock::NEVER,
};

/// A spaced start that is late by less than this, as timers are, doesn't delay the next one.
const SPACING_ALLOWANCE: Duration = Duration::from_millis(2);

pub(crate) struct ConcurrencyPolicy {
    pub(super) in_flight: usize,
    pub(super) control: Control,
    algorithm: Box<dyn Algorithm>,
    /// In a stack only the head of the backlog is in our queue, but the algorithm must see it all.
    upstream_backlog: usize,
    /// When the latest spaced request was due.
    last_start: Duration,
    /// Timed requests before this one were started by an earlier algorithm.
    first_sequence: u64,
    observation: Option<Observation>,
    reported: Reported,
}

/// What the algorithm is told of a request after its start.
#[derive(Clone, Copy)]
pub(super) enum Event {
    FirstData,
    /// With no outcome, a request that has had a successful response is a success.
    Finish(Option<Outcome>),
    UntimedOverload(Option<Duration>),
}

impl ConcurrencyPolicy {
    /// With `frees_slot`, the request's slot is free afterwards, even if the algorithm panics.
    #[inline(always)]
    pub(super) fn report(
        &mut self,
        event: Event,
        timing: &Timing,
        frees_slot: bool,
        now: Duration,
        waiting: usize,
    ) {
        self.update_control(now, waiting, self.in_flight);
        if frees_slot {
            self.free_slot();
        }
        let Self { control, algorithm, reported, .. } = self;
        match event {
            _ if timing.is_timed() && timing.sequence < self.first_sequence => {}
            Event::FirstData => algorithm.on_first_data(&timing.sample(now, None), control),
            Event::Finish(outcome) => {
                let sample = timing.sample(now, outcome);
                reported.metrics().finished(&sample, control.in_flight.saturating_sub(1));
                algorithm.on_finish(&sample, control);
            }
            Event::UntimedOverload(delay) => algorithm.on_untimed_overload(delay, control),
        }
        reported.catch_up(control);
    }

    #[inline]
    pub(super) fn free_slot(&mut self) {
        self.in_flight -= 1;
        self.reported.metrics().in_flight_changed(-1.0);
    }

    #[inline(always)]
    fn update_control(&mut self, now: Duration, waiting: usize, in_flight: usize) {
        let in_flight = in_flight.saturating_sub(self.control.excused);
        (self.control.now, self.control.in_flight) = (now, in_flight);
        if waiting == 0 && in_flight < self.control.limit() {
            // With a slot to spare, whoever waits elsewhere is not waiting for us.
            self.upstream_backlog = 0;
        }
        self.control.waiting = waiting.max(self.upstream_backlog);
    }

    #[inline]
    fn is_paced(&self, now: Duration) -> bool {
        !self.control.spacing().is_zero() || self.control.paused_until > now
    }

    /// How many requests may be in flight.
    #[inline(always)]
    fn slots(&self) -> usize {
        (self.control.limit() + self.control.excused).min(self.control.max_limit())
    }

    fn restart(&mut self, settings: &Settings, limit: usize) {
        (self.algorithm, self.first_sequence) = (settings.new_algorithm(), self.control.started);
        self.control.restart(limit);
    }

    fn earliest_start(&self) -> Duration {
        (self.last_start + self.control.spacing()).max(self.control.paused_until)
    }

    #[inline(always)]
    fn start_timed(&mut self, now: Duration, waiting: usize) -> Timing {
        self.update_control(now, waiting, self.in_flight + 1);
        let Self { control, algorithm, reported, .. } = self;
        let timing = Timing::start(control);
        control.started += 1;
        reported.metrics().started(control.in_flight);
        algorithm.on_start(control);
        reported.catch_up(control);
        timing
    }
}

impl Policy for ConcurrencyPolicy {
    const KIND: Kind = Kind::Concurrency;

    type Receipt = Timing;

    #[inline(always)]
    fn next_slot(&mut self, now: Duration, ahead: Demand, _cost: Cost) -> NextSlot {
        if self.is_paced(now) {
            let count = u32::try_from(ahead.requests).unwrap_or(u32::MAX);
            let spaced_out = self.control.spacing().saturating_mul(count);
            let start = self.earliest_start().max(now).saturating_add(spaced_out);
            if start > now {
                return NextSlot::At(start);
            }
        }
        let has_room = (self.in_flight as u64 + ahead.requests) < self.slots() as u64;
        if has_room { NextSlot::Now } else { NextSlot::Unknown }
    }

    #[inline(always)]
    fn charge(&mut self, now: Duration, _cost: Cost, waiting: usize) -> Timing {
        let spacing = self.control.spacing();
        let due = (!spacing.is_zero()).then(|| self.last_start + spacing);
        self.last_start = due.filter(|&due| now <= due + SPACING_ALLOWANCE).unwrap_or(now);
        let timing = match self.control.skip.checked_sub(1) {
            Some(left) => {
                self.control.skip = left;
                Timing::UNTIMED
            }
            None => self.start_timed(now, waiting),
        };
        // Last, so that no slot is taken if the algorithm panics.
        self.in_flight += 1;
        self.reported.metrics().in_flight_changed(1.0);
        timing
    }

    fn is_idle(&mut self, now: Duration) -> bool {
        self.earliest_start() <= now
    }

    fn on_upstream_backlog(&mut self, count: usize) {
        self.upstream_backlog = count;
    }

    fn hold_until(&mut self, time: Duration) {
        self.control.paused_until = self.control.paused_until.max(time);
    }

    #[inline]
    fn clock_use(&self, last_seen: Duration) -> ClockUse {
        match self.control.skip {
            _ if self.is_paced(last_seen) || self.observation.is_some() => ClockUse::Always,
            0 => ClockUse::ToCharge,
            _ => ClockUse::Never,
        }
    }

    fn tick(&mut self, now: Duration, waiting: usize) -> Duration {
        if self.control.timer <= now {
            self.control.timer = NEVER;
            self.update_control(now, waiting, self.in_flight);
            // This may run in tokio's timer or in a drop, where a panic would strand the waiters.
            if catch_unwind(AssertUnwindSafe(|| self.algorithm.on_timer(&mut self.control)))
                .is_err()
            {
                tracing::error!("the algorithm panicked in `on_timer`");
            }
            self.reported.catch_up(&mut self.control);
        }
        // A timer that is set for now must not fire again before time has moved.
        self.control.timer.max(now + Duration::from_nanos(1))
    }
}

impl Limit for ConcurrencyPolicy {
    type Settings = Settings;
    type Override = Bounds;
    type Metrics = Metrics;

    fn new(settings: &Settings, setup: Setup<'_, Metrics>) -> Self {
        Self {
            in_flight: 0,
            upstream_backlog: 0,
            control: Control::new(settings.initial, settings.bounds, settings.wall_origin),
            algorithm: settings.new_algorithm(),
            last_start: Duration::ZERO,
            first_sequence: 0,
            observation: None,
            reported: Reported::new(setup.telemetry.clone()),
        }
    }

    fn with_override(settings: &Settings, bounds: &Bounds) -> Result<Settings, InvalidSetting> {
        let bounds = Bounds::new(bounds.min, bounds.max)?;
        Ok(Settings { bounds, is_override: true, ..settings.clone() })
    }

    fn queue_limits(settings: &Settings) -> Option<QueueLimits> {
        settings.given.queue
    }

    fn reconfigure(&mut self, _now: Duration, old: &Settings, new: &Settings) {
        self.control.bounds = new.bounds;
        // A fixed limit would never find its own way back from a key's bounds.
        let is_reset = !new.has_algorithm_of(old) || (old.is_override && old.bounds != new.bounds);
        let limit = if new.is_fixed && is_reset { new.initial } else { self.control.limit() };
        self.control.set_limit(limit, Reason::Bounds);
        if !new.has_algorithm_of(old) {
            self.restart(new, limit);
        }
        self.reported.catch_up(&mut self.control);
    }

    fn start_observing(&mut self, _settings: &Settings) {
        self.observation = Some(Observation::default());
    }

    /// The algorithm took its cuts to be obeyed, so what it concluded from them is void. A new one
    /// starts from the old limit, or from the initial one if that is higher.
    fn stop_observing(&mut self, _now: Duration, settings: &Settings) {
        self.observation = None;
        self.restart(settings, self.control.limit().max(settings.initial));
        self.reported.catch_up(&mut self.control);
    }

    /// Those in flight above the limit stand for those who would be waiting.
    fn observe(&mut self, now: Duration, request: Request, rules: &Rules) -> Forecast {
        let excess = self.in_flight.saturating_sub(self.slots());
        if self.next_slot(now, Demand::NONE, request.cost) != NextSlot::Now {
            self.tick(now, excess + 1);
        }
        let forecast = Forecast::new(
            now,
            self.next_slot(now, Demand::NONE, request.cost),
            excess,
            request,
            rules,
        );
        self.observation.get_or_insert_default().count(forecast);
        forecast
    }

    fn observation(&self) -> Option<Observation> {
        self.observation
    }
}
