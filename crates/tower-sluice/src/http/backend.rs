//! Marking responses with the backend that served them.

use crate::{
    BoxError,
    warmup::{Backend, Hook, MemberName},
};

/// A warm-up [`Hook`] that puts the [`Backend`] in each response's extensions, and for a pool the
/// [`MemberName`]: `.on_result(BackendExtension::default())`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct BackendExtension;

impl<B> Hook<http::Response<B>> for BackendExtension {
    fn on_result(&self, backend: Backend, result: &mut Result<http::Response<B>, BoxError>) {
        if let Ok(response) = result {
            response.extensions_mut().insert(backend);
        }
    }

    fn on_member(&self, member: &MemberName, result: &mut Result<http::Response<B>, BoxError>) {
        if let Ok(response) = result {
            response.extensions_mut().insert(member.clone());
        }
    }
}
