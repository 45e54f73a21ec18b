//! When a caller of `poll_ready` may pass waiters that don't answer.
//!
//! `LoadShed` polls once, and on `Pending` refuses its request without telling us. Its clones stay
//! in the queue, and each would hold up a turn for a whole grace, during which more are refused and
//! left behind. So once an offered turn has gone unanswered for a moment, whoever is polling may
//! take it. The waiter keeps its place.

use std::time::Duration;

use crate::admission::list::WaiterId;

/// The first moment, as a share of the grace. By default that is 2 ms, which a bucket's allowance
/// makes up for.
const FIRST_PATIENCE_DIVISOR: u32 = 25;

#[derive(Debug)]
pub(super) struct Overtaking {
    grace: Duration,
    patience: Duration,
    unanswered_since: Option<Duration>,
    late_head: Option<WaiterId>,
    first_patience: Duration,
}

impl Overtaking {
    pub(super) fn new(grace: Duration) -> Self {
        let patience = grace / FIRST_PATIENCE_DIVISOR;
        Self { grace, patience, unanswered_since: None, late_head: None, first_patience: patience }
    }

    #[inline]
    pub(super) fn is_allowed(&self, now: Duration) -> bool {
        self.unanswered_since.is_some_and(|since| now >= since + self.patience)
    }

    #[inline]
    pub(super) fn on_unanswered(&mut self, now: Duration) {
        self.unanswered_since.get_or_insert(now);
    }

    /// The head came for its turn, and found it taken. If that happens to it again, it is slow and
    /// not gone, so it gets longer each time.
    pub(super) fn on_late_answer(&mut self, head: WaiterId) {
        let is_repeat = self.late_head.replace(head) == Some(head);
        self.patience =
            if is_repeat { (2 * self.patience).min(self.grace) } else { self.first_patience };
        self.unanswered_since = None;
    }

    /// A waiter came for its turn in time, or there are none.
    #[inline]
    pub(super) fn reset(&mut self) {
        (self.unanswered_since, self.late_head, self.patience) = (None, None, self.first_patience);
    }
}
