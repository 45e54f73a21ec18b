//! Permits: either limiter, for code that is not a tower service.

use std::{
    fmt::Display,
    future::Future,
    pin::Pin,
    task::{Context, Poll},
    thread,
};

use tokio::time::Instant;

use crate::{
    AdaptiveConcurrencyLimitLayer, Classify, Cost, DefaultClassifier, LeakyBucketLayer, Outcome,
    Priority, Rejected,
    admission::{Acquiring, Wanted},
    class::Class,
    concurrency::{Slot, UntilResponse},
    leaky_bucket::Charge,
    macros::debug_fields,
};

impl<M, C: Clone, H> AdaptiveConcurrencyLimitLayer<M, C, H> {
    /// Waits for a slot under the limit that this layer shares with its services.
    ///
    /// ```
    /// use tower_sluice::{AdaptiveConcurrencyLimitLayer, Outcome};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
    /// # async fn query() -> std::io::Result<u64> { Ok(1) }
    /// let limit = AdaptiveConcurrencyLimitLayer::builder().build()?;
    ///
    /// let permit = limit.acquire().await?;
    /// let rows = query().await;
    /// permit.finish(if rows.is_ok() { Outcome::Success } else { Outcome::OVERLOAD });
    ///
    /// // The same, with the layer's classifier giving the outcome.
    /// let rows = limit.acquire().run(query()).await??;
    /// # Ok(()) }
    /// ```
    pub fn acquire(&self) -> Acquire<C> {
        let limiters = self.handle.limiters.clone();
        Acquire::new(Source::Concurrency(Acquiring::new(limiters)), self.classifier.clone())
    }
}

impl<M, C: Clone> LeakyBucketLayer<M, C> {
    /// Waits for a slot in the bucket that this layer shares with its services.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_sluice::LeakyBucketLayer;
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
    /// let tokens = LeakyBucketLayer::builder().rate(30_000, Duration::from_secs(60)).build()?;
    ///
    /// let mut permit = tokens.acquire().key("acme").cost(1_000).await?;
    /// permit.settle(640); // what the request really used
    ///
    /// assert!(tokens.acquire().key("acme").now().is_err());
    /// assert!(tokens.acquire().key("globex").now().is_ok());
    /// # Ok(()) }
    /// ```
    pub fn acquire(&self) -> Acquire<C> {
        let limiters = self.handle.limiters.clone();
        Acquire::new(Source::Rate(Acquiring::new(limiters)), self.classifier.clone())
    }
}

enum Source {
    Concurrency(Acquiring<Slot>),
    Rate(Acquiring<Charge>),
}

/// The future of a layer's `acquire()`. Describe the request with its methods, then await it.
///
/// It waits in the same queue as the layer's services, from its first poll on, and is refused as
/// they are: in back-pressure mode, only for its own deadline or too high a cost. It is safe to
/// cancel: dropping it gives up its place, and costs nothing.
#[must_use = "it does nothing until it is awaited"]
pub struct Acquire<C = DefaultClassifier> {
    source: Source,
    wanted: Wanted,
    classifier: C,
}

debug_fields!(Acquire<C> { wanted });

impl<C> Unpin for Acquire<C> {}

impl<C> Acquire<C> {
    fn new(source: Source, classifier: C) -> Self {
        Self {
            source,
            wanted: Wanted { cost: Cost::ONE, deadline: None, class: Class::NONE },
            classifier,
        }
    }

    /// Uses the limit of `key`, which requests with a key of the same text share. Default: the
    /// limit of requests that have no key.
    pub fn key(mut self, key: impl Display) -> Self {
        match &mut self.source {
            Source::Concurrency(acquiring) => acquiring.set_key(key),
            Source::Rate(acquiring) => acquiring.set_key(key),
        }
        self
    }

    /// How many units of a bucket's rate it takes. Default: 1. Under a concurrency limit, a permit
    /// takes one slot whatever it costs, and the cost counts only towards its tenant's share.
    pub fn cost(self, cost: u64) -> Self {
        self.costs(cost.into())
    }

    /// [`cost`](Self::cost), with input and output apart.
    pub fn costs(mut self, cost: Cost) -> Self {
        self.wanted.cost = cost;
        self
    }

