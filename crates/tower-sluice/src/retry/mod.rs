//! A policy for tower's [`Retry`](tower::retry::Retry) that doesn't make an overload worse.
//!
//! ```
//! use std::time::Duration;
//! use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
//! use tower_sluice::{DefaultClassifier, LeakyBucketLayer, retry::RetryPolicy};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
//! // Every lookup is safe to repeat, and an `Err` is overload.
//! let policy = RetryPolicy::new(DefaultClassifier::default(), |name: &String| Some(name.clone()));
//! let client = ServiceBuilder::new()
//!     .retry(policy) // outside the limits, so that each attempt is limited
//!     .layer(LeakyBucketLayer::builder().rate(10, Duration::from_secs(1)).build()?)
//!     .service(service_fn(|name: String| async move { Ok::<_, BoxError>(name.len()) }));
//!
//! assert_eq!(client.oneshot("acme".to_string()).await?, 4);
//! # Ok(()) }
//! ```

mod budget;
#[cfg(feature = "http")]
mod idempotent;

use std::{sync::Arc, time::Duration};

use tokio::time::{Sleep, sleep};
use tower::retry::Policy;

use self::budget::Budget;
#[cfg(feature = "http")]
pub use self::idempotent::Idempotent;
use crate::{Classify, Outcome, classify::judge, clock::seconds, macros::debug_fields};

/// A wait is up to this share longer than the backend asked for, so that callers don't return as one.
const RETRY_AFTER_JITTER: f64 = 0.1;

/// Says which requests may be sent again, by copying those. Closures implement it.
///
/// ```
/// use tower_sluice::{DefaultClassifier, retry::RetryPolicy};
///
/// let only_reads = |sql: &String| sql.starts_with("SELECT").then(|| sql.clone());
/// let policy = RetryPolicy::new(DefaultClassifier::default(), only_reads);
/// ```
pub trait Repeat<Req>: Clone {
    /// A copy of `request` if it is safe to repeat, or else `None`.
    fn repeat(&self, request: &Req) -> Option<Req>;
}

impl<Req, F: Fn(&Req) -> Option<Req> + Clone> Repeat<Req> for F {
    fn repeat(&self, request: &Req) -> Option<Req> {
        self(request)
    }
}

/// Retries what the classifier `C` calls [overload](Outcome::Overload), if `R` says that the request
/// is safe to repeat. A [`Rejected`](crate::Rejected) from one of our own limiters is never retried.
///
/// Its clones share one budget: a retry for each 8 requests of the last 10 s, and 10 to spare, which
/// come back at one for each 10 successes. When it may not retry, the caller gets the last result.
#[derive(Clone)]
#[must_use]
pub struct RetryPolicy<C, R> {
    classifier: C,
    repeat: R,
    max_attempts: u32,
    first_backoff: Duration,
    max_backoff: Duration,
    max_retry_after: Duration,
    budget: Arc<Budget>,
    /// tower clones the policy for each request.
    attempts: u32,
}

debug_fields!(RetryPolicy < C, R > { max_attempts, first_backoff, max_backoff, max_retry_after });

impl<C, R> RetryPolicy<C, R> {
    /// A policy with a budget of its own. For HTTP, there is `RetryPolicy::http()`.
    pub fn new(classifier: C, repeat: R) -> Self {
        Self {
            classifier,
            repeat,
            max_attempts: 3,
            first_backoff: Duration::from_millis(200),
            max_backoff: Duration::from_secs(20),
            max_retry_after: Duration::from_secs(60),
            budget: Arc::default(),
            attempts: 0,
        }
    }

    /// How often a request is sent at most, the first time included. Default: 3.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// The first retry waits from half of `first` to all of it, at random. That doubles with each
    /// further one, up to `max`. Default: 200 ms and 20 s.
    pub fn backoff(self, first: Duration, max: Duration) -> Self {
        Self { first_backoff: first, max_backoff: max, ..self }
    }

    /// A retry waits for as long as the backend asks, and up to a tenth more. It is given up if the
    /// backend asks for longer than this. Default: 60 s.
    pub fn max_retry_after(self, max_retry_after: Duration) -> Self {
        Self { max_retry_after, ..self }
    }

    fn delay(&self, asked: Duration) -> Duration {
        let scaled = |delay: Duration, by: f64| seconds(delay.as_secs_f64() * by);
        let doubled = self.first_backoff.saturating_mul(2_u32.saturating_pow(self.attempts - 1));
        let backoff = scaled(doubled.min(self.max_backoff), 1.0 - fastrand::f64() / 2.0);
        backoff.max(scaled(asked, 1.0 + RETRY_AFTER_JITTER * fastrand::f64()))
    }
}

impl<C: Classify<T, E>, R: Repeat<Req>, Req, T, E: 'static> Policy<Req, T, E>
    for RetryPolicy<C, R>
{
    type Future = Sleep;

    fn retry(&mut self, _request: &mut Req, result: &mut Result<T, E>) -> Option<Sleep> {
        let outcome = judge(&self.classifier, result);
        self.attempts = self.attempts.saturating_add(1);
        if self.attempts == 1 {
            self.budget.on_first_result(outcome);
        }
        let Outcome::Overload { retry_after } = outcome else { return None };
        let asked = retry_after.unwrap_or_default();
        let may_retry = self.attempts < self.max_attempts && asked <= self.max_retry_after;
        (may_retry && self.budget.withdraw()).then(|| sleep(self.delay(asked)))
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        self.repeat.repeat(request)
    }
}
