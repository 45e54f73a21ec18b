//! The `Retry-After` header.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap,
    header::{DATE, RETRY_AFTER},
};

/// The delay that a response asks for: seconds or a date. Garbage is `None`, and the past is zero.
pub(super) fn parse(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let value = text(RETRY_AFTER)?;
    // The standard has only whole seconds, but some servers send fractions.
    if value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return Some(Duration::try_from_secs_f64(value.parse().ok()?).unwrap_or(Duration::MAX));
    }
    let retry_at = httpdate::parse_http_date(value).ok()?;
    // Measured on the server's own clock if it tells us that, so that skew doesn't matter.
    let server_time = text(DATE).and_then(|date| httpdate::parse_http_date(date).ok());
    Some(retry_at.duration_since(server_time.unwrap_or_else(SystemTime::now)).unwrap_or_default())
}
