//! The gRPC classifier.

use std::error::Error;

use http::Response;
use tonic::{ConnectError, Status, TimeoutExpired};

use crate::{
    Classify, Outcome,
    error::{as_error, causes},
    http::{
        HttpClassifier,
        grpc_status::{PUSHBACK, TONIC_TIMEOUT, judge, judge_status},
    },
};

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

fn judge_tonic_error(error: &(dyn Error + 'static)) -> Option<Outcome> {
    if error.is::<TimeoutExpired>() || error.is::<ConnectError>() {
        return Some(Outcome::OVERLOAD);
    }
    // An unknown status says nothing, but its source may: a connection that was reset, say.
    let status = error.downcast_ref::<Status>().filter(|status| status.source().is_none())?;
    let pushback = status.metadata().get(PUSHBACK).and_then(|value| value.to_str().ok());
    Some(judge(status.code(), status.message() == TONIC_TIMEOUT, pushback))
}
