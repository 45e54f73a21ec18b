//! The gRPC classifier.

use std::{error::Error, time::Duration};

use http::{HeaderMap, Response};
use tonic::{Code, ConnectError, Status, TimeoutExpired};

use crate::{
    Classify, Outcome,
    error::{as_error, causes},
    http::HttpClassifier,
};

const PUSHBACK: &str = "grpc-retry-pushback-ms";
const TONIC_TIMEOUT: &str = "Timeout expired";

/// Classifies gRPC responses by their `grpc-status`, and tonic's errors.
///
/// | Result | Outcome |
/// |---|---|
/// | `OK` | success |
/// | `RESOURCE_EXHAUSTED`, `UNAVAILABLE`, `DEADLINE_EXCEEDED` | overload, with the delay in `grpc-retry-pushback-ms` |
/// | tonic's own timeout, which it reports as `CANCELLED` | overload |
/// | any other status | ignored |
/// | no status in the headers | as for [HTTP](HttpClassifier) |
///
/// A classifier sees only the headers. The adaptive limit's `.grpc()` also reads the trailers.
/// To keep back-pressure, pass `GrpcClassifier::default()` to a builder's `classifier`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GrpcClassifier;

impl<B, E: 'static> Classify<Response<B>, E> for GrpcClassifier {
    fn classify(&self, result: &Result<Response<B>, E>) -> Outcome {
        let verdict = match result {
            Ok(response) => judge_status(response.headers()),
            Err(error) => {
                as_error(error).and_then(|error| causes(error).find_map(judge_tonic_error))
            }
        };
        verdict.unwrap_or_else(|| HttpClassifier.classify(result))
    }
}

/// The verdict on headers or trailers, if they have a status.
pub(crate) fn judge_status(headers: &HeaderMap) -> Option<Outcome> {
    let code = Code::from_bytes(headers.get(Status::GRPC_STATUS)?.as_bytes());
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    // The message is percent-encoded, though servers differ on whether that includes spaces.
    let is_timeout =
        || text("grpc-message").is_some_and(|it| matches!(it, "Timeout%20expired" | TONIC_TIMEOUT));
    Some(judge(code, code == Code::Cancelled && is_timeout(), text(PUSHBACK)))
}

fn judge_tonic_error(error: &(dyn Error + 'static)) -> Option<Outcome> {
    if error.is::<TimeoutExpired>() || error.is::<ConnectError>() {
        return Some(Outcome::OVERLOAD);
    }
    // An unknown status says nothing, but its source may: a connection that was reset, say.
    let status = error.downcast_ref::<Status>().filter(|status| status.source().is_none())?;
    let pushback = status.metadata().get(PUSHBACK).and_then(|value| value.to_str().ok());
    Some(judge(status.code(), status.message() == TONIC_TIMEOUT, pushback))
}

fn judge(code: Code, is_timeout: bool, pushback: Option<&str>) -> Outcome {
    // A negative or malformed pushback means "don't retry", which is for a retry layer to act on.
    let retry_after =
        pushback.and_then(|millis| millis.trim().parse().ok()).map(Duration::from_millis);
    match code {
        Code::Ok => Outcome::Success,
        Code::ResourceExhausted | Code::Unavailable | Code::DeadlineExceeded => {
            Outcome::Overload { retry_after }
        }
        Code::Cancelled if is_timeout => Outcome::Overload { retry_after },
        _ => Outcome::Ignore,
    }
}
