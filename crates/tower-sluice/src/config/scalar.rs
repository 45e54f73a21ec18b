//! Single values, in the forms that people type them.

use std::{ops::RangeInclusive, time::Duration};

use crate::{
    concurrency::Bounds,
    leaky_bucket::{
        Rate,
        rate_text::{self, parse_duration},
    },
};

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
        parse_duration(&text.to_lowercase())
    }
}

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
    const ALLOWED: &'static str = rate_text::ALLOWED;
    const MAX_COUNT: usize = 32;

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}
