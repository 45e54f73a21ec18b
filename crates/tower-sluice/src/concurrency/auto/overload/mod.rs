//! The limit and the pace that failures call for.
//!
//! A backend refuses because too many requests are in flight, because they come too fast, or
//! because it is down. The first two get a ceiling, and the third a backoff.

mod silence;

use std::mem;

use super::{
    Seconds,
    backoff::{Backoff, FIRST_GAP},
    ceiling::{Ceiling, LONGEST_WINDOW, Meter, Start, Stretch},
    failures::{Failures, Run, Tally, Wariness},
    hold::{Account, Bound},
    moment::Moment,
    pauses::{self, Pauses},
    timeouts::Timeouts,
    trial::{Suspicion, Trial, Verdict},
};
use crate::concurrency::{Evidence, Reason, Sample};

/// A pace that was refused is cut to this share at most.
const CUT: f64 = 0.93;
/// A pace from a measured rate is this share of it.
const MARGIN: f64 = 0.97;
/// No pace is slower than this, in requests a second.
const MIN_RATE: f64 = 1.0 / 60.0;
/// Above this spacing, requests are so few that a single failure cuts the pace. At a higher pace,
/// that would let a few background errors bring it down step by step.
const SPARSE: Seconds = 0.5;
/// The mean number in flight at a success is of about this many successes.
const RECENT_SUCCESSES: f64 = 8.0;

#[derive(Clone, Debug, Default)]
pub(super) struct Overload {
    failures: Failures,
    timeouts: Timeouts,
    ceiling: Option<Ceiling>,
    backoff: Option<Backoff>,
    meter: Option<Meter>,
    account: Account,
    suspicion: Suspicion,
    /// While there is one, it sets the pace, and takes the results.
    trial: Option<Trial>,
    /// The first request that started after the latest cut. Earlier ones can't cause another.
    cut_at: u64,
    /// The mean number in flight as the latest successes started.
    served_in_flight: f64,
    /// The latest ceiling on requests in flight that lasted through its hold.
    proven_cap: Option<usize>,
    has_paced: bool,
    pauses: Pauses,
    last_silence: Seconds,
    /// The longest silence that was not chance. A rate limiter's window is at least that long.
    longest_window: Seconds,
    was_cancellation: bool,
    evidence: Option<Evidence>,
}

impl Overload {
    pub(super) fn is_active(&self) -> bool {
        self.ceiling.is_some() || self.backoff.is_some()
    }

    pub(super) fn has_trial(&self) -> bool {
        self.trial.is_some()
    }

    pub(super) fn limit(&self, now: Seconds) -> usize {
        let ceiling = self.ceiling.and_then(|it| it.limit(now)).unwrap_or(usize::MAX);
        self.backoff.map_or(ceiling, |it| it.limit().min(ceiling))
    }

    pub(super) fn spacing(&self, now: Seconds) -> Seconds {
        let rate = self.trial.map(|it| it.rate).or_else(|| self.rate(now));
        let paced = rate.map_or(0.0, f64::recip);
        self.backoff.map_or(paced, |it| it.gap.max(paced))
    }

    pub(super) fn grounds(&self) -> (Reason, Option<Evidence>) {
        let reason = match self.evidence {
            _ if self.was_cancellation => Reason::Cancellations,
            Some(Evidence::RateLimited { .. }) => Reason::RateLimit,
            _ => Reason::Overload,
        };
        (reason, self.evidence)
    }

    pub(super) fn make_room(&mut self, room: usize) {
        self.ceiling.iter_mut().for_each(|it| it.in_flight = it.in_flight.map(|cap| cap.max(room)));
        self.backoff.iter_mut().for_each(|backoff| backoff.make_room(room));
    }

    /// Takes the end of any request, before its outcome.
    pub(super) fn on_finish(&mut self, sample: &Sample, moment: &Moment) {
        self.backoff.iter_mut().for_each(|backoff| backoff.on_finish(sample.sequence, moment));
    }

    pub(super) fn on_pause(&mut self, now: Seconds, pause: Seconds) {
        let from = self.pauses.next_start(now);
        let added = self.pauses.add(now, pause);
        self.ceiling.iter_mut().for_each(|ceiling| ceiling.pause(from, added));
        self.trial.iter_mut().for_each(|trial| trial.pause(added));
    }

    pub(super) fn expire(&mut self, now: Seconds) {
        if self.silent_since().is_none() {
            self.ceiling.take_if(|it| it.has_expired(now));
        }
        if !self.is_active() {
            if self.evidence.take().is_some() {
                self.proven_cap = None;
                self.forget_pace();
            }
            if self.meter.take_if(|it| now - it.ended.time > LONGEST_WINDOW).is_some() {
                self.last_silence = 0.0;
            }
        }
    }

