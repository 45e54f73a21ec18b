//! The layer.

use tower_layer::Layer;

use super::{AdaptiveConcurrencyLimit, Handle, UntilResponse};
use crate::{Backpressure, DefaultClassifier, admission::ServiceState, macros::debug_fields};

/// Limits the requests in flight, and finds the limit that a backend can take.
///
/// Its clones, and all the services that it makes, share one limit. `M` is the way to wait, `C`
/// the classifier and `H` how long a slot is held. The [module's docs](super) show the
/// defaults. This one is in queue mode, with no room to wait, so it refuses what is over the limit:
///
/// ```
/// use std::time::Duration;
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_sluice::{AdaptiveConcurrencyLimitLayer, Rejected};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let limit = AdaptiveConcurrencyLimitLayer::builder().queue(0, Duration::from_secs(1)).build()?;
/// let client = limit.layer(service_fn(|n: u32| async move { Ok::<_, BoxError>(n) }));
///
/// let permit = limit.acquire().await?; // takes the one slot that a new limit has
/// let error = client.clone().oneshot(1).await.unwrap_err();
/// assert!(Rejected::find(&*error).is_some());
///
/// drop(permit);
/// assert_eq!(client.oneshot(2).await?, 2);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct AdaptiveConcurrencyLimitLayer<M = Backpressure, C = DefaultClassifier, H = UntilResponse>
{
    pub(crate) handle: Handle,
    pub(crate) mode: M,
    pub(crate) classifier: C,
    pub(crate) hold: H,
}

debug_fields!(AdaptiveConcurrencyLimitLayer < M, C, H > { name: |it| it.handle.limiters.name() });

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
