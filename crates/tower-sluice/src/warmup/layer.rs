//! The layer.

use std::sync::Arc;

use tower_layer::Layer;

use super::{
    Builder, Handle, NoBackend, NoHook, WarmupRouting, router::Router, service::Dedicated,
};
use crate::{AnyRequest, DefaultClassifier, macros::debug_fields, sync::Mutex};

/// Moves traffic from the service that it wraps to the dedicated backend `D`, by a plan.
///
/// Its clones, and all the services that it makes, share one warm-up. `I` is what it reads from
/// requests, `C` the classifier and `H` the hook. See the [module's docs](super) for an example.
#[derive(Clone)]
pub struct WarmupRoutingLayer<D, I = AnyRequest, C = DefaultClassifier, H = NoHook> {
    pub(super) dedicated: Arc<Mutex<D>>,
    pub(super) router: Arc<Router>,
    pub(super) inspector: I,
    pub(super) classifier: C,
    pub(super) hook: H,
}

debug_fields!(WarmupRoutingLayer < D, I, C, H > {});

impl WarmupRoutingLayer<NoBackend> {
    /// Starts a builder. Only the dedicated backend is required.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl<D, I, C, H> WarmupRoutingLayer<D, I, C, H> {
    /// A handle to watch and steer the warm-up.
    pub fn handle(&self) -> Handle {
        Handle::new(self.router.clone())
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
