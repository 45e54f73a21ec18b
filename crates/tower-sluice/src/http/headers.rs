//! Reading numbers and times from response headers.

use std::time::SystemTime;

use http::{HeaderMap, header::DATE};

/// The first value of a header, trimmed.
pub(super) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

/// A number in plain digits, which may have a fraction.
pub(super) fn number(text: &str) -> Option<f64> {
    let text = text.trim();
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

/// The time on the server's own clock if it tells us that, so that skew doesn't matter.
pub(super) fn server_time(headers: &HeaderMap) -> SystemTime {
    let date = text(headers, DATE.as_str()).and_then(|date| httpdate::parse_http_date(date).ok());
    date.unwrap_or_else(SystemTime::now)
}
