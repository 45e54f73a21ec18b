//! How long a pace may be held, by how well paces have worked.
//!
//! A backend that fails most requests looks like a slow rate limit, and brings the pace down just as
//! far. It differs in that it goes on failing at that pace. It may heal at any moment, so only a pace
//! that succeeds more often than it is cut earns a long hold. A hold that makes up for a pause is
//! earned differently, in `hold.rs`.

use super::Seconds;

/// What a first pace starts with. A slow limit takes a few refusals to measure.
const FIRST: i32 = 2;
/// The bounds on the points. A few lucky successes must not make up for a long fault.
const LEAST: i32 = -3;
const MOST: i32 = 25;
/// In points, of which a success gives one. Some failures of a run are only background.
const FAILURE_COST: f64 = 0.6;
/// A run with a pause costs at least this. One failure is such a run, so a fault cuts the pace fast.
const PAUSE_COST: f64 = 3.0;
/// Each point earns a pace a hold of this many requests.
const REQUESTS_PER_POINT: f64 = 3.0;
/// This many successes in a row between two silences are a window's quota, and no luck.
const QUOTA: u32 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Credit {
    /// Recent successes, less the failures that were taken for overload.
    points: i32,
    /// The successes in a row since the latest silence, if there has been one. A quota is kept.
    served: Option<u32>,
}

impl Credit {
    /// Successes from before there was a pace say nothing for it.
    pub(super) fn on_first_pace(&mut self) {
        self.points = FIRST;
    }

    /// Takes a success of a request that started since the latest cut.
    pub(super) fn on_success(&mut self) {
        self.points = (self.points + 1).min(MOST);
    }

    /// Takes a run of `failures` that counts as overload. A learnt background makes such runs long.
    pub(super) fn on_overload(&mut self, failures: f64, pause: Seconds) {
        let cost = (FAILURE_COST * failures).max(if pause > 0.0 { PAUSE_COST } else { 0.0 });
        self.points = self.points.saturating_sub(cost.ceil() as i32).max(LEAST);
        self.served = self.served.map(|it| if it >= QUOTA { it } else { 0 });
    }

    /// Takes any success. Those of a window can all come back after its refusals.
    pub(super) fn on_served(&mut self) {
        self.served = self.served.map(|it| it.saturating_add(1));
    }

    /// The wait for the next window can use up any credit. A short hold would then expire before
    /// that window did, and all who wait would go at once.
    pub(super) fn on_silence_end(&mut self) {
        if self.served.replace(0).is_some_and(|it| it >= QUOTA) {
            self.points = self.points.max(FIRST);
        }
    }

    /// The hold that has been earned, in requests. `None` if paces have not been working.
    pub(super) fn requests(self) -> Option<f64> {
        (self.points > 0).then(|| REQUESTS_PER_POINT * f64::from(self.points))
    }
}

#[cfg(test)]
mod tests {
    use super::Credit;

    /// After `cycles` of so many successes, and then so many failures.
    fn after(cycles: u32, successes: u32, failures: u32) -> Credit {
        let mut credit = Credit::default();
        credit.on_first_pace();
        for _ in 0..cycles {
            (0..successes).for_each(|_| credit.on_success());
            (0..failures).for_each(|_| credit.on_overload(1.0, 0.0));
        }
        credit
    }

    #[test]
    fn a_pace_earns_a_hold_only_if_it_mostly_works() {
        assert!(after(10, 2, 1).requests() > after(1, 2, 1).requests());
        assert_eq!(after(10, 2, 3).requests(), None);
    }

    #[test]
    fn a_long_fault_is_outlived_by_a_few_successes() {
        let mut healed = after(1_000, 1, 3);
        (0..3).for_each(|_| healed.on_success());
        assert_eq!(healed.requests(), None);
        healed.on_success();
        assert!(healed.requests().is_some());
    }

    #[test]
    fn a_quota_between_two_silences_restores_it_and_health_before_the_first_does_not() {
        let mut credit = after(10, 0, 1);
        let mut has_credit_after = |served: u32| {
            (0..served).for_each(|_| credit.on_served());
            credit.on_silence_end();
            credit.requests().is_some()
        };
        assert_eq!([1_000, 2, 30].map(&mut has_credit_after), [false, false, true]);
    }
}
