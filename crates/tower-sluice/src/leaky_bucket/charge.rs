//! A request that a bucket has let through.

use std::{iter, time::Duration};

use super::{follow::MAX_QUOTAS, policy::RatePolicy, receipt::Receipt, schedule::Correction};
use crate::{
    Classify, Cost, Outcome, Quota,
    admission::{Limiter, LimiterRef, Pass, Policy},
    classify::is_refusal,
    clock::LONGEST_SPAN,
};

pub(crate) struct Charge {
    limiter: LimiterRef<RatePolicy>,
    receipt: Receipt,
    cost: Cost,
}

impl Pass for Charge {
    type Limit = RatePolicy;

    #[inline]
    fn new(limiter: LimiterRef<RatePolicy>, receipt: Receipt, cost: Cost) -> Self {
        Self { limiter, receipt, cost }
    }

    fn uncharged(limiter: LimiterRef<RatePolicy>) -> Self {
        Self { limiter, receipt: Receipt::EXEMPT, cost: Cost::default() }
    }
}

impl Limiter<RatePolicy> {
    pub(super) fn correct(&self, correction: Correction) {
        self.correct_by(|_| Some(correction));
    }

    fn correct_by(&self, correction: impl FnOnce(&RatePolicy) -> Option<Correction>) {
        let state = &mut *self.lock();
        let (now, policy) = (state.queue.now(), state.queue.policy());
        if let Some(correction) = correction(policy)
            && policy.correct(now, correction, &state.current.settings) != correction.actual
        {
            self.telemetry.layer().debts_capped.increment(1);
        }
    }
}

impl Charge {
    /// Acts on the request's result: its quotas are followed, a retry delay pauses the bucket, and a
    /// refusal by a limiter further in is refunded.
    #[inline(always)]
    pub(crate) fn conclude<T, E: 'static>(
        self,
        result: &Result<T, E>,
        classifier: &impl Classify<T, E>,
    ) {
        if is_refusal(result) {
            return self.refund();
        }
        let mut quotas = classifier.quotas(result).into_iter();
        if let Some(first) = quotas.next() {
            self.follow(iter::once(first).chain(quotas));
        }
        self.finish(classifier.classify(result));
    }

    #[inline(always)]
    pub(crate) fn finish(self, outcome: Outcome) {
        if let Outcome::Overload { retry_after: Some(delay) } = outcome
            && !self.receipt.is_exempt()
        {
            self.pause(delay);
        }
    }

    pub(crate) fn settle(&mut self, actual: Cost) {
        let estimated = std::mem::replace(&mut self.cost, actual);
        self.limiter.correct_by(|policy| policy.correction(self.receipt, estimated, actual));
    }

    #[inline(never)]
    fn follow(&self, mut quotas: impl Iterator<Item = Quota>) {
        // The classifier is the user's code, so it is done with before the lock is taken.
        let quotas = [(); MAX_QUOTAS].map(|()| quotas.next()).into_iter().flatten();
        if !self.receipt.is_exempt() {
            self.limiter.telemetry.layer().quotas_announced(quotas.clone());
            let state = &mut *self.limiter.lock();
            let now = state.queue.now();
            state.queue.policy().follow(
                now,
                self.receipt,
                self.cost,
                quotas,
                &state.current.settings,
            );
        }
    }

    #[cold]
    fn refund(self) {
        let queue = &mut self.limiter.lock().queue;
        let now = queue.now();
        queue.policy().refund(now, self.receipt, self.cost);
    }

    #[cold]
    fn pause(self, asked: Duration) {
        let mut locked = self.limiter.lock();
        let delay = asked.min(locked.current.settings.max_pause()).min(LONGEST_SPAN);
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
