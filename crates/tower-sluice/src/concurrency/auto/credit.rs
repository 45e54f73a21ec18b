//! How long a pace may be held, by how well paces have worked.
//!
//! A backend that fails most requests looks like a slow rate limit, and brings the pace down just as
//! far. It differs in that it goes on failing at that pace. It may heal at any moment, so only a pace
//! that succeeds more often than it is cut earns a long hold.

/// What a first pace starts with. A slow limit takes a few refusals to measure.
const FIRST: i32 = 2;
/// A few lucky successes don't make up for the least. A window's refusals don't use up the most.
const LEAST: i32 = -3;
const MOST: i32 = 25;
/// Each point lets a pace be held for this many requests.
const REQUESTS_PER_POINT: f64 = 3.0;

/// Recent successes, less the times that failures were taken for overload.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Credit(i32);

impl Credit {
    /// Successes from before there was a pace say nothing for it.
    pub(super) fn of_first_pace() -> Self {
        Self(FIRST)
    }

    pub(super) fn on_success(&mut self) {
        self.0 = (self.0 + 1).min(MOST);
    }

    pub(super) fn on_overload(&mut self) {
        self.0 = (self.0 - 1).max(LEAST);
    }

    /// For how many requests a pace may be held. `None` if paces have not been working.
    pub(super) fn requests(self) -> Option<f64> {
        (self.0 > 0).then(|| REQUESTS_PER_POINT * f64::from(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::Credit;

    /// After `cycles` of so many successes, and then so many failures.
    fn after(cycles: u32, successes: u32, failures: u32) -> Credit {
        let mut credit = Credit::of_first_pace();
        for _ in 0..cycles {
            (0..successes).for_each(|_| credit.on_success());
            (0..failures).for_each(|_| credit.on_overload());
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
}
