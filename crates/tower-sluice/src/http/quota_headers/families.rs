//! The providers' own headers: mostly a limit, what remains of it, and a reset.

use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;

use crate::{
    Quota, Unit,
    clock::seconds,
    http::headers::{number, server_time, text},
    leaky_bucket::rate_text::parse_duration,
};

/// A reset above this is a time since the epoch. As a delay, it would be over 31 years.
const EPOCH_SECONDS: f64 = 1e9;
/// And one above this is that in milliseconds.
const EPOCH_MILLISECONDS: f64 = 1e12;
/// What GitHub asks of a client that has run out and is told nothing more.
const UNKNOWN_RESET: Duration = Duration::from_secs(60);
/// A reset that is no further in the past than this is about to come, by the server's clock.
const MAX_SKEW: Duration = Duration::from_secs(5);
/// Shopify's buckets, of any size, empty in this time.
const SHOPIFY_DRAIN: Duration = Duration::from_secs(20);

struct Family {
    limit: &'static str,
    remaining: &'static str,
    /// The first that is there counts.
    resets: [&'static str; 2],
    unit: Unit,
    refills: bool,
}

macro_rules! family {
    ($before:literal _ $after:literal, $unit:ident, refills: $refills:literal) => {
        Family {
            limit: concat!($before, "limit", $after),
            remaining: concat!($before, "remaining", $after),
            resets: [concat!($before, "reset-after", $after), concat!($before, "reset", $after)],
            unit: Unit::$unit,
            refills: $refills,
        }
    };
}

const FAMILIES: [Family; 9] = [
    family!("ratelimit-" _ "", Requests, refills: false),
    family!("x-ratelimit-" _ "", Requests, refills: false),
    family!("x-rate-limit-" _ "", Requests, refills: false),
    family!("x-ratelimit-" _ "-requests", Requests, refills: true),
    family!("x-ratelimit-" _ "-tokens", Cost, refills: true),
    family!("anthropic-ratelimit-requests-" _ "", Requests, refills: true),
    family!("anthropic-ratelimit-tokens-" _ "", Cost, refills: true),
    family!("anthropic-ratelimit-input-tokens-" _ "", Input, refills: true),
    family!("anthropic-ratelimit-output-tokens-" _ "", Output, refills: true),
];

pub(super) fn quotas(headers: &HeaderMap) -> impl Iterator<Item = Quota> {
    FAMILIES.iter().filter_map(|family| family.read(headers)).chain(shopify(headers))
}

impl Family {
    fn read(&self, headers: &HeaderMap) -> Option<Quota> {
        // Older drafts list their policies after the number.
        let count = |name| Some(number(text(headers, name)?.split([',', ';']).next()?)? as u64);
        let (remaining, limit) = (count(self.remaining)?, count(self.limit));
        let reset = match self.resets.iter().find_map(|name| text(headers, name)) {
            Some(reset) => time_until(reset, headers)?,
            None => (remaining == 0).then_some(UNKNOWN_RESET)?,
        };
        Some(match limit.filter(|_| self.refills) {
            Some(limit) => Quota::refilling(self.unit, limit, remaining, reset),
            None => Quota::window(self.unit, limit, remaining, reset),
        })
    }
}

/// A reset as a delay or a point in time, in any of the providers' forms. The far past is `None`.
fn time_until(reset: &str, headers: &HeaderMap) -> Option<Duration> {
    let time = match number(reset) {
        Some(millis @ EPOCH_MILLISECONDS..) => UNIX_EPOCH.checked_add(seconds(millis / 1e3))?,
        Some(epoch @ EPOCH_SECONDS..) => UNIX_EPOCH.checked_add(seconds(epoch))?,
        Some(delay) => return Some(seconds(delay)),
        None => match humantime::parse_rfc3339(reset) {
            Ok(time) => time,
            Err(_) => return parse_duration(reset),
        },
    };
    match time.duration_since(server_time(headers)) {
        Ok(delay) => Some(delay),
        Err(past) => (past.duration() <= MAX_SKEW).then_some(Duration::ZERO),
    }
}

/// `32/40` is a bucket of 40 that holds 32.
fn shopify(headers: &HeaderMap) -> Option<Quota> {
    let (used, size) = text(headers, "x-shopify-shop-api-call-limit")?.split_once('/')?;
    let (used, size) = (number(used)? as u64, number(size)? as u64);
    let (remaining, share) = (size.checked_sub(used)?, used as f64 / size.max(1) as f64);
    Some(Quota::refilling(Unit::Requests, size, remaining, SHOPIFY_DRAIN.mul_f64(share)))
}
