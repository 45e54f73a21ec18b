//! The layer, and `and` on the layers that it is made of.

use std::fmt::Debug;

use super::{
    backlog::Backlog,
    member::{Reader, Reading, Stackable},
};
use crate::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, admission::MAX_STAGES, macros::debug_fields,
    sealed::Sealed,
};

/// Limits that a request passes together: see the [module's docs](super). Made by `and`.
///
/// Each layer in it keeps its own settings, metrics and handle, and can be used elsewhere too.
///
/// - Requests wait in their response future, as in [queue mode](crate::Queue): the inner service
///   must be `Clone`, and errors are [`BoxError`](crate::BoxError).
/// - A request passes the limits per key first, then the overall rates, then the overall
///   concurrency limits, in whatever order they were joined. The backlog stands in the queue of the
///   first, whose `max_wait` covers the whole wait.
/// - Any of them can refuse a request, and then none is charged. A layer in back-pressure mode
///   refuses nothing of its own accord.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, LimitStackLayer};
///
/// let rate = LeakyBucketLayer::builder().rate(30, Duration::from_secs(1)).build()?;
/// let handle = rate.handle(); // before `and`, which takes the layer
/// let stack: LimitStackLayer<LeakyBucketLayer, AdaptiveConcurrencyLimitLayer> =
///     rate.and(AdaptiveConcurrencyLimitLayer::builder().build()?);
///
/// handle.set_rate(60, Duration::from_secs(1))?;
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
#[derive(Clone)]
pub struct LimitStackLayer<A, B> {
    first: A,
    second: B,
    pub(crate) backlog: Backlog,
}

debug_fields!(LimitStackLayer<A: Debug, B: Debug> { first, second });

impl<A: Stackable, B: Stackable> LimitStackLayer<A, B> {
    #[track_caller]
    fn new(first: A, second: B) -> Self {
        const { assert!(Self::COUNT <= MAX_STAGES, "a stack has at most 8 limits") };
        let serials = first.serials();
        let is_twice = second.serials().iter().any(|serial| serials.contains(serial));
        assert!(
            !is_twice,
            "a layer and its clone share one limit, which can be in a stack only once"
        );
        Self { first, second, backlog: Backlog::new() }
    }
}

/// Gives a layer the method `and`.
macro_rules! and_method {
    ($layer:ident<$($param:ident),*>) => {
        impl<$($param),*> $layer<$($param),*> where Self: Stackable {
            /// Joins this and `other` in a [stack](crate::stack) of up to 8 limits, which all hold
            /// at the backend.
            ///
            /// # Panics
            ///
            /// If that would put a layer, or a clone of it, in the stack twice.
            #[must_use = "this makes a new layer, and changes neither of the two"]
            #[track_caller]
            pub fn and<O: Stackable>(self, other: O) -> LimitStackLayer<Self, O> {
                LimitStackLayer::new(self, other)
            }
        }
    };
}

and_method!(LeakyBucketLayer<M, C>);
and_method!(AdaptiveConcurrencyLimitLayer<M, C, H>);
and_method!(LimitStackLayer<A, B>);

impl<A, B> Sealed for LimitStackLayer<A, B> {}

impl<A: Stackable, B: Stackable> Stackable for LimitStackLayer<A, B> {
    const COUNT: usize = A::COUNT + B::COUNT;

    type Entries = (A::Entries, B::Entries);

    fn serials(&self) -> Vec<u64> {
        [self.first.serials(), self.second.serials()].concat()
    }
}

impl<A: Reader<Req>, B: Reader<Req>, Req> Reader<Req> for LimitStackLayer<A, B> {
    fn read(&self, request: &Req, reading: &mut Reading<Req>) -> Self::Entries {
        (self.first.read(request, reading), self.second.read(request, reading))
    }
}
