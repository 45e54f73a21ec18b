//! The layer.

use tower_layer::Layer;

use super::{Handle, LeakyBucket};
use crate::{DefaultClassifier, Queue, admission::ServiceState, macros::debug_fields};

/// Evens out the rate of requests.
///
/// Its clones, and all the services that it makes, share one bucket. `M` is the way to wait and
/// `C` the classifier. See the [module's docs](super) for an example.
#[derive(Clone)]
pub struct LeakyBucketLayer<M = Queue, C = DefaultClassifier> {
    pub(crate) handle: Handle,
    pub(crate) mode: M,
    pub(crate) classifier: C,
}

debug_fields!(LeakyBucketLayer < M, C > { handle });

impl<M, C> LeakyBucketLayer<M, C> {
    /// A handle to watch and change the bucket.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }
}

impl<S, M: Clone, C: Clone> Layer<S> for LeakyBucketLayer<M, C> {
    type Service = LeakyBucket<S, M, C>;

    fn layer(&self, inner: S) -> Self::Service {
        let Self { handle, mode, classifier } = self.clone();
        LeakyBucket { inner, state: ServiceState::new(handle.limiters), mode, classifier }
    }
}
