//! A [`Rate`] as text, in the syntax of config files.

use std::{fmt, str::FromStr, time::Duration};

use super::Rate;
use crate::{InvalidSetting, cost::Unit};

pub(crate) const ALLOWED: &str = "a rate such as 100/s, 5 per minute, 1/250ms, 100/s burst 20 or \
                       500 requests/min, above 0 and at most 1,000,000,000 a second";

/// The units that a period is printed in, longest first.
const TIME_UNITS: [(Duration, &str); 6] = [
    (Duration::from_secs(86_400), "d"),
    (Duration::from_secs(3_600), "h"),
    (Duration::from_secs(60), "min"),
    (Duration::from_secs(1), "s"),
    (Duration::from_millis(1), "ms"),
    (Duration::from_micros(1), "us"),
];

/// Prints the form that [`FromStr`] reads, such as `500 requests/min burst 20`.
///
/// It leaves out [`is_strict`](Rate::is_strict), which is a setting of the bucket.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = match self.unit() {
            Unit::Cost => "",
            Unit::Requests => " requests",
            Unit::Input => " input",
            Unit::Output => " output",
        };
        let nanos = self.period().as_nanos();
        let (count, time_unit) = TIME_UNITS
            .into_iter()
            .find(|(length, _)| nanos.is_multiple_of(length.as_nanos()))
            .map_or((nanos, "ns"), |(length, name)| (nanos / length.as_nanos(), name));
        let count = if count == 1 { String::new() } else { count.to_string() };
        let burst = self.own_burst().map(|burst| format!(" burst {burst}")).unwrap_or_default();
        f.pad(&format!("{}{counted}/{count}{time_unit}{burst}", self.quota()))
    }
}

/// Reads a rate as config files write it: see [`Rate`](Rate#as-text).
impl FromStr for Rate {
    type Err = InvalidSetting;

    fn from_str(text: &str) -> Result<Self, InvalidSetting> {
        parse_rate(&text.trim().to_lowercase())
            .filter(|rate| rate.validate().is_ok())
            .ok_or_else(|| InvalidSetting::new("rate", text, ALLOWED))
    }
}

fn parse_rate(text: &str) -> Option<Rate> {
    let (text, burst) = match text.split_once("burst") {
        Some((rate, burst)) => {
            let burst = parse_whole(burst.trim_start_matches([':', '=', ' ']))?;
            (rate.trim_end_matches([',', ' ']), Some(burst))
        }
        None => (text, None),
    };
    let (quota, period) = text.split_once('/').or_else(|| text.split_once(" per "))?;
    let (quota, unit) = match quota.trim().split_once(' ') {
        Some((quota, unit)) => (quota, parse_unit(unit)?),
        None => (quota.trim(), Unit::Cost),
    };
    let period = period.trim();
    let period = parse_duration(period).or_else(|| parse_duration(&format!("1{period}")))?;
    // A fraction is scaled up to a whole quota: 0.5/s is 5 per 10 s.
    let rate = (0..=4).find_map(|digits| {
        let quota = parse_whole(quota).or_else(|| parse_whole(&format!("{quota}e{digits}")))?;
        Some(Rate::new(quota, period.checked_mul(10_u32.pow(digits))?))
    })?;
    Some(burst.map_or(rate, |burst| rate.with_burst(burst)).counting(unit))
}

fn parse_unit(word: &str) -> Option<Unit> {
    match word.trim().replace(['-', ' '], "_").as_str() {
        "requests" | "request" | "req" => Some(Unit::Requests),
        "tokens" | "units" => Some(Unit::Cost),
        "input" | "input_tokens" => Some(Unit::Input),
        "output" | "output_tokens" => Some(Unit::Output),
        _ => None,
    }
}

/// Reads a whole number, which may be written as `1_000`, `1000.0` or `1e3`.
fn parse_whole(text: &str) -> Option<u64> {
    let text = text.replace('_', "");
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..u64::MAX as f64).contains(number);
    text.parse().ok().or_else(|| text.parse().ok().filter(is_whole).map(|it: f64| it as u64))
}

/// Reads terms such as `1h 30m`. They are added here, because humantime's own sum can panic.
pub(crate) fn parse_duration(mut text: &str) -> Option<Duration> {
    let mut sum = Duration::ZERO;
    loop {
        let unit_start = text.find(char::is_alphabetic).unwrap_or(text.len());
        let next_number = text[unit_start..].find(|it: char| it.is_ascii_digit());
        let (term, rest) = text.split_at(next_number.map_or(text.len(), |at| unit_start + at));
        sum = sum.checked_add(humantime::parse_duration(term).ok()?)?;
        if rest.is_empty() {
            return Some(sum);
        }
        text = rest;
    }
}
