//! A quota that comes back all at once: what is left is spread evenly over the time to the reset.

use super::{others::Others, report::Report};

/// Resets are mostly given in whole seconds.
const RESET_PRECISION: f64 = 1.0;
/// The most that a reset is taken to be late: in seconds, and as a share of the window.
const MAX_LAG: f64 = 5.0;
const MAX_LAG_SHARE: f64 = 0.05;
/// However much others use, we go at this share of the pace that would use it all.
const LEAST_SHARE: f64 = 0.25;
/// A release that is late by less than this, as timers are, doesn't delay the next one.
const ALLOWANCE: f64 = 0.003;

#[derive(Clone, Debug)]
pub(super) struct Window {
    last: Report,
    others: Others,
    reset_at: f64,
    /// The longest time to a reset that was seen.
    length: f64,
    /// How much later than announced the quota comes back: by rounding, skew or a sliding window.
    lag: f64,
    /// When the reset was last taken to have come.
    renewed_at: f64,
    /// What was left at `counted_at`, less what we have sent since.
    left: f64,
    counted_at: f64,
    /// Our pace, and when what we have sent is paid for at that.
    rate: f64,
    due: f64,
}

impl Window {
    pub(super) fn new(report: Report) -> Self {
        let mut window = Self {
            last: report,
            others: Others::default(),
            reset_at: report.now + report.reset,
            length: 0.0,
            lag: 0.0,
            renewed_at: f64::MIN,
            left: 0.0,
            counted_at: 0.0,
            rate: 0.0,
            due: report.now,
        };
        window.adopt(report);
        window
    }

    pub(super) fn update(&mut self, report: Report) {
        let last = self.last;
        // Requests can overtake each other, so it may rise a little within a window.
        let has_risen = report.remaining > last.remaining + report.in_flight;
        if report.sent_at < self.renewed_at && !has_risen {
            // It tells of the window before.
            return;
        }
        let is_still_low = report.limit.is_some_and(|limit| report.remaining < limit / 2.0);
        if !self.is_confirmed()
            && is_still_low
            && report.sent_at < self.renewed_at + RESET_PRECISION
        {
            let most = (self.length * MAX_LAG_SHARE).clamp(RESET_PRECISION, MAX_LAG);
            self.lag = (self.lag + RESET_PRECISION).min(most);
        }
        let reset_at = report.now + report.reset + self.lag;
        let is_same = !has_risen
            && self.is_confirmed()
            && reset_at - self.reset_at < RESET_PRECISION + report.flight();
        // With nothing left, what others want doesn't show.
        if is_same && report.remaining > 0.0 {
            let used = last.remaining - report.remaining - report.since_last;
            self.others.add(
                used,
                report.since_last,
                report.sent_at - last.sent_at,
                self.length / 4.0,
            );
        }
        // Rounding and the way back both make a reset look later than it is.
        let is_tighter = is_same && self.reset_at > report.now;
        self.reset_at = if is_tighter { reset_at.min(self.reset_at) } else { reset_at };
        self.adopt(report);
    }

    /// When `own` units may leave, after those `ahead`.
    pub(super) fn next_slot(&mut self, now: f64, ahead: f64, own: f64) -> f64 {
        self.renew_if_due(now);
        if now >= self.reset_at {
            return now;
        }
        // Others may take the very last unit between our count and our request.
        let by_others = self.others.rate() * (now - self.counted_at).max(0.0);
        let margin = if self.others.rate() * self.length >= 1.0 { 1.0 } else { 0.0 };
        let left = self.left
            - (by_others + margin).min((self.left - 1.0).max(margin) * (1.0 - LEAST_SHARE));
        if ahead + own > left {
            let beyond = (ahead - left.max(0.0)).max(0.0);
            return self.reset_at + self.last.limit.map_or(0.0, |it| beyond * self.length / it);
        }
        let burst = if self.is_confirmed() { self.last.burst.min(self.left / 2.0) } else { 0.0 };
        let head_start = (burst - own.max(1.0)).max(0.0);
        let units = ahead - head_start;
        let paced = self.start(now) + if units == 0.0 { 0.0 } else { units / self.rate };
        paced.min(self.reset_at)
    }

    pub(super) fn charge(&mut self, now: f64, units: f64) {
        self.renew_if_due(now);
        self.left -= units;
        self.due = self.start(now) + units / self.rate;
    }

    /// Whether a response has told of the window that we take to be running.
    fn is_confirmed(&self) -> bool {
        self.last.sent_at >= self.renewed_at
    }

    fn start(&self, now: f64) -> f64 {
        if now - self.due < ALLOWANCE { self.due } else { now }
    }

    fn adopt(&mut self, report: Report) {
        self.last = report;
        self.length = self.length.max(report.reset);
        (self.left, self.counted_at) = (report.remaining - report.in_flight, report.sent_at);
        let owed = (self.start(report.now) - report.now) * self.rate;
        self.set_pace(report.now, owed);
    }

    /// `owed` has left ahead of the pace, and is paid off at the new one.
    fn set_pace(&mut self, now: f64, owed: f64) {
        let available = (self.left + owed).max(1.0);
        let for_others = self.others.rate() * (self.reset_at - self.counted_at);
        let ours = (available - for_others).max(available * LEAST_SHARE);
        self.rate = ours / (self.reset_at - now).max(ALLOWANCE);
        self.due = now + owed / self.rate;
    }

    /// Until a response tells of the next window, it is taken to be like this one. Otherwise the
    /// bucket would run at its full rate for a round trip.
    fn renew_if_due(&mut self, now: f64) {
        if let Some(limit) = self.last.limit.filter(|_| now >= self.reset_at && self.is_confirmed())
        {
            (self.left, self.counted_at, self.renewed_at) = (limit, now, now);
            self.reset_at = now + self.length;
            self.set_pace(now, 0.0);
        }
    }
}
