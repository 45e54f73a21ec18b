//! What a stack needs of the layers in it. The traits are public only to appear in bounds.

use std::{num::NonZeroU64, time::Duration};

use tokio::time::Instant;

use crate::{
    AdaptiveConcurrencyLimitLayer, Classify, Inspect, Inspector, LeakyBucketLayer, Mode,
    admission::{Chain, Classes, Route, Stage, Terms},
    class::Class,
    concurrency::{Hold, Slot},
    leaky_bucket::Charge,
    macros::debug_fields,
    request::ShortenTimeout,
    sealed::Sealed,
};

/// A [`LeakyBucketLayer`], an [`AdaptiveConcurrencyLimitLayer`], or a stack of them. It is sealed.
pub trait Stackable: Sealed + Clone {
    /// How many limiters it has.
    #[doc(hidden)]
    const COUNT: usize;

    /// What a request keeps for each of them.
    #[doc(hidden)]
    type Entries: Entries;

    /// A number for each, which only its clones share.
    #[doc(hidden)]
    fn serials(&self) -> Vec<u64>;
}

/// Layers that can read requests of type `Req`.
#[diagnostic::on_unimplemented(
    message = "a layer in this stack reads a different type of request than `{Req}`",
    note = "the builders' closures, such as `cost`, `key` and `fair_by`, must all take `&{Req}`"
)]
pub trait Reader<Req>: Stackable {
    fn read(&self, request: &Req, reading: &mut Reading<Req>) -> Self::Entries;
}

/// What the layers have found in one request that concerns them all.
pub struct Reading<Req> {
    pub(crate) now: Instant,
    /// The earliest.
    deadline: Option<Instant>,
    /// The tenant and the priority, each from the first layer that reads one.
    class: Class,
    shorten: Option<ShortenTimeout<Req>>,
}

debug_fields!(Reading<Req> {});

impl<Req> Reading<Req> {
    pub(crate) fn start() -> Self {
        Self { now: Instant::now(), deadline: None, class: Class::NONE, shorten: None }
    }

    /// The request's terms if nothing comes after the layers, and nobody else waits.
    pub(super) fn terms(&self) -> Terms {
        let (deadline, class, route) = (self.deadline, self.class, Route::DIRECT);
        Terms { deadline, class, backlog: 0, stack_route: route, inner_route: route }
    }

    /// Takes the wait off the request's timeout: once, however many layers read that.
    pub(super) fn shorten_timeout(&self, request: &mut Req) {
        let waited = Some(self.now.elapsed()).filter(|waited| *waited > Duration::ZERO);
        if let (Some(shorten), Some(waited)) = (self.shorten, waited) {
            shorten(request, waited);
        }
    }

    fn add(&mut self, inspect: Option<&Inspect<Req>>, request: &Req, classes: &Classes) {
        let Some(inspect) = inspect else { return };
        self.deadline = self.deadline.into_iter().chain(inspect.deadline(request)).min();
        let mut class = classes.of_request(inspect, request);
        if class.tenant.is_some() && inspect.has_cost() {
            class.share_cost = NonZeroU64::new(inspect.cost(request).total().max(1));
        }
        self.class = self.class.or(class);
        self.shorten = self.shorten.or(inspect.shorten_timeout());
    }
}

/// Keeps a [`Chain`] out of public signatures.
pub struct Stages<'a>(Chain<'a>);

impl std::fmt::Debug for Stages<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stages").finish_non_exhaustive()
    }
}

pub trait Entries {
    fn add_to<'a>(&'a mut self, stages: &mut Stages<'a>);
}

pub(crate) fn chain(entries: &mut impl Entries) -> Chain<'_> {
    let mut stages = Stages(Chain::default());
    entries.add_to(&mut stages);
    stages.0
}

/// Entries whose layers can judge a `Result<T, E>`.
pub trait Conclude<T, E> {
    type Response;

    fn conclude(self, result: Result<T, E>) -> Result<Self::Response, E>;
}

