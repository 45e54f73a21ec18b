//! What a layer reads from each request: its cost, key, class and deadline, and where it may go.

use std::{
    fmt::{self, Display, Write},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::{class::Priority, cost::Cost, key_text::KeyText, macros::debug_fields, sealed::Sealed};

/// The layer reads nothing from requests, and so takes any type of request.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AnyRequest;

/// The layer reads from requests of type `Req`.
///
/// Builder methods such as `cost`, `key` and `deadline` put this in a layer's type. The closures
/// stay out of it, so the type can be named:
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::{Inspect, LeakyBucketLayer, Queue};
///
/// let bytes: LeakyBucketLayer<Queue<Inspect<Vec<u8>>>> = LeakyBucketLayer::builder()
///     .rate(1_000_000, Duration::from_secs(1))
///     .cost(|body: &Vec<u8>| body.len() as u64)
///     .build()?;
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
pub struct Inspect<Req> {
    cost: Reader<Req, Cost>,
    deadline: Reader<Req, Option<Instant>>,
    keep_shared: Reader<Req, bool>,
    exempt: Reader<Req, bool>,
    priority: Reader<Req, Priority>,
    key: Option<Arc<WriteKey<Req>>>,
    tenant: Option<Arc<WriteKey<Req>>>,
    shorten_timeout: Option<ShortenTimeout<Req>>,
}

type Reader<Req, T> = Option<Arc<dyn Fn(&Req) -> T + Send + Sync>>;
type WriteKey<Req> = dyn Fn(&Req, &mut KeyText) -> fmt::Result + Send + Sync;

/// Takes the time that a request waited off the timeout that it tells the backend.
pub(crate) type ShortenTimeout<Req> = fn(&mut Req, Duration);

debug_fields!(Inspect<Req> {});

impl<Req> Clone for Inspect<Req> {
    fn clone(&self) -> Self {
        Self {
            cost: self.cost.clone(),
            deadline: self.deadline.clone(),
            keep_shared: self.keep_shared.clone(),
            exempt: self.exempt.clone(),
            priority: self.priority.clone(),
            key: self.key.clone(),
            tenant: self.tenant.clone(),
            shorten_timeout: self.shorten_timeout,
        }
    }
}

impl<Req> Inspect<Req> {
    pub(crate) fn and_cost(self, cost: impl Fn(&Req) -> Cost + Send + Sync + 'static) -> Self {
        Self { cost: Some(Arc::new(cost)), ..self }
    }

    pub(crate) fn and_deadline(
        self,
        deadline: impl Fn(&Req) -> Option<Instant> + Send + Sync + 'static,
    ) -> Self
    where
        Req: 'static,
    {
        let earlier = self.deadline;
        let earliest = move |request: &Req| {
            earlier
                .as_ref()
                .and_then(|earlier| earlier(request))
                .into_iter()
                .chain(deadline(request))
                .min()
        };
        Self { deadline: Some(Arc::new(earliest)), ..self }
    }

    #[cfg(feature = "grpc")]
    pub(crate) fn and_shorten_timeout(self, shorten: ShortenTimeout<Req>) -> Self {
        Self { shorten_timeout: Some(shorten), ..self }
    }

    pub(crate) fn and_keep_shared(
        self,
        predicate: impl Fn(&Req) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { keep_shared: Some(Arc::new(predicate)), ..self }
    }

    pub(crate) fn and_key<K: Display>(
        self,
        key: impl Fn(&Req) -> K + Send + Sync + 'static,
    ) -> Self {
        Self { key: Some(writer(key)), ..self }
    }

    pub(crate) fn and_tenant<T: Display>(
        self,
        tenant: impl Fn(&Req) -> T + Send + Sync + 'static,
    ) -> Self {
        Self { tenant: Some(writer(tenant)), ..self }
    }

    pub(crate) fn and_priority(
        self,
        priority: impl Fn(&Req) -> Priority + Send + Sync + 'static,
    ) -> Self {
        Self { priority: Some(Arc::new(priority)), ..self }
    }

    pub(crate) fn and_exempt(
        self,
        predicate: impl Fn(&Req) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { exempt: Some(Arc::new(predicate)), ..self }
    }

    #[inline]
    pub(crate) fn is_exempt(&self, request: &Req) -> bool {
        self.exempt.as_ref().is_some_and(|exempt| exempt(request))
    }

    #[inline]
    pub(crate) fn priority(&self, request: &Req) -> Option<Priority> {
        self.priority.as_ref().map(|priority| priority(request))
    }

    pub(crate) fn has_cost(&self) -> bool {
        self.cost.is_some()
    }

    #[inline]
    pub(crate) fn cost(&self, request: &Req) -> Cost {
        self.cost.as_ref().map_or(Cost::ONE, |cost| cost(request))
    }

    #[inline]
    pub(crate) fn deadline(&self, request: &Req) -> Option<Instant> {
        self.deadline.as_ref()?(request)
    }

    pub(crate) fn keeps_shared(&self, request: &Req) -> bool {
        self.keep_shared.as_ref().is_some_and(|keep| keep(request))
    }

    /// Whether the router can't know where a request may go until it has seen it.
    pub(crate) fn picks_backend(&self) -> bool {
        self.keep_shared.is_some() || self.key.is_some()
    }

    pub(crate) fn shorten_timeout(&self) -> Option<ShortenTimeout<Req>> {
        self.shorten_timeout
    }

    /// Lends the request's key to `look_up`, if requests have keys.
    #[inline]
    pub(crate) fn with_key<R>(&self, request: &Req, look_up: impl FnOnce(&str) -> R) -> Option<R> {
        let write = self.key.as_ref()?;
        Some(KeyText::lend(|text| write(request, text), look_up))
    }

    /// Lends the request's tenant to `read`, if requests have tenants.
    #[inline]
    pub(crate) fn with_tenant<R>(&self, request: &Req, read: impl FnOnce(&str) -> R) -> Option<R> {
        let write = self.tenant.as_ref()?;
        Some(KeyText::lend(|text| write(request, text), read))
    }
}

fn writer<Req, K: Display>(read: impl Fn(&Req) -> K + Send + Sync + 'static) -> Arc<WriteKey<Req>> {
    Arc::new(move |request: &Req, text: &mut KeyText| write!(text, "{}", read(request)))
}

/// [`AnyRequest`], or an [`Inspect`] of `Req`. It is sealed.
#[diagnostic::on_unimplemented(
    message = "this layer reads a different type of request than `{Req}`",
    note = "the builder's closures, such as `cost`, `key` and `fair_by`, must all take `&{Req}`"
)]
pub trait Inspector<Req>: Sealed {
    /// What there is to read, if anything.
    #[doc(hidden)]
    fn get(&self) -> Option<&Inspect<Req>>;

    /// The readers so far, to add one to.
    #[doc(hidden)]
    fn to_inspect(&self) -> Inspect<Req> {
        self.get().cloned().unwrap_or(Inspect {
            cost: None,
            deadline: None,
            keep_shared: None,
            exempt: None,
            priority: None,
            key: None,
            tenant: None,
            shorten_timeout: None,
        })
    }
}

impl<Req> Inspector<Req> for AnyRequest {
    #[inline]
    fn get(&self) -> Option<&Inspect<Req>> {
        None
    }
}

impl<Req> Inspector<Req> for Inspect<Req> {
    #[inline]
    fn get(&self) -> Option<&Self> {
        Some(self)
    }
}
