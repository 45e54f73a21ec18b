//! The `[traffic]` table.

use std::time::Duration;

use serde::Deserialize;

use super::{
    trace::Trace,
    values::{Count, Factor, PerSecond, Span, Time, Weight, Whole, words},
};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Traffic {
    pub pattern: Pattern,
    pub callers: Count,
    pub rate: Option<PerSecond>,
    pub bursts: Option<Bursts>,
    pub surges: Option<Surges>,
    pub fan_out: Option<FanOut>,
    pub trace: Option<Trace>,
    pub classes: Vec<Class>,
    pub cost: Count,
    pub clients: Count,
    pub join_every: Time,
    pub clock_skew: Time,
    pub skewed: bool,
    pub greedy_neighbour: Whole,
    pub timeout: Option<Span>,
    pub outer_timeout: Option<Span>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            pattern: Pattern::Saturating,
            callers: Count(2_500),
            rate: None,
            bursts: None,
            surges: None,
            fan_out: None,
            trace: None,
            classes: Vec::new(),
            cost: Count(1),
            clients: Count(1),
            join_every: Time::default(),
            clock_skew: Time::default(),
            skewed: false,
            greedy_neighbour: Whole(0),
            timeout: None,
            outer_timeout: None,
        }
    }
}

words!(Pattern { Saturating = "saturating", Poisson = "poisson", Bursts = "bursts", Trace = "trace" });

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bursts {
    pub every: Span,
    pub length: Span,
    /// Left out, each burst comes at a random time in its period.
    pub at: Option<Time>,
    #[serde(default)]
    pub weekdays_only: bool,
}

/// The rate is `factor` times as high for the last `length` of each period.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Surges {
    pub every: Span,
    pub length: Span,
    pub factor: Factor,
}

impl Surges {
    /// The bursts that a surge adds to the steady rate.
    pub fn as_bursts(self) -> Bursts {
        let at = Some(Time(self.every.0.saturating_sub(self.length.0)));
        Bursts { every: self.every, length: self.length, at, weekdays_only: false }
    }
}

/// `size` more requests come at one instant, `every` so long.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FanOut {
    pub every: Span,
    pub size: Count,
}

/// A part of the traffic that is reported by itself.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Class {
    pub name: String,
    /// Its part of the arrivals, beside those of the other classes.
    pub share: Weight,
    pub tenant: Option<String>,
    pub weight: Option<Weight>,
    #[serde(default)]
    pub priority: Priority,
}

words!(
    #[derive(Default)]
    Priority { Critical = "critical", High = "high", #[default] Normal = "normal", Low = "low" }
);

impl From<Priority> for tower_sluice::Priority {
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Critical => Self::Critical,
            Priority::High => Self::High,
            Priority::Normal => Self::Normal,
            Priority::Low => Self::Low,
        }
    }
}

impl Class {
    /// The index of the class that a uniform `draw` from 0 to 1 falls in.
    pub fn pick(classes: &[Self], draw: f64) -> u16 {
        let mut left = draw * classes.iter().map(|it| it.share.0).sum::<f64>();
        let index = classes.iter().position(|it| {
            left -= it.share.0;
            left < 0.0
        });
        index.unwrap_or(0) as u16
    }
}

impl Traffic {
    /// Whether requests arrive by themselves, however long the earlier ones take.
    pub fn is_open_loop(&self) -> bool {
        self.pattern != Pattern::Saturating
    }

    /// About how many requests open-loop traffic makes in `span`.
    pub fn expected_requests(&self, span: Duration) -> f64 {
        let duty = |it: Bursts| it.length.0.div_duration_f64(it.every.0);
        let surge = self.surges.map_or(0.0, |it| duty(it.as_bursts()) * (it.factor.0 - 1.0));
        let rate = self.rate.map_or(0.0, |it| it.0) * (self.bursts.map_or(1.0, duty) + surge);
        let fanned_out =
            self.fan_out.map_or(0.0, |it| span.div_duration_f64(it.every.0) * it.size.0 as f64);
        let replayed = self.trace.as_ref().map_or(0, |it| it.arrivals.len());
        rate * span.as_secs_f64() + fanned_out + replayed as f64
    }
}