    /// Shares the limit fairly with other tenants, as a builder's `fair_by` does for requests.
    /// Default: all who name no tenant count as one.
    pub fn tenant(mut self, tenant: impl Display) -> Self {
        let named = match &self.source {
            Source::Concurrency(acquiring) => acquiring.class_of(tenant),
            Source::Rate(acquiring) => acquiring.class_of(tenant),
        };
        self.wanted.class = named.or(self.wanted.class);
        self
    }

    /// Goes before all who wait with a lower priority. Default: [`Priority::Normal`].
    pub fn priority(mut self, priority: Priority) -> Self {
        self.wanted.class.priority = Some(priority);
        self
    }

    /// Has it refused once `deadline` has passed, or at once if it is known to have to wait longer.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.wanted.deadline = Some(deadline);
        self
    }

    /// Judges the result of [`run`](Self::run), in place of the layer's classifier.
    pub fn classifier<C2>(self, classifier: C2) -> Acquire<C2> {
        Acquire { source: self.source, wanted: self.wanted, classifier }
    }

    /// Takes a permit if that needs no wait. It never passes those who are waiting for a turn.
    ///
    /// # Errors
    ///
    /// [`WaitTooLong`](crate::RejectReason::WaitTooLong) if it would have to wait. That has the
    /// wait as its [`retry_after`](Rejected::retry_after), where it is known.
    pub fn now(self) -> Result<Permit, Rejected> {
        let grant = match self.source {
            Source::Concurrency(it) => Grant::Slot(it.now(self.wanted)?),
            Source::Rate(it) => Grant::Charge(it.now(self.wanted)?),
        };
        Ok(Permit(Some(grant)))
    }

    /// Waits for a permit, runs `work` with it, and reports the classifier's verdict on the result.
    /// If this is dropped while `work` runs, the limit learns of a cancellation.
    ///
    /// # Errors
    ///
    /// The outer error is a refusal, after which `work` was never polled.
    pub async fn run<T, E: 'static>(
        mut self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<Result<T, E>, Rejected>
    where
        C: Classify<T, E>,
    {
        let grant = std::future::poll_fn(|cx| self.poll_grant(cx)).await?;
        let result = work.await;
        Ok(match grant {
            Grant::Slot(slot) => slot.conclude(result, &self.classifier, &UntilResponse),
            Grant::Charge(charge) => {
                charge.conclude(&result, &self.classifier);
                result
            }
        })
    }

    fn poll_grant(&mut self, cx: &mut Context<'_>) -> Poll<Result<Grant, Rejected>> {
        match &mut self.source {
            Source::Concurrency(it) => it.poll(cx, self.wanted).map_ok(Grant::Slot),
            Source::Rate(it) => it.poll(cx, self.wanted).map_ok(Grant::Charge),
        }
    }
}

impl<C> Future for Acquire<C> {
    type Output = Result<Permit, Rejected>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_grant(cx).map_ok(|grant| Permit(Some(grant)))
    }
}

enum Grant {
    Slot(Slot),
    Charge(Charge),
}

/// The right to make one request, from a layer's `acquire()`. It is never taken back.
///
/// A bucket is charged when it gives the permit out, so make the request at once. A concurrency
/// limit counts the permit as in flight, and times it, until it is finished or dropped.
///
/// Dropping it counts as a success, so a limit that is only ever held as a guard still learns from
/// latency. To have it back off on errors, call [`finish`](Self::finish) or use [`Acquire::run`].
pub struct Permit(Option<Grant>);

debug_fields!(Permit {});

impl Permit {
    /// Ends the request with `outcome`. A retry delay in it pauses the limit, or the key's.
    pub fn finish(mut self, outcome: Outcome) {
        self.end(outcome);
    }

    /// Corrects the cost that a bucket has charged to `actual`. A higher one delays the next
    /// requests, and a lower one brings them forward. A concurrency limit has no use for it.
    pub fn settle(&mut self, actual: u64) {
        self.settle_costs(actual.into());
    }

    /// [`settle`](Self::settle), with input and output apart.
    pub fn settle_costs(&mut self, actual: Cost) {
        if let Some(Grant::Charge(charge)) = &mut self.0 {
            charge.settle(actual);
        }
    }

    fn end(&mut self, outcome: Outcome) {
        match self.0.take() {
            Some(Grant::Slot(slot)) => slot.finish(outcome),
            Some(Grant::Charge(charge)) => charge.finish(outcome),
            None => {}
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.end(if thread::panicking() { Outcome::Ignore } else { Outcome::Success });
    }
}
