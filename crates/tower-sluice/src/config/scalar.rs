//! Single values, in the forms that people type them.

use std::{ops::RangeInclusive, time::Duration};

use crate::{Unit, concurrency::Bounds, leaky_bucket::Rate};

/// A value that is written as one word, number or phrase.
pub(super) trait Scalar: Sized {
    /// Completes "it must be ...".
    const ALLOWED: &'static str;
    /// The most of these that one list or table may have.
    const MAX_COUNT: usize = usize::MAX;

    /// `text` is trimmed.
    fn parse(text: &str) -> Option<Self>;
}

/// Folds the ways to write a key or a word: `Max-Wait` is `max_wait`.
pub(super) fn normalize(word: &str) -> String {
    word.trim_start_matches('\u{feff}').trim().to_lowercase().replace(['-', ' '], "_")
}

/// Implements [`Scalar`] for an enum that is written as one of some words.
macro_rules! words {
    ($type:ty, $allowed:literal, { $($word:pat => $value:expr),* $(,)? }) => {
        impl $crate::config::scalar::Scalar for $type {
            const ALLOWED: &'static str = $allowed;

            fn parse(text: &str) -> Option<Self> {
                match $crate::config::scalar::normalize(text).as_str() {
                    $($word => Some($value),)*
                    _ => None,
                }
            }
        }
    };
}
pub(super) use words;

words!(bool, "true or false", { "true" | "yes" | "on" => true, "false" | "no" | "off" => false });

impl Scalar for String {
    const ALLOWED: &'static str = "text";
    /// The only table of texts is `labels`, and each metric has a copy of it.
    const MAX_COUNT: usize = 100;

    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }
}

impl Scalar for f64 {
    const ALLOWED: &'static str = "a number, such as 0.5";

    fn parse(text: &str) -> Option<Self> {
        text.replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
    }
}

/// The number before a percent sign.
pub(super) fn percentage(text: &str) -> Option<f64> {
    f64::parse(text.strip_suffix('%')?.trim())
}

impl Scalar for u64 {
    const ALLOWED: &'static str = "a whole number, 0 or more, with no commas";

    fn parse(text: &str) -> Option<Self> {
        let is_whole =
            |number: &f64| number.fract() == 0.0 && (0.0..u64::MAX as f64).contains(number);
        let exact = text.replace('_', "").parse().ok();
        exact.or_else(|| f64::parse(text).filter(is_whole).map(|number| number as u64))
    }
}

impl Scalar for usize {
    const ALLOWED: &'static str = u64::ALLOWED;

    fn parse(text: &str) -> Option<Self> {
        u64::parse(text)?.try_into().ok()
    }
}

impl Scalar for u32 {
    const ALLOWED: &'static str = "a whole number from 0 to 4 billion, with no commas";

    fn parse(text: &str) -> Option<Self> {
        u64::parse(text)?.try_into().ok()
    }
}

impl Scalar for Duration {
    const ALLOWED: &'static str = "a duration with a unit, such as 250ms, 5s or 1h 30m";

    fn parse(text: &str) -> Option<Self> {
        sum_of_terms(&text.to_lowercase())
    }
}

/// Adds up terms such as `1h` and `30m`. humantime gets one at a time, as its own sum can panic.
fn sum_of_terms(text: &str) -> Option<Duration> {
    let (mut total, mut rest) = (Duration::ZERO, text);
    loop {
        let unit = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let next = rest[unit..].find(|it: char| it.is_ascii_digit());
        let (term, after) = rest.split_at(next.map_or(rest.len(), |next| unit + next));
        total = total.checked_add(humantime::parse_duration(term).ok()?)?;
        if after.is_empty() {
            return Some(total);
        }
        rest = after;
    }
}

words!(Unit, "requests, tokens, input or output", {
    "requests" | "request" | "req" => Self::Requests,
    "tokens" | "units" => Self::Cost,
    "input" | "input_tokens" => Self::Input,
    "output" | "output_tokens" => Self::Output,
});

impl Scalar for RangeInclusive<usize> {
    const ALLOWED: &'static str =
        "a limit such as 4, or bounds such as 2 to 8, from 1 to 1,000,000";

    fn parse(text: &str) -> Option<Self> {
        let text = text.to_lowercase();
        let ends = ["to", "..=", "-", "\u{2013}"].iter().find_map(|word| text.split_once(word));
        let (min, max) = ends.unwrap_or((&text, &text));
        let bounds = Bounds::new(usize::parse(min.trim())?, usize::parse(max.trim())?).ok()?;
        Some(bounds.min..=bounds.max)
    }
}

impl Scalar for Rate {
    const ALLOWED: &'static str = "a rate such as 100/s, 5 per minute, 1/250ms, 100/s burst 20 or \
                                   500 requests/min, above 0 and at most 1,000,000,000 a second";
    const MAX_COUNT: usize = 32;

    fn parse(text: &str) -> Option<Self> {
        let text = text.to_lowercase();
        let (text, burst) = match text.split_once("burst") {
            Some((rate, burst)) => {
                let burst = u64::parse(burst.trim_start_matches([':', '=', ' ']))?;
                (rate.trim_end_matches([',', ' ']), Some(burst))
            }
            None => (text.as_str(), None),
        };
        let (quota, period) = text.split_once('/').or_else(|| text.split_once(" per "))?;
        let (quota, unit) = match quota.trim().split_once(' ') {
            Some((quota, unit)) => (quota, Unit::parse(unit)?),
            None => (quota.trim(), Unit::Cost),
        };
        let period = period.trim();
        let period = Duration::parse(period).or_else(|| Duration::parse(&format!("1{period}")))?;
        // 0.5/s is 5 per 10 s.
        let rate = [1, 10, 100, 1_000, 10_000].into_iter().find_map(|scale: u32| {
            let quota =
                u64::parse(quota).or_else(|| u64::parse(&format!("{quota}e{}", scale.ilog10())))?;
            Some(Self::new(quota, period.checked_mul(scale)?))
        })?;
        let rate = burst.map_or(rate, |burst| rate.with_burst(burst)).counting(unit);
        rate.validate().is_ok().then_some(rate)
    }
}
