//! A backend's rate limit.

use std::time::Duration;

use crate::scenario::RateLimit;

#[derive(Debug)]
pub struct Quota {
    spec: RateLimit,
    tokens: f64,
    filled_at: Duration,
}

impl Quota {
    pub fn new(spec: RateLimit) -> Self {
        Self { spec, tokens: spec.size(), filled_at: Duration::ZERO }
    }

    /// Returns whether a request at `time` is within the limit.
    pub fn take(&mut self, time: Duration) -> bool {
        let refill = match self.spec.window {
            None => (time - self.filled_at).as_secs_f64() * self.spec.rate.0,
            Some(window) => {
                let index = |time: Duration| time.as_nanos() / window.0.as_nanos();
                (index(time) - index(self.filled_at)) as f64 * self.spec.size()
            }
        };
        (self.tokens, self.filled_at) = ((self.tokens + refill).min(self.spec.size()), time);
        let has_one = self.tokens >= 1.0;
        self.tokens -= f64::from(has_one);
        has_one
    }

    /// The delay that the request which was just refused is asked for.
    pub fn retry_after(&self) -> Option<Duration> {
        let wait = match self.spec.window {
            None => (1.0 - self.tokens) / self.spec.rate.0,
            Some(window) => {
                window.0.as_secs_f64() - self.filled_at.as_secs_f64() % window.0.as_secs_f64()
            }
        };
        // HTTP's `Retry-After` is in whole seconds.
        let told = self.spec.tells_wait.then(|| Duration::from_secs(wait.ceil() as u64));
        told.max(self.spec.retry_after.map(|it| it.0))
    }
}
