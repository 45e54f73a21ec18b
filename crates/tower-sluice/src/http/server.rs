//! The classifier for a limit in front of a server's own handlers.

use std::error::Error;

use crate::{
    Classify, Outcome,
    error::{as_error, causes},
};

/// Judges a server's own handlers by the time that they take, and never by what they answer.
///
/// A handler's 429 or 500 is about one caller or one route, and says nothing of the server's load.
///
/// | Result | Outcome |
/// |---|---|
/// | any response | success |
/// | the error of tower's or tokio's timeout | overload, with no delay |
/// | any other error | ignored |
///
/// The builder's `.http_server()` and `.grpc_server()` use it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServerClassifier;

impl<B, E: 'static> Classify<http::Response<B>, E> for ServerClassifier {
    fn classify(&self, result: &Result<http::Response<B>, E>) -> Outcome {
        match result.as_ref().map_err(|error| as_error(error)) {
            Ok(_) => Outcome::Success,
            Err(Some(error)) if causes(error).any(is_timeout) => Outcome::OVERLOAD,
            Err(_) => Outcome::Ignore,
        }
    }
}

pub(super) fn is_timeout(error: &(dyn Error + 'static)) -> bool {
    error.is::<tower::timeout::error::Elapsed>() || error.is::<tokio::time::error::Elapsed>()
}
