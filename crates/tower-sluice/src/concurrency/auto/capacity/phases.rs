//! What each phase does with a reading.

use std::mem;

use super::{
    BACKLOG_SLOPE, Capacity, MARGIN, Phase, ROUGH, TARGET_SLOPE,
    recheck::{Recheck, Verdict},
};
use crate::concurrency::{
    Reason,
    auto::{
        estimate::Estimate,
        reading::{ALIKE, Reading},
        wave::Wave,
    },
};

/// While demand is met, the limit is at least this many times the most in flight.
const HEADROOM: f64 = 2.0;
/// Doubling ends once requests are surely this much slower, as a logarithm.
const SLOWER: f64 = 0.2;
/// That takes this many requests in all, and a base with no more than this variance.
const MIN_REQUESTS: f64 = 20.0;
const MAX_BASE_VARIANCE: f64 = 0.2;
/// A base with less variance than this is not pooled with slower readings, which may have a queue.
const PRECISE_BASE: f64 = 0.03;
/// A reading replaces the base if it is faster by this many standard errors. It may only be lucky.
const SPED_UP: f64 = 4.0;

/// If no more are in flight after this many rounds, the longer duration is the usual one.
const WATCHED_ROUNDS: u32 = 2;
/// The first cut of a test is to this share, and has helped if it shows this slope.
const TEST_CUT: f64 = 0.6;
const HELPS: f64 = 0.4;
/// A queue gives a slope of 1. One that is surely above this has some other cause.
const STEEPEST: f64 = 1.5;

/// Each reading moves the usual duration this much of the way toward a faster one.
const FORGETTING: f64 = 0.0025;

impl Capacity {
    pub(super) fn stay_open(&mut self, reading: Reading) {
        if let Some(usual) = &mut self.usual {
            if usual.variance > ROUGH {
                *usual = usual.pooled(reading);
            }
            // It only falls. If it rose, so could a queue, unnoticed.
            let fall = FORGETTING * (1.0 - reading.time / usual.duration()).max(0.0);
            (usual.time, usual.rtt) = (usual.time * (1.0 - fall), usual.rtt * (1.0 - fall));
            usual.in_flight += (reading.in_flight - usual.in_flight) / 32.0;
        }
        self.open(reading);
    }

    pub(super) fn rise(&mut self, base: Option<Reading>, reading: Reading) {
        let Some(base) = base else { return self.double_if_needed(reading, reading) };
        let is_same_kind = base.includes_bodies == reading.includes_bodies;
        let base = base.revised_by(&reading);
        let rise = base.rise_to(&reading);
        // The base has borrowed this reading's time for bodies, which may have a queue in it. Kept,
        // it would pass that queue off as the time at a lower load.
        if !is_same_kind && rise.value < SLOWER {
            return self.double_if_needed(reading, reading);
        }
        let has_enough = base.requests + reading.requests >= MIN_REQUESTS;
        let is_sound = has_enough && base.variance < MAX_BASE_VARIANCE;
        // A backlog goes on while throughput grows. Other demand leaves that question to the wave.
        let is_behind = self.backlog.is_piling_up() && self.lateness(&reading) == 0.0;
        let worthwhile = BACKLOG_SLOPE * base.growth_to(&reading).max(0.5);
        let bar = if is_behind { worthwhile } else { SLOWER };
        // In a lull, one slow request among a few would otherwise pass for a queue.
        let is_level = reading.is_level() && reading.in_flight >= base.in_flight;
        let is_full = reading.is_held() || (self.is_starting() && !is_behind && is_level);
        let is_typically_slower =
            rise.value > SLOWER && base.geometric_rtt.is_surely_below(&reading.geometric_rtt);
        let is_slower = (is_sound && base.is_surely_faster(&reading, bar))
            || (is_typically_slower && !is_behind);

        if is_full && is_slower {
            self.evidence = base.evidence_with(&reading);
            let unqueued = reading.without_queue(&base);
            if is_behind && self.backlog.is_draining() {
                return self.hold(self.limit, reading);
            } else if !is_behind && (ALIKE * base.in_flight <= unqueued || base.in_flight < 1.5) {
                return self.hold(MARGIN * unqueued, base);
            }
            // The base may have had a queue too, so a test must find the bottom.
            let undo = if self.is_starting() && !is_behind {
                MARGIN * unqueued.max(base.in_flight)
            } else {
                self.limit
            };
            return self.test(reading, undo);
        }
        // A slower reading joins the base only if the base is too rough to do without it.
        let apart = match () {
            _ if base.variance < PRECISE_BASE => 0.0,
            _ if !has_enough => rise.error.min(2.0 * SLOWER),
            _ if is_sound => rise.error,
            _ => f64::INFINITY,
        };
        let (earlier, latest) = (base.geometric_rtt, reading.geometric_rtt);
        let geometric_rtt = match earlier.rise_to(&latest).filter(|_| !is_behind) {
            Some(rise) if rise.at_least(1.0) > 0.0 && !earlier.is_scant() => earlier,
            Some(rise) if rise.at_least(-SPED_UP) >= 0.0 => earlier.pooled(latest),
            _ => latest,
        };
        let base = if (is_behind && rise.value < worthwhile) || rise.at_least(-SPED_UP) < 0.0 {
            reading
        } else if rise.value > apart {
            base
        } else {
            base.pooled(reading)
        };
        self.double_if_needed(Reading { geometric_rtt, ..base }, reading);
    }

