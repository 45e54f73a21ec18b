//! One stage of a plan.

use std::{fmt::Display, time::Duration};

use crate::{InvalidSetting, clock::LONGEST_SPAN, error::require};

pub(crate) const HOUR: Duration = Duration::from_secs(3_600);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);

/// Up to here, a count is exact as a float, which the controller needs.
const MAX_CAP: u64 = 1 << 53;

/// At most `limit` units per `window`. A request is one unit, unless the router has a `cost`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Cap {
    /// The most that may go to the dedicated backend in one window.
    pub limit: u64,
    /// The length of a window.
    pub window: Duration,
}

impl Cap {
    pub(crate) fn per_second(self) -> f64 {
        self.limit as f64 / self.window.as_secs_f64()
    }
}

/// How much a stage lets through. It finds the matching stage in another plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Allowance {
    percent: f64,
    /// The units a second that all of its caps allow in the long run.
    pace: f64,
}

impl Allowance {
    pub(crate) fn new(percent: Option<f64>, caps: &[Cap]) -> Self {
        let pace = caps.iter().map(|cap| cap.per_second()).fold(f64::MAX, f64::min);
        Self { percent: percent.unwrap_or(100.0), pace }
    }

    pub(crate) fn is_within(self, other: Self) -> bool {
        self.percent <= other.percent && self.pace <= other.pace
    }
}

/// One step of a [`Plan`](super::Plan): a percentage of the traffic, caps, or both. All hold at once.
///
/// ```
/// use tower_sluice::warmup::Stage;
///
/// let by_caps = Stage::per_day(9_000).and_per_hour(500);
/// let by_percent = Stage::percent(5.0).and_per_hour(20_000);
/// assert_eq!((by_caps.as_percent(), by_percent.as_percent()), (None, Some(5.0)));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Stage {
    /// Shortest window first.
    caps: Vec<Cap>,
    percent: Option<f64>,
    pub(crate) min_length: Option<Duration>,
}

impl Stage {
    /// Sends `percent` of the requests, which must be above 0 and at most 100.
    ///
    /// The stage ends once it has lasted its minimum length and has had the plan's
    /// [`min_successes`](super::Plan::min_successes). Caps that are added to it are not spread over
    /// their windows: the percentage is sent until one of them is spent.
    pub fn percent(percent: f64) -> Self {
        Self { caps: Vec::new(), percent: Some(percent), min_length: None }
    }

    /// At most `limit` an hour.
    pub fn per_hour(limit: u64) -> Self {
        Self::per(limit, HOUR)
    }

    /// At most `limit` a day.
    pub fn per_day(limit: u64) -> Self {
        Self::per(limit, DAY)
    }

    /// At most `limit` per `window`, which may be from 1 ms to 100 years long.
    pub fn per(limit: u64, window: Duration) -> Self {
        Self { caps: vec![Cap { limit, window }], percent: None, min_length: None }
    }

    /// Adds an hourly cap.
    pub fn and_per_hour(self, limit: u64) -> Self {
        self.and_per(limit, HOUR)
    }

    /// Adds a daily cap.
    pub fn and_per_day(self, limit: u64) -> Self {
        self.and_per(limit, DAY)
    }

    /// Adds a cap over another window.
    pub fn and_per(mut self, limit: u64, window: Duration) -> Self {
        self.caps.reserve_exact(1);
        self.caps.push(Cap { limit, window });
        self.caps.sort_by_key(|cap| cap.window);
        self
    }

    /// How long this stage lasts at least, in place of the plan's `min_stage_length`.
    pub fn min_length(self, length: Duration) -> Self {
        Self { min_length: Some(length), ..self }
    }

    /// The caps, shortest window first.
    pub fn caps(&self) -> &[Cap] {
        &self.caps
    }

    /// The percentage of requests, if the stage has one.
    pub fn as_percent(&self) -> Option<f64> {
        self.percent
    }

    /// The stage with this percentage and these limits and windows, unless it would have neither.
    #[cfg(feature = "serde")]
    pub(crate) fn of(
        percent: Option<f64>,
        caps: impl IntoIterator<Item = (u64, Duration)>,
    ) -> Option<Self> {
        let mut caps: Vec<_> =
            caps.into_iter().map(|(limit, window)| Cap { limit, window }).collect();
        caps.sort_by_key(|cap| cap.window);
        (percent.is_some() || !caps.is_empty()).then_some(Self { caps, percent, min_length: None })
    }

    pub(crate) fn allowance(&self) -> Allowance {
        Allowance::new(self.percent, &self.caps)
    }

    pub(crate) fn scaled(&self, factor: f64) -> Self {
        let scale = |cap: &Cap| Cap { limit: (cap.limit as f64 * factor).round() as u64, ..*cap };
        let percent = self.percent.map(|percent| (percent * factor).min(percent.max(100.0)));
        Self { caps: self.caps.iter().map(scale).collect(), percent, ..*self }
    }

    pub(crate) fn validate(&self, setting: impl Display) -> Result<(), InvalidSetting> {
        let name = |part| format!("{setting}.{part}");
        if let Some(percent) = self.percent {
            let is_valid = percent > 0.0 && percent <= 100.0;
            require(is_valid, &name("percent"), percent, "above 0, and at most 100")?;
        }
        for Cap { limit, window } in &self.caps {
            require((1..=MAX_CAP).contains(limit), &name("limit"), limit, "from 1 to 2^53")?;
            let lengths = Duration::from_millis(1)..=LONGEST_SPAN;
            require(lengths.contains(window), &name("window"), window, "from 1 ms to 100 years")?;
        }
        self.caps.windows(2).try_for_each(|pair| {
            let (first, second) = (pair[0].window, pair[1].window);
            require(first != second, &name("window"), first, "different for each cap of a stage")
        })
    }
}
