//! A request that a bucket has let through.

use std::time::Duration;

use super::policy::{RatePolicy, Receipt};
use crate::{
    Classify, Outcome,
    admission::{Limiter, LimiterRef, Pass, Policy},
    classify::is_refusal,
    clock::LONGEST_SPAN,
};

pub(crate) struct Charge {
    limiter: LimiterRef<RatePolicy>,
    receipt: Receipt,
}

impl Pass for Charge {
    type Limit = RatePolicy;

    #[inline]
    fn new(limiter: LimiterRef<RatePolicy>, receipt: Receipt) -> Self {
        Self { limiter, receipt }
    }

    fn uncharged(limiter: LimiterRef<RatePolicy>) -> Self {
        Self { limiter, receipt: Receipt::EXEMPT }
    }
}

impl Limiter<RatePolicy> {
    pub(super) fn settle_cost(&self, estimated: u64, actual: u64) {
        let queue = &mut self.lock().queue;
        let now = queue.now();
        queue.policy().schedule().settle(now, estimated, actual);
    }
}

impl Charge {
    /// Acts on the request's result: a retry delay pauses the bucket, and a refusal by a limiter
    /// further in is refunded.
    #[inline(always)]
    pub(crate) fn conclude<T, E: 'static>(
        self,
        result: &Result<T, E>,
        classifier: &impl Classify<T, E>,
    ) {
        if is_refusal(result) { self.refund() } else { self.finish(classifier.classify(result)) }
    }

    #[inline(always)]
    pub(crate) fn finish(self, outcome: Outcome) {
        if let Outcome::Overload { retry_after: Some(delay) } = outcome
            && !self.receipt.is_exempt()
        {
            self.pause(delay);
        }
    }

    pub(crate) fn settle(&mut self, actual: u64) {
        self.limiter.settle_cost(std::mem::replace(&mut self.receipt.cost, actual), actual);
    }

    #[cold]
    fn refund(self) {
        let queue = &mut self.limiter.lock().queue;
        let now = queue.now();
        queue.policy().refund(now, self.receipt);
    }

    #[cold]
    fn pause(self, asked: Duration) {
        let mut locked = self.limiter.lock();
        let delay = asked.min(locked.current.settings.max_pause).min(LONGEST_SPAN);
        let now = locked.queue.now();
        let was_running = locked.queue.policy().paused_until() <= now;
        locked.queue.policy().hold_until(now + delay);
        drop(locked);
        if was_running && !delay.is_zero() {
            let telemetry = &self.limiter.telemetry;
            telemetry.layer().paused(&telemetry.identity, delay);
        }
    }
}
