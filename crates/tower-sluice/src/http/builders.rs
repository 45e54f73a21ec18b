//! `.http()` on the builders.

use super::{HttpClassifier, QuotaHeaders, ServerClassifier};
use crate::{Mode, Queue, concurrency, leaky_bucket, warmup};

impl<M, C, H> concurrency::Builder<M, C, H> {
    /// Classifies HTTP responses and errors, with an [`HttpClassifier`].
    ///
    /// This is for a client. In front of your own handlers, use [`http_server`](Self::http_server).
    pub fn http(self) -> concurrency::Builder<M, HttpClassifier, H> {
        self.classifier(HttpClassifier)
    }

    /// Sets up a limit that is safe in front of a server's own handlers. It goes by the time that
    /// they take, and [never by what they answer](ServerClassifier).
    ///
    /// It switches to queue mode, and changes these defaults. What you set, before or after, holds.
    ///
    /// | Setting | Default |
    /// |---|---|
    /// | [`initial_concurrency`](Self::initial_concurrency) | 128 |
    /// | [`min_concurrency`](Self::min_concurrency) | 16 |
    /// | [`max_concurrency_limit`](Self::max_concurrency_limit) | 10,000 |
    /// | [`queue`](Self::queue) | 10,000 requests, for 1 s each |
    ///
    /// Put a [`RejectionResponseLayer`](super::RejectionResponseLayer) outside it.
    pub fn http_server(self) -> concurrency::Builder<Queue<M::Inspector>, ServerClassifier, H>
    where
        M: Mode,
    {
        self.with_server_defaults().classifier(ServerClassifier)
    }
}

impl<M, C> leaky_bucket::Builder<M, C> {
    /// Lets the `Retry-After` header of an overloaded backend pause the bucket.
    pub fn http(self) -> leaky_bucket::Builder<M, HttpClassifier> {
        self.classifier(HttpClassifier)
    }

    /// Reads the [headers](QuotaHeaders) in which a provider says what is left of its quota, and slows
    /// down so that this lasts until the reset. Call it after `.http()` or `.classifier()`.
    ///
    /// Each key follows its own responses. The configured rate stays the ceiling, and
    /// [`max_pause`](Self::max_pause) bounds how long the headers can hold a request back.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_sluice::LeakyBucketLayer;
    /// let github = LeakyBucketLayer::builder()
    ///     .rate(5_000, Duration::from_secs(3_600))
    ///     .burst(100)
    ///     .http()
    ///     .follow_quota_headers()
    ///     .build()?;
    /// # Ok::<(), tower_sluice::InvalidSetting>(())
    /// ```
    pub fn follow_quota_headers(self) -> leaky_bucket::Builder<M, QuotaHeaders<C>> {
        self.map_classifier(QuotaHeaders)
    }
}

impl<D, I, C, H> warmup::Builder<D, I, C, H> {
    /// Classifies HTTP responses and errors, with an [`HttpClassifier`].
    pub fn http(self) -> warmup::Builder<D, I, HttpClassifier, H> {
        self.classifier(HttpClassifier)
    }
}
