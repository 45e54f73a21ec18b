//! How many retries there may be.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use tower::retry::budget::{Budget as _, TpsBudget};

use crate::Outcome;

const MEMORY: Duration = Duration::from_secs(10);
const RETRIES_PER_REQUEST: f32 = 0.125;
const SPARE_RETRIES: u32 = 10;
const SUCCESSES_PER_SPARE: u32 = 10;
const FULL: u32 = SPARE_RETRIES * SUCCESSES_PER_SPARE;

/// tower's budget gives a quiet client nothing, unless it has a minimum per second, and that would
/// multiply such a client's load in an outage. Spare retries that only successes restore do neither.
#[derive(Debug)]
pub(super) struct Budget {
    by_traffic: TpsBudget,
    /// In successes.
    spare: AtomicU32,
}

impl Default for Budget {
    fn default() -> Self {
        Self { by_traffic: TpsBudget::new(MEMORY, 0, RETRIES_PER_REQUEST), spare: FULL.into() }
    }
}

impl Budget {
    pub(super) fn on_first_result(&self, outcome: Outcome) {
        if outcome == Outcome::Success {
            _ = self
                .spare
                .fetch_update(Relaxed, Relaxed, |spare| (spare < FULL).then(|| spare + 1));
        }
        // Our own refusals are among the ignored. They were never sent, so they earn nothing.
        if outcome != Outcome::Ignore {
            self.by_traffic.deposit();
        }
    }

    pub(super) fn withdraw(&self) -> bool {
        let take_spare = |spare: u32| spare.checked_sub(SUCCESSES_PER_SPARE);
        self.by_traffic.withdraw() || self.spare.fetch_update(Relaxed, Relaxed, take_spare).is_ok()
    }
}
