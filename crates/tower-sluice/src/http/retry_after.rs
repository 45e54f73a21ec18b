//! The `Retry-After` header, and its relatives in milliseconds.

use std::time::Duration;

use http::{HeaderMap, header::RETRY_AFTER};

use super::headers::{number, server_time};
use crate::clock::seconds;

const IN_MILLISECONDS: [&str; 2] = ["retry-after-ms", "x-ms-retry-after-ms"];

/// The delay that a response asks for: seconds or a date. Garbage is `None`, and the past is zero.
/// Of several values the longest counts, and one in milliseconds is the more exact.
pub(super) fn parse(headers: &HeaderMap) -> Option<Duration> {
    let values = |name| headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
    let longest = |list: &str, unit: f64| {
        let mut numbers = list.split(',').map(number);
        numbers.try_fold(0.0, |longest, it| Some(it?.max(longest))).map(|it| seconds(it * unit))
    };
    let until_date = |date: &str| {
        let retry_at = httpdate::parse_http_date(date.trim()).ok()?;
        Some(retry_at.duration_since(server_time(headers)).unwrap_or_default())
    };
    let exact = IN_MILLISECONDS.into_iter().flat_map(values).filter_map(|it| longest(it, 1e-3));
    // The standard has only whole seconds, but some servers send fractions.
    exact.max().or_else(|| {
        values(RETRY_AFTER.as_str())
            .filter_map(|it| longest(it, 1.0).or_else(|| until_date(it)))
            .max()
    })
}
