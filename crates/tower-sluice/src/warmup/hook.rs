//! Telling the caller which backend served a request.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

use crate::{BoxError, macros::debug_fields};

/// One of a router's two sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    /// The wrapped service.
    Shared,
    /// The one that is being warmed up, or a member of the pool.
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

/// The name of a pool's member. It is text, and cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberName(Arc<str>);

impl MemberName {
    pub(super) fn new(name: &str) -> Self {
        Self(name.into())
    }
}

impl Deref for MemberName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for MemberName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for MemberName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for MemberName {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

/// Sees each result, with the backend that it came from. Closures implement it: see
/// [`Builder::on_result`](super::Builder::on_result) for an example.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a hook for responses of type `{T}`",
    note = "a closure must take `Backend` and `&mut Result<{T}, BoxError>`"
)]
pub trait Hook<T>: Clone {
    /// Called once for each request that a backend answered, before the caller gets `result`.
    fn on_result(&self, backend: Backend, result: &mut Result<T, BoxError>);

    /// Called next, if a member of a pool answered. By default it does nothing.
    fn on_member(&self, _member: &MemberName, _result: &mut Result<T, BoxError>) {}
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

/// The [`Hook`] `H`, and the closure that was given to [`on_member`](super::Builder::on_member).
#[derive(Clone)]
pub struct OnMember<H, F> {
    pub(super) hook: H,
    pub(super) on_member: F,
}

debug_fields!(OnMember < H, F > {});

impl<T, H, F> Hook<T> for OnMember<H, F>
where
    H: Hook<T>,
    F: Fn(&MemberName, &mut Result<T, BoxError>) + Clone,
{
    fn on_result(&self, backend: Backend, result: &mut Result<T, BoxError>) {
        self.hook.on_result(backend, result);
    }

    fn on_member(&self, member: &MemberName, result: &mut Result<T, BoxError>) {
        self.hook.on_member(member, result);
        (self.on_member)(member, result);
    }
}
