//! The two ways to wait, as type parameters.

use crate::{request::AnyRequest, sealed::Sealed};

/// Requests wait in `poll_ready`: the caller is slowed and never refused.
///
/// The inner service need not be `Clone`, and its error type is unchanged. This suits pipelines,
/// `call_all`, `LoadShed` and `Balance`.
///
/// A service that is ready and does not call loses its turn to those who wait, after the layer's
/// `grace`. If it calls later without polling again, it goes at once, and later turns repay that.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Backpressure;

/// Requests wait in the response future, in a bounded queue with a timeout.
///
/// A request that doesn't fit fails with [`Rejected`](crate::Rejected), so a pipeline that must
/// lose nothing wants [`Backpressure`] instead. This suits many independent callers. The inner
/// service must be `Clone`, and errors are [`BoxError`](crate::BoxError).
///
/// `I` says what the layer reads from each request: see [`Inspect`](crate::Inspect).
#[derive(Clone, Copy, Debug)]
pub struct Queue<I = AnyRequest>(pub(crate) I);

/// [`Backpressure`] or a [`Queue`], for code that takes a builder in either mode. It is sealed.
pub trait Mode: Sealed {
    /// What is read from requests.
    type Inspector;

    #[doc(hidden)]
    fn into_queue(self) -> Queue<Self::Inspector>;

    #[doc(hidden)]
    fn inspector(&self) -> &Self::Inspector;
}

impl Mode for Backpressure {
    type Inspector = AnyRequest;

    fn into_queue(self) -> Queue {
        Queue(AnyRequest)
    }

    fn inspector(&self) -> &AnyRequest {
        &AnyRequest
    }
}

impl<I> Mode for Queue<I> {
    type Inspector = I;

    fn into_queue(self) -> Self {
        self
    }

    fn inspector(&self) -> &I {
        &self.0
    }
}