    pub(super) fn on_success(&mut self, sample: &Sample, moment: &Moment) {
        self.timeouts.on_success(sample.started_at.as_secs_f64(), moment.now);
        if self.trial.is_none() {
            self.account.credit.on_served();
        }
        if sample.sequence < self.cut_at || self.goes_to_trial(sample, false, moment) {
            return;
        }
        self.failures.on_success(self.wariness(moment.now));
        self.account.credit.on_success();
        if let Some(since) = self.silent_since() {
            self.end_silence(since, sample, moment);
        }
        self.served_in_flight +=
            (sample.in_flight as f64 - self.served_in_flight) / RECENT_SUCCESSES;
        self.meter.iter_mut().for_each(|meter| meter.has_success = true);
        self.ceiling.iter_mut().for_each(|ceiling| ceiling.successes += 1.0);
        self.backoff.iter_mut().for_each(|backoff| backoff.on_success(moment.duration));
        self.backoff.take_if(|it| it.is_over(moment));
    }

    /// Returns whether it took the failure for overload.
    pub(super) fn on_failure(&mut self, sample: &Sample, moment: &Moment) -> bool {
        let request = Start::of(sample);
        self.meter.iter_mut().for_each(|meter| meter.on_failure(request));
        self.account.unpaid += 1.0;
        if sample.sequence < self.cut_at {
            self.ceiling.iter_mut().for_each(|it| it.hold.prolong(it.rate));
            return false;
        }
        if self.goes_to_trial(sample, true, moment) {
            return false;
        }
        let wariness = self.wariness(moment.now);
        let others = sample.in_flight.saturating_sub(1);
        // This has no slack, or a background failure right at a cap would count, and lower it.
        let is_above_served = others as f64 >= self.served_in_flight;
        // Waiting for a second failure would cost a second pause.
        let is_costly = moment.pause > 0.0 && self.is_active();
        let judged = if is_costly { Wariness::Certain } else { wariness };
        let Some(run) = self.failures.on_failure(others, is_above_served, judged) else {
            return false;
        };
        self.cut_at = moment.next_sequence;
        // Under a ceiling, failures answer a test of it, however late they come.
        let is_expected = self.ceiling.is_some() || moment.pause > 0.0;
        if !is_expected && self.timeouts.excuses(request.time, moment.now, moment.duration) {
            return false;
        }
        self.was_cancellation = sample.outcome.is_none();
        self.timeouts.on_overload(run.others_in_flight, sample.rtt.as_secs_f64(), moment.duration);
        self.account.credit.on_overload(run.failures, moment.pause);
        if wariness != Wariness::Certain {
            self.account.unpaid = run.failures;
        }

        let time = request.time;
        let Some(meter) = &mut self.meter else {
            self.meter = Some(Meter::starting_at(request));
            self.account.credit = Default::default();
            self.cap(run.others_in_flight.max(1), moment);
            self.ceiling.iter_mut().for_each(|ceiling| ceiling.hold.shorten(moment.duration));
            return true;
        };
        let (stretch, measured) = (meter.end_stretch(request), meter.rate());
        // One success does not end a long silence, if the very next request fails.
        if stretch.accepted <= stretch.sent / 10.0 || self.backoff.is_some_and(|it| it.is_deep()) {
            self.back_off(time - stretch.seconds, sample, moment);
        } else {
            self.backoff = None;
            self.lower_ceiling(run, stretch, measured, time, moment);
        }
        true
    }

    /// Gives a result to the trial, if there is one, and acts on its verdict.
    fn goes_to_trial(&mut self, sample: &Sample, has_failed: bool, moment: &Moment) -> bool {
        let Some(trial) = &mut self.trial else { return false };
        // A stream that fails has been counted already, at its first data.
        let is_new = !(has_failed && sample.first_data.is_some());
        let result = Tally { requests: is_new.into(), failures: has_failed.into() };
        match trial.add(Start::of(sample), result) {
            Some(Verdict::Background(seen)) => {
                self.failures.accept(seen);
                (self.ceiling, self.meter) = (None, None);
                self.forget_pace();
            }
            Some(Verdict::Limit) => {
                // Back to the ceiling, which the trial's own refusals must not cut.
                (self.trial, self.cut_at) = (None, moment.next_sequence);
                let since = self.pauses.next_start(moment.now);
                self.ceiling.iter_mut().for_each(|ceiling| ceiling.renew(since));
                if let Some(meter) = &mut self.meter {
                    meter.end_stretch(Start::of(sample));
                }
            }
            None => {}
        }
        true
    }

    fn forget_pace(&mut self) {
        (self.suspicion, self.trial) = (Suspicion::default(), None);
        (self.has_paced, self.longest_window) = (false, 0.0);
    }

    fn rate(&self, now: Seconds) -> Option<f64> {
        self.ceiling?.rate(now)
    }

