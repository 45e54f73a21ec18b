//! The `RateLimit` and `RateLimit-Policy` headers of the IETF's draft.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::leaky_bucket::Remaining;

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const LIMIT: HeaderName = HeaderName::from_static("ratelimit");

/// The largest integer in a structured field (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// Both headers are lists, so what a handler or another layer has put there stays.
pub(super) fn append(headers: &mut HeaderMap, name: &str, remaining: Remaining) {
    let Remaining { rate, units, reset } = remaining;
    // The window is in whole seconds, so 5 in 100 ms becomes 50 in 1 s.
    let window = whole_seconds(rate.period());
    let quota = (rate.units_in(Duration::from_secs(window)) as u64).min(MAX_INTEGER);
    let (name, left, reset) = (quoted(name), units.min(quota), whole_seconds(reset));
    let values = [
        (POLICY, format!("{name};q={quota};w={window}")),
        (LIMIT, format!("{name};r={left};t={reset}")),
    ];
    for (header, value) in values {
        headers.append(header, HeaderValue::try_from(value).expect("it is printable ASCII"));
    }
}

/// Rounded up, and at least 1.
pub(super) fn whole_seconds(span: Duration) -> u64 {
    span.as_secs().saturating_add((span.subsec_nanos() > 0).into()).clamp(1, MAX_INTEGER)
}

/// A structured field's string, which can hold only printable ASCII.
fn quoted(text: &str) -> String {
    let printable = text.replace(|it: char| !matches!(it, ' '..='~'), "?");
    format!("\"{}\"", printable.replace('\\', "\\\\").replace('"', "\\\""))
}
