//! One stage of a plan.

use std::time::Duration;

use crate::{InvalidSetting, clock::LONGEST_SPAN, error::require};

pub(super) const HOUR: Duration = Duration::from_secs(3_600);
pub(super) const DAY: Duration = Duration::from_secs(86_400);

/// Up to here, a count is exact as a float, which the controller needs.
const MAX_CAP: u64 = 1 << 53;

/// At most `limit` units per `window`. A request is one unit, unless the router has a `cost`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cap {
    /// The most that may go to the dedicated backend in one window.
    pub limit: u64,
    /// The length of a window.
    pub window: Duration,
}

impl Cap {
    /// The units a second that all of `caps` allow in the long run.
    pub(super) fn pace(caps: &[Self]) -> f64 {
        caps.iter().map(|cap| cap.per_second()).fold(f64::MAX, f64::min)
    }

    pub(super) fn per_second(self) -> f64 {
        self.limit as f64 / self.window.as_secs_f64()
    }
}

/// One step of a [`Plan`](super::Plan): one or more caps, which all hold at once.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    /// Shortest window first.
    caps: Vec<Cap>,
    pub(super) min_length: Option<Duration>,
}

impl Stage {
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
        Self { caps: vec![Cap { limit, window }], min_length: None }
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

    /// The stage with these limits and windows, if there are any.
    #[cfg(feature = "serde")]
    pub(crate) fn of(caps: impl IntoIterator<Item = (u64, Duration)>) -> Option<Self> {
        let mut caps = caps.into_iter();
        let first = caps.next().map(|(limit, window)| Self::per(limit, window))?;
        Some(caps.fold(first, |stage, (limit, window)| stage.and_per(limit, window)))
    }

    pub(super) fn scaled(&self, factor: f64) -> Self {
        let scale = |cap: &Cap| Cap { limit: (cap.limit as f64 * factor).round() as u64, ..*cap };
        Self { caps: self.caps.iter().map(scale).collect(), ..*self }
    }

    pub(super) fn validate(&self, index: usize) -> Result<(), InvalidSetting> {
        let name = |part| format!("stages[{index}].{part}");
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
