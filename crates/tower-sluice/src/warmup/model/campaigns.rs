//! Learning how long a sender's campaigns last.

use std::time::Duration;

use super::{
    controller::{DEFAULT_CATCH_UP, catch_up_rate, response_time},
    stage::Cap,
};
use crate::clock::Stamp;

/// A campaign is a run of demand that is faster than the default controller catches up, and adds
/// up to half of a cap or more.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Campaigns {
    /// The run that is under way: its first and latest arrivals, and its units so far.
    pub(crate) start: Stamp,
    pub(crate) latest: Stamp,
    pub(crate) units: u64,
    /// How long the last campaign took.
    pub(crate) last_length: Option<Stamp>,
}

impl Campaigns {
    pub(super) fn note_arrivals(&mut self, units: u64, now: Duration, cap: Cap) {
        let rate = catch_up_rate(cap, DEFAULT_CATCH_UP);
        let is_fast = |units: u64, since: Stamp| {
            units > 0 && units as f64 >= rate * now.saturating_sub(since.time()).as_secs_f64()
        };
        if !is_fast(self.units, self.start) {
            self.end_run(cap);
            (self.start, self.latest) = (Stamp::of(now), Stamp::of(now));
        }
        // A trickle that goes on after a campaign is no part of it.
        if is_fast(units, self.latest) {
            (self.latest, self.units) = (Stamp::of(now), self.units.saturating_add(units));
        }
    }

    pub(super) fn pass_time(&mut self, now: Duration, cap: Cap) {
        if now.saturating_sub(self.latest.time()) > response_time(cap.window) {
            self.end_run(cap);
        }
    }

    fn end_run(&mut self, cap: Cap) {
        if self.units >= cap.limit.div_ceil(2) {
            self.last_length =
                Some(Stamp::of(self.latest.time().saturating_sub(self.start.time())));
        }
        *self = Self { last_length: self.last_length, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length that is learned from `per_second(t)` units in each second of an hour.
    fn learned(per_second: impl Fn(u64) -> u64) -> Option<u64> {
        let cap = Cap { limit: 200, window: Duration::from_secs(3_600) };
        let mut campaigns = Campaigns::default();
        for second in 0..3_600 {
            let now = Duration::from_secs(second);
            campaigns.pass_time(now, cap);
            if per_second(second) > 0 {
                campaigns.note_arrivals(per_second(second), now, cap);
            }
        }
        campaigns.last_length.map(|length| length.time().as_secs())
    }

    #[test]
    fn a_campaign_is_timed_without_the_trickle_around_it() {
        let campaign = |second| if (100..=110).contains(&second) { 500 } else { 0 };
        assert_eq!(learned(campaign), Some(10));
        assert_eq!(learned(|second| campaign(second) + u64::from(second % 4 == 0)), Some(10));
    }

    #[test]
    fn steady_traffic_and_small_bursts_are_no_campaigns() {
        assert_eq!(learned(|_| 500), None);
        assert_eq!(learned(|second| u64::from(second % 2 == 0)), None);
        assert_eq!(learned(|second| if second % 600 == 0 { 99 } else { 0 }), None);
    }
}
