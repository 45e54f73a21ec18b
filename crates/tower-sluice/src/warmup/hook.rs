//! Telling the caller which backend served a request.

use crate::BoxError;

/// One of a router's two backends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    /// The wrapped service.
    Shared,
    /// The one that is being warmed up.
    Dedicated,
}

impl Backend {
    /// The value of the `backend` label in metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Shared => "shared",
            Self::Dedicated => "dedicated",
        }
    }
}

/// Sees each result, with the backend that it came from. Closures implement it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a hook for responses of type `{T}`",
    note = "a closure must take `Backend` and `&mut Result<{T}, BoxError>`"
)]
pub trait Hook<T>: Clone {
    /// Called once for each request that a backend answered, before the caller gets `result`.
    fn on_result(&self, backend: Backend, result: &mut Result<T, BoxError>);
}

#[diagnostic::do_not_recommend]
impl<T, F: Fn(Backend, &mut Result<T, BoxError>) + Clone> Hook<T> for F {
    fn on_result(&self, backend: Backend, result: &mut Result<T, BoxError>) {
        self(backend, result);
    }
}

/// The default [`Hook`], which does nothing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct NoHook;

impl<T> Hook<T> for NoHook {
    fn on_result(&self, _: Backend, _: &mut Result<T, BoxError>) {}
}