    fn silent_since(&self) -> Option<Seconds> {
        self.backoff?.silent_since
    }

    fn wariness(&self, now: Seconds) -> Wariness {
        match self.silent_since() {
            Some(_) => Wariness::Certain,
            None if self.spacing(now) > SPARSE => Wariness::Frugal,
            None if self.is_active() => Wariness::Wary,
            None => Wariness::Relaxed,
        }
    }

    /// Blames concurrency or pace for a run of failures that ended with a request sent at `time`.
    fn lower_ceiling(
        &mut self,
        run: Run,
        stretch: Stretch,
        measured: f64,
        time: Seconds,
        moment: &Moment,
    ) {
        let has_cap_failed = self.ceiling.is_some_and(|it| it.limit(time).is_some());
        let has_cut_failed = self.ceiling.is_some_and(|it| it.is_young(time));
        if !has_cap_failed {
            self.proven_cap = self.ceiling.and_then(|it| it.in_flight).or(self.proven_cap);
        }
        // Concurrency can be to blame only if the failures came with more in flight than the latest
        // successes did. A rate limiter refuses some requests and accepts others at the same number.
        // The others may include a few that are being refused too.
        let others = run.others_in_flight;
        let is_crowded = others > 0 && self.served_in_flight <= 1.03 * others as f64 + 0.5;
        // Failures that begin just above a cap that has held show a fixed number of workers.
        let proven = self.proven_cap.filter(|&cap| (cap..=cap + cap / 32).contains(&others));
        if is_crowded && (proven.is_some() || !(has_cap_failed || has_cut_failed)) {
            return self.cap(proven.unwrap_or(others), moment);
        }

        // Timeouts are more likely a backlog's doing than its cause.
        let is_urgent = moment.is_behind && !self.timeouts.are_latest();
        let paused = self.pauses.between(time - stretch.seconds, time);
        if paused > stretch.seconds / 2.0 {
            // Goodput then goes with the pauses, and a trial would be as paused as the pace is.
            self.suspicion.start_over(measured);
        } else if let (Some(seen), Some(refused)) =
            (self.suspicion.add(stretch, measured, moment.pause, is_urgent), self.rate(time))
        {
            // A failure may be a timeout, and a window refuses nothing until it is used up.
            // Pauses hide the silences that show its length, so twice the pause stands in for that.
            let window = self.longest_window.max(2.0 * moment.pause);
            let lag = moment.duration.max(moment.now - time).max(window);
            let first = Start { sequence: moment.next_sequence, time: moment.now };
            self.trial = Some(Trial::new(refused, seen, first, lag));
        }
        // The mean over a long stretch is only a lower bound, as tokens may have gone unused. So a
        // pace that has risen too far first gets a small cut, and the measure decides if that fails.
        let latest = (stretch.accepted - 1.0) / stretch.seconds.max(FIRST_GAP);
        let mean = measured.max(latest);
        let risen = self.ceiling.and_then(|it| it.rate_before(time));
        let estimate = match (self.ceiling, risen) {
            (Some(cap), None) if self.has_paced => cap.rate,
            _ if paused > 0.0 && moment.pause > 0.0 => {
                MARGIN
                    * pauses::rate_between(mean, risen.filter(|_| !has_cut_failed), stretch, paused)
            }
            (_, Some(refused)) if !has_cut_failed => CUT * refused,
            _ => MARGIN * mean,
        };
        self.evidence = Some(Evidence::RateLimited { per_second: measured });
        self.pace(estimate, time, 0.0, moment);
    }

    fn cap(&mut self, in_flight: usize, moment: &Moment) {
        self.evidence = Some(Evidence::FailsAbove { in_flight });
        let rate = CUT * in_flight as f64 / moment.duration;
        self.set_ceiling(Bound::InFlight { most: in_flight, rate }, moment);
    }

    /// Paces at `estimate`, but below the pace that was refused at `refused_at`.
    fn pace(&mut self, estimate: f64, refused_at: Seconds, least_hold: Seconds, moment: &Moment) {
        let estimate = estimate.max(self.timeouts.least_rate());
        let rate = self.rate(refused_at).map_or(estimate, |refused| estimate.min(CUT * refused));
        if !mem::replace(&mut self.has_paced, true) {
            self.account.on_first_pace(rate);
        }
        self.set_ceiling(Bound::Pace { rate: rate.max(MIN_RATE), least_hold }, moment);
    }

    fn set_ceiling(&mut self, bound: Bound, moment: &Moment) {
        let earlier = self.ceiling.map(|it| it.record(moment.now)).unwrap_or_default();
        let hold = self.account.hold(bound, earlier, moment);
        self.ceiling = Some(Ceiling::new(bound, hold, self.pauses.next_start(moment.now)));
    }
}
