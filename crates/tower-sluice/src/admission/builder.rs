//! What the builders and handles of both limiters have in common.

use std::{sync::Arc, time::Duration};

use super::{keys::Limiters, settings::Limit};
use crate::{
    classify::{LOST_CLASSIFIER, is_custom},
    clock::LONGEST_SPAN,
    error::{InvalidSetting, require},
    keyed::KeySettings,
    telemetry::Identity,
};

/// Long enough for a busy runtime to poll a task that it woke, short beside most round trips.
const DEFAULT_GRACE: Duration = Duration::from_millis(50);

/// A builder's settings: the common ones, and the limiter's `own`.
#[derive(Clone)]
pub(crate) struct BuilderSettings<T> {
    pub(crate) identity: Identity,
    pub(crate) keys: KeySettings,
    pub(crate) grace: Duration,
    /// Warnings about settings that will have no effect.
    lost: Vec<&'static str>,
    pub(crate) own: T,
}

impl<T> BuilderSettings<T> {
    pub(crate) fn new(own: T) -> Self {
        let (identity, keys) = Default::default();
        Self { identity, keys, grace: DEFAULT_GRACE, lost: Vec::new(), own }
    }

    pub(crate) fn warn_if(&mut self, is_lost: bool, warning: &'static str) {
        self.lost.extend(is_lost.then_some(warning));
    }

    pub(crate) fn replace_classifier<Old>(&mut self) {
        self.warn_if(is_custom::<Old>(), LOST_CLASSIFIER);
    }

    /// Checks the common settings, has `finish` check the others, and makes the layer's state.
    pub(crate) fn build<L: Limit>(
        self,
        finish: impl FnOnce(T) -> Result<L::Settings, InvalidSetting>,
    ) -> Result<Arc<Limiters<L>>, InvalidSetting> {
        let Self { identity, keys, grace, lost, own } = self;
        identity.validate()?;
        keys.validate()?;
        // Each half of the grace needs a tick of the timer.
        let allowed = Duration::from_millis(2)..=LONGEST_SPAN;
        require(allowed.contains(&grace), "grace", grace, "from 2 ms to 100 years")?;
        let settings = finish(own)?;
        for warning in lost {
            tracing::warn!(name = identity.name.as_str(), "{warning}");
        }
        Ok(Limiters::new(settings, grace, identity, keys))
    }
}

/// The builder methods of either mode that fill in the common settings.
macro_rules! limiter_methods {
    () => {
        crate::telemetry::identity_methods!();
        crate::keyed::key_methods!();

        /// How long a turn that is offered and not used may keep others waiting. Default: 50 ms.
        ///
        /// A service that is ready is sure of its turn for at least half of that.
        pub fn grace(mut self, grace: std::time::Duration) -> Self {
            self.settings.grace = grace;
            self
        }
    };
}
pub(crate) use limiter_methods;

/// The builder methods of queue mode that read requests. `$rest` are the builder's type parameters
/// after the mode.
macro_rules! queue_methods {
    ($($rest:ident),*) => {
        /// Gives each key, such as a host or a tenant, its own limit and queue.
        ///
        /// Keys are compared by their text. Past [`max_keys`](Self::max_keys), a new key takes the
        /// place of an idle one. If it finds none, it shares one of 16 overflow limits with others.
        pub fn key<Req, K: std::fmt::Display>(
            self,
            key: impl Fn(&Req) -> K + Send + Sync + 'static,
        ) -> Builder<Queue<crate::Inspect<Req>>, $($rest),*>
        where
            I: crate::Inspector<Req>,
        {
            self.map_mode(|mode| Queue(mode.0.to_inspect().and_key(key)))
        }

        /// Reads a deadline from each request, after which it is refused and never sent. If there
        /// are several, as with `.grpc()`, the earliest counts.
        pub fn deadline<Req: 'static>(
            self,
            deadline: impl Fn(&Req) -> Option<tokio::time::Instant> + Send + Sync + 'static,
        ) -> Builder<Queue<crate::Inspect<Req>>, $($rest),*>
        where
            I: crate::Inspector<Req>,
        {
            self.map_mode(|mode| Queue(mode.0.to_inspect().and_deadline(deadline)))
        }
    };
}
pub(crate) use queue_methods;

/// The handle methods that look at `self.limiters`, with the function that makes a `Snapshot`.
macro_rules! snapshot_methods {
    ($snapshot:ident) => {
        /// The present state. If requests have keys, use [`snapshot_for`](Self::snapshot_for).
        pub fn snapshot(&self) -> Snapshot {
            $snapshot(self.limiters.main())
        }

        /// The state of one key's limit, or `None` if the key is new or was evicted.
        pub fn snapshot_for(&self, key: impl std::fmt::Display) -> Option<Snapshot> {
            self.limiters.find(key).as_deref().map($snapshot)
        }

        /// How many keys have a limit of their own.
        pub fn key_count(&self) -> usize {
            self.limiters.key_count()
        }
    };
}
pub(crate) use snapshot_methods;
