//! The layer.

use tower_layer::Layer;

use super::{AdaptiveConcurrencyLimit, Builder, Handle, UntilResponse};
use crate::{Backpressure, DefaultClassifier, macros::debug_fields, wait::Entrance};

/// Limits the requests in flight, and finds the limit that a backend can take.
///
/// Its clones, and all the services that it makes, share one limit. `M` is the way to wait, `C`
/// the classifier and `H` how long a slot is held. See the [module's docs](super) for an example.
#[derive(Clone)]
pub struct AdaptiveConcurrencyLimitLayer<M = Backpressure, C = DefaultClassifier, H = UntilResponse>
{
    pub(super) handle: Handle,
    pub(super) mode: M,
    pub(super) classifier: C,
    pub(super) hold: H,
}

debug_fields!(AdaptiveConcurrencyLimitLayer < M, C, H > { handle });

impl AdaptiveConcurrencyLimitLayer {
    /// Starts a builder. Every setting has a default.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl<M, C, H> AdaptiveConcurrencyLimitLayer<M, C, H> {
    /// A handle to watch and change the limit.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }
}

impl<S, M: Clone, C: Clone, H: Clone> Layer<S> for AdaptiveConcurrencyLimitLayer<M, C, H> {
    type Service = AdaptiveConcurrencyLimit<S, M, C, H>;

    fn layer(&self, inner: S) -> Self::Service {
        let Self { handle, mode, classifier, hold } = self.clone();
        AdaptiveConcurrencyLimit {
            inner,
            entrance: Entrance::new(handle.limiters),
            mode,
            classifier,
            hold,
        }
    }
}
