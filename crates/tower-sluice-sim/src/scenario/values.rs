//! Values that check their own range, so that an error points at its line.

use std::{fmt, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{Error, Visitor},
};

/// Reads any scalar as text, so that `50` and `"50"` are the same, and parses it.
fn parse<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    allowed: &'static str,
    parse: fn(&str) -> Option<T>,
) -> Result<T, D::Error> {
    struct Text<T>(&'static str, fn(&str) -> Option<T>);

    impl<T> Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
            let value = self.1(&text.trim().to_lowercase());
            value
                .ok_or_else(|| E::custom(format_args!("found {text:?}, but it must be {}", self.0)))
        }

        fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(Text(allowed, parse))
}

macro_rules! value {
    ($name:ident($type:ty), $allowed:literal, $parse:expr) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
        pub struct $name(pub $type);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                parse(deserializer, $allowed, $parse).map(Self)
            }
        }
    };
}

/// Defines an enum that is written as one of some words, in any letter case.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:literal),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
        pub enum $name {
            $($(#[$variant_meta])* #[value(name = $word)] #[serde(rename = $word)] $variant),*
        }

        impl $name {
            #[allow(dead_code, reason = "not every word is printed")]
            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),* }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::scenario::values::word(deserializer, concat!("one of:" $(, " ", $word)*))
            }
        }
    };
}
pub(crate) use words;

pub fn word<'de, D: Deserializer<'de>, T: clap::ValueEnum>(
    deserializer: D,
    allowed: &'static str,
) -> Result<T, D::Error> {
    parse(deserializer, allowed, |text| T::from_str(&text.replace(['-', ' '], "_"), true).ok())
}

const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);

fn duration(text: &str, least: Duration) -> Option<Duration> {
    sum_of_terms(text).filter(|it| (least..=TEN_YEARS).contains(it))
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

fn number(text: &str, least: f64, most: f64) -> Option<f64> {
    let number = match text.strip_suffix('%') {
        Some(percent) => percent.trim().parse::<f64>().ok()? / 100.0,
        None => text.replace('_', "").parse().ok()?,
    };
    (least..=most).contains(&number).then_some(number)
}

fn whole(text: &str, least: f64, most: f64) -> Option<usize> {
    number(text, least, most).filter(|it| it.fract() == 0.0).map(|it| it as usize)
}

value!(Time(Duration), "a duration with a unit, such as 250ms or 5m, up to 10 years", |text| {
    duration(text, Duration::ZERO)
});
value!(
    Span(Duration),
    "a duration with a unit, such as 250ms or 5m, from 1us to 10 years",
    |text| { duration(text, Duration::from_micros(1)) }
);
value!(Count(usize), "a whole number from 1 to 1,000,000, with no commas", |text| whole(
    text, 1.0, 1e6
));
value!(Whole(usize), "a whole number from 0 to 1,000,000,000, with no commas", |text| whole(
    text, 0.0, 1e9
));
value!(Share(f64), "a share from 0 to 1, or a percentage", |text| number(text, 0.0, 1.0));
value!(Sigma(f64), "a number from 0 to 3", |text| number(text, 0.0, 3.0));
value!(Factor(f64), "a number from 1 to 1,000", |text| number(text, 1.0, 1e3));
value!(Weight(f64), "a number from 0.001 to 1,000, or a percentage", |text| number(
    text, 1e-3, 1e3
));
value!(Bound(f64), "a number of 0 or more, or a percentage", |text| number(text, 0.0, 1e12));
value!(
    PerSecond(f64),
    "a rate such as 100/s or 5/250ms, from 1 in 10 years to 1,000,000,000 a second",
    |text| {
        let (count, period) = text.split_once('/').or_else(|| text.split_once(" per "))?;
        let least = Duration::from_nanos(1);
        let period = duration(period.trim(), least)
            .or_else(|| duration(&format!("1{}", period.trim()), least))?;
        let rate = number(count.trim(), 0.0, 1e18)? / period.as_secs_f64();
        (1.0 / TEN_YEARS.as_secs_f64()..=1e9).contains(&rate).then_some(rate)
    }
);