    fn double_if_needed(&mut self, base: Reading, reading: Reading) {
        if reading.held_share > 0.0 && reading.peak < self.max {
            let limit = self.limit.max(2.0 * reading.peak.min(self.limit));
            self.enter(Phase::Rising { base: Some(base) }, limit, Reason::Growth);
        } else if self.is_far_slower(&reading) {
            self.watch(MARGIN * ALIKE * reading.peak);
        } else {
            self.usual.get_or_insert(if self.lateness(&reading) > 0.0 { base } else { reading });
            self.open(reading);
        }
    }

    pub(super) fn go_on_watching(&mut self, rounds: u32, first: Reading, reading: Reading) {
        if !self.is_far_slower(&reading) {
            self.usual =
                self.usual.map(|it| if it.variance > ROUGH { it.pooled(reading) } else { it });
            return self.resume(self.limit, reading);
        }
        let is_hurting = self.has_lost_throughput(&reading) || self.lateness(&reading) > 0.0;
        if is_hurting && reading.in_flight > self.min {
            self.test(reading, self.limit);
        } else if rounds < WATCHED_ROUNDS || first.growth_to(&reading) > 0.1 {
            self.phase = Phase::Watching { rounds: rounds.saturating_add(1), first: Some(first) };
        } else {
            self.usual = Some(reading);
            self.open(reading);
        }
    }

    pub(super) fn fall(&mut self, from: Reading, undo: Option<f64>, reading: Reading) {
        let is_lower = reading.in_flight < 0.95 * from.in_flight;
        let slope = if is_lower { from.slope_to(&reading) } else { Estimate::default() };
        let target = self.target_slope(&reading);
        if slope.at_least(1.0) > STEEPEST && target != BACKLOG_SLOPE && reading.is_held() {
            // The backend sped up by itself just as we cut, so the wave must decide.
            self.excuse(&from);
            return self.hold(from.in_flight, from);
        }
        // A cut adds to a backlog, so there it needs firmer grounds.
        let has_helped = if target == BACKLOG_SLOPE {
            slope.at_least(1.0) > TARGET_SLOPE
        } else {
            slope.value >= HELPS.min(target)
        };
        if let Some(undo) = undo.filter(|_| !has_helped) {
            self.excuse(&from);
            self.usual = Some(from);
            self.has_moved = true;
            return self.resume(undo, from);
        }
        if !reading.is_held() {
            self.usual.get_or_insert(reading);
            self.limit = undo.unwrap_or(self.limit);
            return self.open(reading);
        }
        self.evidence = from.evidence_with(&reading).or(self.evidence);
        let is_still_queueing = slope.value > target.min(TARGET_SLOPE)
            && slope.at_least(-2.0) > target
            && slope.at_least(1.0) > 0.5;
        if is_still_queueing && self.limit > self.min {
            let share = self.usual.map_or(0.5, |it| MARGIN * it.duration() / reading.duration());
            let limit = share.clamp(0.25, 0.7) * self.limit;
            return self.enter(
                Phase::Falling { from: reading, undo: None },
                limit,
                Reason::Latency,
            );
        }
        // With a backlog, too low a limit does lasting harm, so doubt counts for a higher one.
        let doubt =
            if self.backlog.is_piling_up() { 2.0 * from.rise_to(&reading).error } else { 0.0 };
        let unqueued = from.without_queue(&reading).max(reading.in_flight) * doubt.exp();
        self.hold(MARGIN * unqueued.min(from.in_flight), from);
    }

