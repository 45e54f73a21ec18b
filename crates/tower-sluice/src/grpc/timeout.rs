//! The `grpc-timeout` header: up to eight digits, and a unit.

use std::time::Duration;

use tokio::time::Instant;

use crate::Inspect;

/// The request that tonic's clients and servers pass through their layers.
pub type GrpcRequest = http::Request<tonic::body::Body>;

const HEADER: &str = "grpc-timeout";
const MAX_DIGITS: u32 = 8;

/// Finest first, each with its nanoseconds.
const UNITS: [(char, u64); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];

/// Makes time in our queue count against the timeout.
pub(super) fn with_timeout(inspect: Inspect<GrpcRequest>) -> Inspect<GrpcRequest> {
    inspect
        .and_deadline(|request| Instant::now().checked_add(read(request)?))
        .and_shorten_timeout(shorten)
}

fn read(request: &GrpcRequest) -> Option<Duration> {
    let value = request.headers().get(HEADER)?.to_str().ok()?;
    let (digits, nanos) =
        UNITS.iter().find_map(|&(unit, nanos)| Some((value.strip_suffix(unit)?, nanos)))?;
    let is_valid =
        digits.len() <= MAX_DIGITS as usize && digits.bytes().all(|byte| byte.is_ascii_digit());
    Duration::from_nanos(nanos).checked_mul(digits.parse().ok().filter(|_| is_valid)?)
}

fn shorten(request: &mut GrpcRequest, waited: Duration) {
    let Some(left) = read(request).map(|timeout| timeout.saturating_sub(waited).as_nanos()) else {
        return;
    };
    let mut counts = UNITS.iter().map(|&(unit, nanos)| (left / u128::from(nanos), unit));
    let finest = counts.find(|&(count, _)| count < 10u128.pow(MAX_DIGITS));
    if let Some(Ok(value)) = finest.map(|(count, unit)| format!("{count}{unit}").parse()) {
        request.headers_mut().insert(HEADER, value);
    }
}
