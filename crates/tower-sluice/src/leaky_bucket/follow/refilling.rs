//! A quota that refills steadily: it is used down to a reserve, and then as fast as it refills.

use super::{others::Others, report::Report};

/// This share of the limit is left alone, for rounding and for what we can't see yet.
const RESERVE: f64 = 0.1;
/// However much others use, we count on this share of the refill.
const LEAST_SHARE: f64 = 0.125;
/// A quota that is nearly full says little of its rate. It is then taken to fill in a minute at most.
const USUAL_FILL_SECONDS: f64 = 60.0;

#[derive(Clone, Debug)]
pub(super) struct Refilling {
    last: Report,
    limit: f64,
    /// In units a second.
    refill: f64,
    others: Others,
    /// What we take to be left at `counted_at`.
    left: f64,
    counted_at: f64,
}

impl Refilling {
    pub(super) fn new(report: Report, limit: f64) -> Self {
        let others = Others::default();
        let mut new = Self { last: report, limit, refill: 0.0, others, left: 0.0, counted_at: 0.0 };
        new.adopt(report);
        new
    }

    pub(super) fn update(&mut self, report: Report) {
        let seconds = report.sent_at - self.last.sent_at;
        let expected = self.last.remaining + self.refill * seconds - report.since_last;
        // A quota that has been full in between shows nothing of what we sent before that.
        let most = (self.limit - report.since_last).max(report.remaining);
        let mut used = expected.min(most) - report.remaining;
        if report.remaining < RESERVE * self.limit / 2.0 {
            // Here, what wasn't counted may have been refused.
            used = used.max(0.0);
        }
        self.others.add(used, report.since_last, seconds, self.limit / self.refill / 4.0);
        self.adopt(report);
    }

    /// When `own` units may leave, after those `ahead`.
    pub(super) fn next_slot(&self, now: f64, ahead: f64, own: f64) -> f64 {
        let [ahead, own] = [ahead, own].map(|units| units * self.others.counted_share());
        let needed = ahead + (own + RESERVE * self.limit).min(self.limit);
        now + (needed - self.left_at(now)).max(0.0) / self.our_refill()
    }

    pub(super) fn charge(&mut self, now: f64, units: f64) {
        (self.left, self.counted_at) =
            (self.left_at(now) - units * self.others.counted_share(), now);
    }

    fn our_refill(&self) -> f64 {
        (self.refill - self.others.rate()).max(self.refill * LEAST_SHARE)
    }

    fn left_at(&self, now: f64) -> f64 {
        (self.left + self.our_refill() * (now - self.counted_at)).min(self.limit)
    }

    /// The count is taken to be from when the request was sent. If the server counted later, the
    /// refill and the requests that are then counted twice cancel out.
    fn adopt(&mut self, report: Report) {
        let used = self.limit - report.remaining;
        let usual = self.limit / USUAL_FILL_SECONDS;
        let told = if report.reset > 0.0 { used / report.reset } else { usual };
        self.refill = if used < RESERVE * self.limit { told.max(usual) } else { told };
        self.last = report;
        let in_flight = report.in_flight * self.others.counted_share();
        (self.left, self.counted_at) = (report.remaining - in_flight, report.sent_at);
    }
}
