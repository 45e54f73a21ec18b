//! The settings of a queue, and the facts about a request that decide how it waits.

use std::{
    hash::{DefaultHasher, Hasher},
    num::NonZeroU32,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use crate::{class::Class, clock::NEVER, cost::Cost};

/// The bounds of a queue in queue mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueLimits {
    pub(crate) capacity: usize,
    pub(crate) max_wait: Duration,
}

/// The highest cost that one request may have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MaxCost {
    pub(crate) total: u64,
    pub(crate) input: u64,
    pub(crate) output: u64,
}

impl MaxCost {
    pub(crate) const ANY: Self = Self { total: u64::MAX, input: u64::MAX, output: u64::MAX };

    #[inline(always)]
    pub(super) fn allows(self, cost: Cost) -> bool {
        cost.total() <= self.total && cost.input() <= self.input && cost.output() <= self.output
    }
}

/// The settings that both kinds of limiter have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    /// How long a turn that nobody uses may keep others waiting.
    pub(crate) grace: Duration,
    pub(crate) adaptive_lifo: bool,
    pub(crate) observe_only: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    /// `None` in back-pressure mode.
    pub(crate) limits: Option<QueueLimits>,
    pub(super) max_cost: MaxCost,
    pub(crate) options: Options,
}

/// Stands for what a request has to pass after this limiter: an inner service, or the later limits
/// of a stack. If one request can't pass it, others with the same route can't either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route(NonZeroU32);

impl Route {
    /// The route of permits, which have nothing more to pass.
    pub(crate) const DIRECT: Self = Self(NonZeroU32::MIN);
    const FROM_KEY: NonZeroU32 = NonZeroU32::new(1 << 31).unwrap();

    /// After two billion routes the numbers repeat, which at worst makes two routes wait as one.
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self(
            NonZeroU32::MIN.saturating_add(NEXT.fetch_add(1, Relaxed) % (Self::FROM_KEY.get() - 1)),
        )
    }

    /// The way from a key's limiter in a stack: through the `later` limiters of keys, then this.
    pub(super) fn after_key(self, later: impl Iterator<Item = usize>) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write_u32(self.0.get());
        later.for_each(|limiter| hasher.write_usize(limiter));
        Self(Self::FROM_KEY | hasher.finish() as u32)
    }

    pub(super) fn is_after_key(self) -> bool {
        self.0 >= Self::FROM_KEY
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) cost: Cost,
    /// The request's own deadline, or `NEVER`.
    pub(crate) deadline: Duration,
    pub(crate) route: Route,
    pub(crate) class: Class,
}

impl Request {
    /// One of which nothing is read.
    #[inline]
    pub(crate) fn plain(route: Route) -> Self {
        Self { cost: Cost::ONE, deadline: NEVER, route, class: Class::NONE }
    }
}
