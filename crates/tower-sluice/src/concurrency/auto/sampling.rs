//! Timing only some requests when there are very many.

use std::time::Duration;

use crate::concurrency::Control;

/// At this many timed requests a second, timing takes about 1% of a core.
const TIMED_PER_SECOND: f64 = 50_000.0;

/// When the rate falls, up to this many requests pass unseen.
const MAX_SKIP: usize = 127;

/// Timed starts this far apart mean that the rate has fallen.
const LULL: Duration = Duration::from_millis(5);

#[derive(Clone, Debug, Default)]
pub(super) struct Sampling {
    skip: usize,
    last_start: Duration,
    round_began: Duration,
    requests: usize,
}

impl Sampling {
    pub(super) fn on_start(&mut self, control: &mut Control) {
        self.requests += self.skip + 1;
        if control.now() - std::mem::replace(&mut self.last_start, control.now()) > LULL {
            self.skip = 0;
        }
        control.skip(self.skip);
    }

    pub(super) fn time_everything(&mut self, control: &mut Control) {
        self.skip = 0;
        control.skip(0);
    }

    pub(super) fn end_round(&mut self, control: &Control) {
        let elapsed = control.now() - std::mem::replace(&mut self.round_began, control.now());
        let rate = std::mem::take(&mut self.requests) as f64 / elapsed.as_secs_f64();
        self.skip = ((rate / TIMED_PER_SECOND) as usize).saturating_sub(1).min(MAX_SKIP);
    }
}
