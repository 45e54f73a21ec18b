//! The layer.

use tower_layer::Layer;

use super::{Handle, LeakyBucket};
use crate::{DefaultClassifier, Queue, admission::ServiceState, macros::debug_fields};

/// Evens out the rate of requests.
///
/// Its clones, and all the services that it makes, share one bucket. `M` is the way to wait and
/// `C` the classifier. The [module's docs](super) show a refusal. Here requests wait:
///
/// ```
/// use std::time::Duration;
/// use tokio::time::Instant;
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_sluice::LeakyBucketLayer;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), BoxError> {
/// let bucket = LeakyBucketLayer::builder().rate(5, Duration::from_secs(1)).build()?;
/// let client = bucket.layer(service_fn(|()| async { Ok::<_, BoxError>(Instant::now()) }));
///
/// let first = client.clone().oneshot(()).await?;
/// let second = client.oneshot(()).await?;
/// assert_eq!(second - first, Duration::from_millis(200));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct LeakyBucketLayer<M = Queue, C = DefaultClassifier> {
    pub(crate) handle: Handle,
    pub(crate) mode: M,
    pub(crate) classifier: C,
}

debug_fields!(LeakyBucketLayer < M, C > { name: |it| it.handle.limiters.name() });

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
