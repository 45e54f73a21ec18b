//! The layer.

use std::sync::Arc;

use tower_layer::Layer;

use super::{
    dedicated::{Dedicated, Originals},
    destination::Gate,
    handle::Handle,
    hook::NoHook,
    model::Plan,
    router::Router,
    service::WarmupRouting,
    store::StoreError,
};
use crate::{AnyRequest, DefaultClassifier, InvalidSetting, macros::debug_fields, sync::Mutex};

/// One dedicated backend of a [pool](super::Builder::pool).
#[derive(Clone)]
#[must_use]
pub struct Member<D> {
    name: String,
    service: D,
    plan: Option<Plan>,
}

debug_fields!(Member<D> { name, plan });

impl<D> Member<D> {
    /// `name` stands for it in metrics and in the store, and has 1 to 256 bytes.
    pub fn new(name: impl Into<String>, service: D) -> Self {
        Self { name: name.into(), service, plan: None }
    }

    /// Gives it a plan of its own. Default: the layer's.
    pub fn plan(self, plan: Plan) -> Self {
        Self { plan: Some(plan), ..self }
    }
}

/// Moves traffic from the service that it wraps to the dedicated backend `D`, by a plan.
///
/// Its clones, and all the services that it makes, share one warm-up. `I` is what it reads from
/// requests, `C` the classifier and `H` the hook. The [module's docs](super) have a plan of caps.
/// This one sends half of the users to a new region, and keeps each user on one side:
///
/// ```
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_sluice::{WarmupRoutingLayer, warmup::{Plan, Stage}};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let region = |name: &'static str| service_fn(move |_: u64| async move { Ok::<_, BoxError>(name) });
/// let client = WarmupRoutingLayer::builder()
///     .plan(Plan::new([Stage::percent(50.0)])?)
///     .sticky_by(|user: &u64| *user)
///     .dedicated(region("new"))
///     .build()?
///     .layer(region("old"));
///
/// assert_eq!(client.clone().oneshot(7).await?, client.oneshot(7).await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct WarmupRoutingLayer<D, I = AnyRequest, C = DefaultClassifier, H = NoHook> {
    pub(super) dedicated: Arc<Mutex<Originals<D>>>,
    pub(super) router: Arc<Router>,
    pub(super) inspector: I,
    pub(super) classifier: C,
    pub(super) hook: H,
}

debug_fields!(WarmupRoutingLayer < D, I, C, H > {
    name: |it| &it.router.root.context.telemetry.identity.name,
    has_pool: |it| it.router.pool.is_some(),
});

impl<D, I, C, H> WarmupRoutingLayer<D, I, C, H> {
    /// A handle to watch and steer the warm-up.
    pub fn handle(&self) -> Handle {
        Handle::new(self.router.clone())
    }

    /// Adds a member to the [pool](super::Builder::pool), and returns its handle. Its plan starts
    /// now, unless the store has progress under its name.
    ///
    /// # Errors
    ///
    /// If the layer has no pool or has been shut down, the name is taken, or the name or the
    /// member's plan is invalid.
    pub fn add_member(&self, member: Member<D>) -> Result<Handle, InvalidSetting> {
        let Router { root, pool, overall, .. } = &*self.router;
        let (Originals::Pool(services), Some(pool)) = (&mut *self.dedicated.lock(), pool) else {
            return Err(InvalidSetting::new("member", member.name, "added to a layer with a pool"));
        };
        let (name, destination) = pool.add(root, &member.name, member.plan, overall.clone())?;
        services.insert(name, member.service);
        let elapsed = root.context.elapsed();
        if root.gate(elapsed) == Gate::Paused {
            destination.hold(None, elapsed);
        }
        Ok(Handle::of(self.router.clone(), destination))
    }

    /// Takes a member out of the pool at once, and returns whether it was there. Requests that are
    /// in flight go on.
    ///
    /// The future gives its unspent quota back to the store, which keeps its progress until
    /// [`Handle::forget_member`].
    ///
    /// # Errors
    ///
    /// If the store fails. The member is out of the pool all the same.
    pub fn remove_member(
        &self,
        name: &str,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send + use<D, I, C, H> {
        let mut originals = self.dedicated.lock();
        let destination = self.router.pool.as_ref().and_then(|pool| pool.remove(name));
        let service = match &mut *originals {
            Originals::Pool(services) => services.remove(name),
            Originals::One(_) => None,
        };
        drop((originals, service));
        let removed = destination.map(|it| Removed::new(Handle::of(self.router.clone(), it)));
        async move {
            let Some(removed) = removed else { return Ok(false) };
            removed.0.sync().await.map(|()| true)
        }
    }
}

/// A member that has left its pool. It lets go of the store when it is dropped.
struct Removed(Handle);

impl Removed {
    fn new(member: Handle) -> Self {
        member.stop();
        Self(member)
    }
}

impl Drop for Removed {
    fn drop(&mut self) {
        self.0.release_store();
    }
}

impl<S, D: Clone, I: Clone, C: Clone, H: Clone> Layer<S> for WarmupRoutingLayer<D, I, C, H> {
    type Service = WarmupRouting<S, D, I, C, H>;

    fn layer(&self, inner: S) -> Self::Service {
        let Self { dedicated, router, inspector, classifier, hook } = self.clone();
        let dedicated = Dedicated::new(dedicated);
        WarmupRouting {
            inner,
            dedicated,
            router,
            inspector,
            classifier,
            hook,
            ready: None,
            shared_error: None,
        }
    }
}