    pub(super) fn steer(&mut self, reading: Reading) {
        match self.recheck.as_mut().map(|it| it.judge(reading)) {
            Some(Verdict::Lucky(base)) => return self.start_again(base),
            Some(Verdict::Stands) => self.recheck = None,
            Some(Verdict::TooEarly) | None => {}
        }
        let (target, inflation) = (self.target_slope(&reading), self.inflation.of_mean(&reading));
        let (Phase::Holding(wave), Some(usual)) = (&mut self.phase, &mut self.usual) else {
            return;
        };
        let compared = wave.steer(reading, target, inflation);
        self.evidence = compared.and_then(|[a, b]| a.evidence_with(&b)).or(self.evidence);
        *usual = Reading { requests: 7.0 * reading.requests, ..*usual }.pooled(reading);
        self.inflation.on_half(usual);
        if !reading.is_held() || wave.centre >= self.max {
            self.open(reading);
        } else if target == BACKLOG_SLOPE && wave.has_room() {
            self.enter(Phase::Rising { base: Some(reading) }, 2.0 * self.limit, Reason::Growth);
        }
    }
}

/// Moving between phases.
impl Capacity {
    pub(super) fn enter(&mut self, phase: Phase, limit: f64, reason: Reason) {
        (self.phase, self.limit, self.reason) = (phase, limit.round().max(1.0), reason);
        self.has_moved = true;
    }

    fn open(&mut self, reading: Reading) {
        (self.phase, self.evidence) = (Phase::Open, None);
        (self.limit, self.reason) = (self.limit.max(HEADROOM * reading.peak), Reason::Growth);
    }

    pub(super) fn watch(&mut self, limit: f64) {
        let limit = if self.wave().is_some() { limit } else { limit.min(self.limit) };
        self.is_newcomer = false;
        self.enter(Phase::Watching { rounds: 0, first: None }, limit, Reason::Probe);
    }

    /// Makes the first cut of a test.
    fn test(&mut self, from: Reading, undo: f64) {
        // An overload by arrivals can be many times too deep for one cut to show its bottom.
        let usual = self.usual.filter(|_| self.backlog.is_piling_up());
        let share = usual.map_or(TEST_CUT, |it| HEADROOM * it.duration() / from.duration());
        let limit = (share.clamp(TEST_CUT / 2.0, TEST_CUT) * from.in_flight).floor();
        self.enter(Phase::Falling { from, undo: Some(undo) }, limit, Reason::Probe);
    }

    fn hold(&mut self, centre: f64, usual: Reading) {
        // A backlog would grow all through a climb from below.
        let may_climb = mem::take(&mut self.is_newcomer) && !self.backlog.is_piling_up();
        let wave = if may_climb { Wave::below(centre) } else { Wave::around(centre) };
        self.recheck = may_climb.then(|| Recheck::of(usual));
        self.usual = Some(usual);
        self.inflation.on_new_wave(&usual);
        self.enter(Phase::Holding(wave), centre, Reason::Latency);
    }

    /// The grounds for the first wave were false, so the doubling goes on from a better `base`.
    fn start_again(&mut self, base: Reading) {
        (self.usual, self.evidence, self.recheck) = (None, None, None);
        self.inflation.start_over(None);
        self.enter(Phase::Rising { base: Some(base) }, 2.0 * self.limit, Reason::Growth);
    }

    /// A test has shown that load is not what made `slower` slow, so that rise is no inflation.
    fn excuse(&mut self, slower: &Reading) {
        self.inflation.excuse(self.usual.map_or(1.0, |it| slower.duration() / it.duration()));
    }

    /// Goes back to how things were before a false alarm.
    fn resume(&mut self, limit: f64, reading: Reading) {
        if reading.is_held() && self.evidence.is_some() {
            self.hold(limit, reading);
        } else {
            self.limit = limit.round().max(1.0);
            self.open(reading);
        }
    }
}
