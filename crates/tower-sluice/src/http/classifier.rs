//! The HTTP classifier.

use std::{any::Any, error::Error, io};

use http::{HeaderMap, Response, StatusCode};

use super::{quota_headers::exhausted_for, retry_after, server::is_timeout};
use crate::{
    Classify, Outcome,
    error::{as_error, causes},
};

/// Classifies HTTP responses and the errors of HTTP clients.
///
/// | Result | Outcome |
/// |---|---|
/// | 1xx, 2xx, 3xx | success |
/// | 408, 429, and 5xx except 501 | overload, with any retry delay |
/// | 403 with a retry delay | overload, with that delay |
/// | a timeout, or a reset or closed connection | overload |
/// | a connection that can't be made: refused, unreachable, an unknown name or a bad certificate | overload |
/// | an HTTP/2 stream that the server refuses or resets, or `ENHANCE_YOUR_CALM` | overload |
/// | other 4xx, 501, a graceful `GOAWAY`, and other errors, such as those of the protocol | ignored |
///
/// The retry delay is in `retry-after-ms`, `x-ms-retry-after-ms` or `Retry-After`. For a 403 or 429
/// with none of those, it is the time to the reset of a [quota](super::QuotaHeaders) that has run out.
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
            code @ (403 | 429) => {
                match retry_after::parse(headers).or_else(|| exhausted_for(headers)) {
                    None if code == 403 => Outcome::Ignore,
                    retry_after => Outcome::Overload { retry_after },
                }
            }
            408 | 500 | 502..600 => Outcome::Overload { retry_after: retry_after::parse(headers) },
            _ => Outcome::Ignore,
        }
    }

    /// The verdict on an error, judged with its sources.
    pub fn classify_error(&self, error: &(dyn Error + 'static)) -> Outcome {
        #[cfg(feature = "hyper")]
        if let Some(verdict) = causes(error).find_map(|it| judge_http2(it.downcast_ref()?)) {
            return verdict;
        }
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

#[cfg(feature = "hyper")]
fn judge_http2(error: &h2::Error) -> Option<Outcome> {
    use h2::Reason;

    // It has no `source`, so what it wraps is found only here.
    if let Some(error) = error.get_io() {
        return Some(HttpClassifier.classify_error(error));
    }
    match error.reason()? {
        Reason::NO_ERROR => Some(Outcome::Ignore),
        Reason::REFUSED_STREAM | Reason::ENHANCE_YOUR_CALM => Some(Outcome::OVERLOAD),
        Reason::INTERNAL_ERROR | Reason::CANCEL if error.is_remote() => Some(Outcome::OVERLOAD),
        _ => None,
    }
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
    // reqwest's connections are made by this client too.
    #[cfg(feature = "hyper")]
    if let Some(error) = error.downcast_ref::<hyper_util::client::legacy::Error>() {
        return error.is_connect();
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
                | HostUnreachable
                | NetworkUnreachable
                | NetworkDown
                | BrokenPipe
                | UnexpectedEof
        ),
        None => is_timeout(error),
    }
}
