//! The requests that were started under one limit, by which that limit is judged.

use std::time::Duration;

use super::{baseline::Level, failures::Tally};
use crate::concurrency::{Control, Sample};

/// The most RTTs that are kept. A larger cohort keeps every n-th.
const KEPT: usize = 256;

/// However noisy the backend, a cohort is started within this many RTTs.
const MAX_LENGTH_IN_RTTS: f64 = 24.0;

/// A round doesn't wait for its slowest requests: only for this share, or this many mean RTTs.
const ANSWERED_SHARE: f64 = 0.85;
const PATIENCE_IN_RTTS: f64 = 8.0;

/// Queueing delays all requests alike, so it is read from the fast ones, between these quantiles.
/// Heavy tails and slow kinds of request don't reach them, nor does a lucky minimum.
const BAND: (f64, f64) = (0.15, 0.45);
/// The standard error of the band's mean, in band widths, for one sample.
const ERROR_PER_WIDTH: f64 = 1.4;

/// With this offset, the quantiles of a few skewed samples are close to those of many.
const RANK_OFFSET: f64 = 0.75;
/// In the tail, an RTT counts as at most this many times the band's mean.
const TAIL_CLIP: f64 = 2.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Success,
    Failure,
    /// Cancelled after so long that a timeout is the likely cause.
    TimedOut,
    Dropped,
    Ignored,
}

/// What a cohort showed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub(super) level: Option<Level>,
    pub(super) mean_rtt: Option<Duration>,
    pub(super) failure_rtt: Duration,
    pub(super) tally: Tally,
    /// The most requests that were in flight.
    pub(super) peak: f64,
    pub(super) reached_limit: bool,
    /// Nothing succeeded, and callers gave up on most requests, however soon.
    pub(super) is_abandoned: bool,
    pub(super) is_mostly_cancelled: bool,
}

#[derive(Clone, Debug, Default)]
struct Counts {
    started: u64,
    answered: u64,
    successes: u64,
    failures: u64,
    cancelled: u64,
    /// The kept requests that ended with no RTT, and those with one.
    kept_without_rtt: usize,
    kept: usize,
    rtt_sum: Duration,
    failure_rtt: Duration,
    any_success: bool,
    peak: usize,
    had_waiters: bool,
    /// When the last member started.
    sealed_at: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(super) struct Cohort {
    first: u64,
    size: u64,
    keep_every: u64,
    limit: usize,
    counts: Counts,
    rtts: [f32; KEPT],
}

impl Default for Cohort {
    fn default() -> Self {
        Self {
            first: 0,
            size: 0,
            keep_every: 1,
            limit: 0,
            counts: Counts::default(),
            rtts: [0.0; KEPT],
        }
    }
}

impl Cohort {
    /// Begins a cohort of about `size` requests, of which `per_rtt` start in each RTT.
    pub(super) fn begin(&mut self, first: u64, size: f64, per_rtt: f64, limit: usize) {
        let size = size.min(MAX_LENGTH_IN_RTTS * per_rtt.max(1.0)).max(per_rtt);
        (self.first, self.size, self.limit) = (first, size.ceil() as u64, limit);
        self.keep_every = self.size.div_ceil(KEPT as u64);
        self.counts = Counts::default();
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    pub(super) fn on_start(&mut self, control: &Control) {
        let counts = &mut self.counts;
        counts.started += 1;
        counts.peak = counts.peak.max(control.in_flight());
        counts.had_waiters |= control.waiting() > 0;
        if counts.started == self.size {
            counts.sealed_at = Some(control.now());
        }
    }

    pub(super) fn on_finish(&mut self, sample: &Sample, verdict: Verdict) {
        let counts = &mut self.counts;
        counts.any_success |= verdict == Verdict::Success;
        let Some(index) = sample.sequence.checked_sub(self.first) else { return };
        // Failures count from every request under this limit, so that a cut never waits.
        if matches!(verdict, Verdict::Failure | Verdict::TimedOut) {
            counts.failures += 1;
            counts.failure_rtt = sample.rtt;
        }
        counts.cancelled += u64::from(matches!(verdict, Verdict::TimedOut | Verdict::Dropped));
        if index >= self.size {
            return;
        }
        counts.answered += 1;
        if verdict == Verdict::Success {
            counts.successes += 1;
            counts.rtt_sum += sample.rtt;
        }
        match (index % self.keep_every == 0, verdict) {
            (true, Verdict::Success) => {
                self.rtts[counts.kept] = sample.rtt.as_secs_f32();
                counts.kept += 1;
            }
            (true, _) => counts.kept_without_rtt += 1,
            (false, _) => {}
        }
    }

    pub(super) fn tally(&self) -> Tally {
        Tally { requests: self.counts.started, failures: self.counts.failures }
    }

    pub(super) fn is_complete(&self, now: Duration, mean_rtt: Option<f64>) -> bool {
        let Counts { answered, successes, rtt_sum, sealed_at, .. } = self.counts;
        let Some(age) = sealed_at.map(|at| now.saturating_sub(at).as_secs_f64()) else {
            return false;
        };
        let typical = rtt_sum.as_secs_f64() / successes.max(1) as f64;
        // Those that are still out must be known to be slow, and not merely started late.
        answered == self.size
            || (answered as f64 >= ANSWERED_SHARE * self.size as f64 && age >= 0.9 * typical)
            || (successes > 0 && age > PATIENCE_IN_RTTS * typical.max(mean_rtt.unwrap_or(0.0)))
    }

    pub(super) fn read(&mut self) -> Reading {
        let counts = self.counts.clone();
        Reading {
            level: self.level(),
            mean_rtt: (counts.successes > 0)
                .then(|| counts.rtt_sum.div_f64(counts.successes as f64)),
            failure_rtt: counts.failure_rtt,
            tally: self.tally(),
            peak: counts.peak as f64,
            reached_limit: counts.peak >= self.limit || counts.had_waiters,
            is_abandoned: !counts.any_success && 2 * counts.cancelled > self.size,
            is_mostly_cancelled: 2 * counts.cancelled > counts.failures,
        }
    }

    fn level(&mut self) -> Option<Level> {
        let rtts = &mut self.rtts[..self.counts.kept];
        rtts.sort_unstable_by(f32::total_cmp);
        // Those that are still out rank above all that have answered.
        let expected = self.size.div_ceil(self.keep_every) as usize - self.counts.kept_without_rtt;
        let samples = expected.min(2 * rtts.len()) as f64;
        let last = rtts.len().checked_sub(1)?;
        let quantile = |share: f64| {
            let rank = (share * samples - RANK_OFFSET).clamp(0.0, last as f64);
            let (below, above) =
                (f64::from(rtts[rank as usize]), f64::from(rtts[rank.ceil() as usize]));
            below + rank.fract() * (above - below)
        };
        let steps = 6;
        let band = (0..=steps)
            .map(|step| quantile(BAND.0 + (BAND.1 - BAND.0) * f64::from(step) / f64::from(steps)));
        let rtt = band.sum::<f64>() / f64::from(steps + 1);
        let excesses = || rtts.iter().map(|&it| f64::from(it).min(TAIL_CLIP * rtt) - rtt);
        let tail = excesses().sum::<f64>() / rtts.len() as f64;
        let tail_variance =
            excesses().map(|it| (it - tail).powi(2)).sum::<f64>() / last.max(1) as f64;
        let spread = ERROR_PER_WIDTH * (quantile(BAND.1) - quantile(BAND.0));
        Some(Level { rtt, spread, tail, tail_spread: tail_variance.sqrt(), samples })
    }
}
