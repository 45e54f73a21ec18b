//! The layer.

use tower_layer::Layer;

use super::{AdaptiveConcurrencyLimit, Handle, UntilResponse};
use crate::{Backpressure, DefaultClassifier, admission::ServiceState, macros::debug_fields};

/// Limits the requests in flight, and finds the limit that a backend can take.
///
/// Its clones, and all the services that it makes, share one limit. `M` is the way to wait, `C`
/// the classifier and `H` how long a slot is held. See the [module's docs](super) for an example.
#[derive(Clone)]
pub struct AdaptiveConcurrencyLimitLayer<M = Backpressure, C = DefaultClassifier, H = UntilResponse>
{
    pub(crate) handle: Handle,
    pub(crate) mode: M,
    pub(crate) classifier: C,
    pub(crate) hold: H,
}

debug_fields!(AdaptiveConcurrencyLimitLayer < M, C, H > { handle });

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
            state: ServiceState::new(handle.limiters),
            mode,
            classifier,
            hold,
        }
    }
}
