//! The HTTP classifier.

use std::{any::Any, error::Error, io};

use http::{HeaderMap, Response, StatusCode};

use super::{retry_after, server::is_timeout};
use crate::{
    Classify, Outcome,
    error::{as_error, causes},
};

/// Classifies HTTP responses and the errors of HTTP clients.
///
/// | Result | Outcome |
/// |---|---|
/// | 1xx, 2xx, 3xx | success |
/// | 408, 429, and 5xx except 501 | overload, with the delay in `Retry-After` |
/// | a timeout, or a refused, reset or closed connection | overload |
/// | other 4xx, 501, and other errors, such as those of the protocol | ignored |
///
/// It looks into `BoxError`, `io::Error`, and with their features the errors of hyper,
/// hyper-util and reqwest, whose responses it takes too. An error of any other type is opaque to it
/// and counts as overload; box it, or call [`classify_error`](Self::classify_error) from a closure.
///
/// The builders' `.http()` uses it. Elsewhere, make one with `HttpClassifier::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HttpClassifier;

impl HttpClassifier {
    /// The verdict on a response with this status and these headers.
    pub fn classify_response(&self, status: StatusCode, headers: &HeaderMap) -> Outcome {
        match status.as_u16() {
            ..400 => Outcome::Success,
            408 | 429 | 500 | 502..600 => {
                Outcome::Overload { retry_after: retry_after::parse(headers) }
            }
            _ => Outcome::Ignore,
        }
    }

    /// The verdict on an error, judged with its sources.
    pub fn classify_error(&self, error: &(dyn Error + 'static)) -> Outcome {
        if causes(error).any(signals_overload) { Outcome::OVERLOAD } else { Outcome::Ignore }
    }
}

impl<B, E: 'static> Classify<Response<B>, E> for HttpClassifier {
    fn classify(&self, result: &Result<Response<B>, E>) -> Outcome {
        match result {
            Ok(response) => self.classify_response(response.status(), response.headers()),
            Err(error) => judge_error(error),
        }
    }
}

pub(super) fn judge_error(error: &dyn Any) -> Outcome {
    as_error(error).map_or(Outcome::OVERLOAD, |error| HttpClassifier.classify_error(error))
}

fn signals_overload(error: &(dyn Error + 'static)) -> bool {
    use io::ErrorKind::*;

    #[cfg(feature = "reqwest")]
    if let Some(error) = error.downcast_ref::<reqwest::Error>() {
        // It has a status if it came from `error_for_status`.
        let verdict = error
            .status()
            .map(|status| HttpClassifier.classify_response(status, &HeaderMap::new()));
        return error.is_timeout() || verdict == Some(Outcome::OVERLOAD);
    }
    #[cfg(feature = "hyper")]
    if let Some(error) = error.downcast_ref::<hyper::Error>() {
        return error.is_timeout()
            || error.is_closed()
            || error.is_canceled()
            || error.is_incomplete_message();
    }
    match error.downcast_ref::<io::Error>() {
        Some(error) => matches!(
            error.kind(),
            TimedOut
                | ConnectionRefused
                | ConnectionReset
                | ConnectionAborted
                | NotConnected
                | BrokenPipe
                | UnexpectedEof
        ),
        None => is_timeout(error),
    }
}
