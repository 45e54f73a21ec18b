//! The verdict on a gRPC status. It is here since a held body reads one from its trailers.

use std::time::Duration;

use http::HeaderMap;
use tonic::{Code, Status};

use crate::Outcome;

pub(crate) const PUSHBACK: &str = "grpc-retry-pushback-ms";
pub(crate) const TONIC_TIMEOUT: &str = "Timeout expired";

/// The verdict on headers or trailers, if they have a status.
pub(crate) fn judge_status(headers: &HeaderMap) -> Option<Outcome> {
    let code = Code::from_bytes(headers.get(Status::GRPC_STATUS)?.as_bytes());
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    // The message is percent-encoded, though servers differ on whether that includes spaces.
    let is_timeout =
        || text("grpc-message").is_some_and(|it| matches!(it, "Timeout%20expired" | TONIC_TIMEOUT));
    Some(judge(code, code == Code::Cancelled && is_timeout(), text(PUSHBACK)))
}

pub(crate) fn judge(code: Code, is_timeout: bool, pushback: Option<&str>) -> Outcome {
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