pub struct BucketEntry<C> {
    stage: Stage<Charge>,
    classifier: C,
}

debug_fields!(BucketEntry<C> {});

impl<M, C> Sealed for LeakyBucketLayer<M, C> {}

impl<M: Clone, C: Clone> Stackable for LeakyBucketLayer<M, C> {
    const COUNT: usize = 1;

    type Entries = BucketEntry<C>;

    fn serials(&self) -> Vec<u64> {
        vec![self.handle.limiters.serial]
    }
}

impl<M: Mode<Inspector: Inspector<Req>> + Clone, C: Clone, Req> Reader<Req>
    for LeakyBucketLayer<M, C>
{
    fn read(&self, request: &Req, reading: &mut Reading<Req>) -> BucketEntry<C> {
        let inspect = self.mode.inspector().get();
        reading.add(inspect, request, self.handle.limiters.classes());
        let stage = Stage::new(&self.handle.limiters, inspect, request, reading.now);
        BucketEntry { stage, classifier: self.classifier.clone() }
    }
}

impl<C> Entries for BucketEntry<C> {
    fn add_to<'a>(&'a mut self, stages: &mut Stages<'a>) {
        stages.0.add(&mut self.stage);
    }
}

impl<C: Classify<T, E>, T, E: 'static> Conclude<T, E> for BucketEntry<C> {
    type Response = T;

    fn conclude(self, result: Result<T, E>) -> Result<T, E> {
        self.stage.into_pass().conclude(&result, &self.classifier);
        result
    }
}

pub struct ConcurrencyEntry<C, H> {
    stage: Stage<Slot>,
    classifier: C,
    hold: H,
}

debug_fields!(ConcurrencyEntry < C, H > {});

impl<M, C, H> Sealed for AdaptiveConcurrencyLimitLayer<M, C, H> {}

impl<M: Clone, C: Clone, H: Clone> Stackable for AdaptiveConcurrencyLimitLayer<M, C, H> {
    const COUNT: usize = 1;

    type Entries = ConcurrencyEntry<C, H>;

    fn serials(&self) -> Vec<u64> {
        vec![self.handle.limiters.serial]
    }
}

impl<M, C: Clone, H: Clone, Req> Reader<Req> for AdaptiveConcurrencyLimitLayer<M, C, H>
where
    M: Mode<Inspector: Inspector<Req>> + Clone,
{
    fn read(&self, request: &Req, reading: &mut Reading<Req>) -> ConcurrencyEntry<C, H> {
        let inspect = self.mode.inspector().get();
        reading.add(inspect, request, self.handle.limiters.classes());
        let stage = Stage::new(&self.handle.limiters, inspect, request, reading.now);
        ConcurrencyEntry { stage, classifier: self.classifier.clone(), hold: self.hold.clone() }
    }
}

impl<C, H> Entries for ConcurrencyEntry<C, H> {
    fn add_to<'a>(&'a mut self, stages: &mut Stages<'a>) {
        stages.0.add(&mut self.stage);
    }
}

impl<C: Classify<T, E>, H: Hold<T>, T, E: 'static> Conclude<T, E> for ConcurrencyEntry<C, H> {
    type Response = H::Response;

    fn conclude(self, result: Result<T, E>) -> Result<H::Response, E> {
        let slot = self.stage.into_pass();
        slot.check_classifier::<C, T>();
        slot.conclude(result, &self.classifier, &self.hold)
    }
}

impl<A: Entries, B: Entries> Entries for (A, B) {
    fn add_to<'a>(&'a mut self, stages: &mut Stages<'a>) {
        self.0.add_to(stages);
        self.1.add_to(stages);
    }
}

impl<A: Conclude<T, E>, B: Conclude<A::Response, E>, T, E> Conclude<T, E> for (A, B) {
    type Response = B::Response;

    fn conclude(self, result: Result<T, E>) -> Result<B::Response, E> {
        self.1.conclude(self.0.conclude(result))
    }
}
