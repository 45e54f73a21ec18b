//! What an algorithm tells the telemetry: why it acted, and what it measured.

use std::{fmt, time::Duration};

/// What an algorithm saw in one round of measurement. It goes to the layer's histograms.
///
/// Start from `Round::default()`, and assign the fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Round {
    /// The mean RTT of the round's successes, if it had any.
    pub mean_rtt: Option<Duration>,
    /// The RTT that the algorithm compared that with.
    pub baseline_rtt: Option<Duration>,
    /// Whether the requests in flight reached the limit.
    pub reached_limit: bool,
    /// Whether any request ended in overload.
    pub overloaded: bool,
}

/// Why the limit is what it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// It has not changed yet.
    Initial,
    /// The limit was in use and the backend kept up, so it rose.
    Growth,
    /// Round trips got slower. For [`Auto`](super::Auto): more requests in flight only queue.
    Latency,
    /// The backend refused or failed requests.
    Overload,
    /// Callers gave up on requests that were in flight, as an outer timeout does.
    Cancellations,
    /// A short dip, to test whether fewer requests in flight are faster.
    Probe,
    /// The backend asked for a pause.
    RetryAfter,
    /// The bounds were changed through the handle.
    Bounds,
    /// A reason of your own algorithm, as it should appear in the metric's label.
    Other(&'static str),
    /// The backend refuses requests that come too fast, so they are spaced.
    RateLimit,
    /// Requests that go unanswered had every slot, so more were let through.
    NoAnswer,
    /// Round trips were slower than the [target](super::Auto::target_rtt), and fewer requests in
    /// flight are faster.
    TargetRtt,
}

/// As its label in metrics.
#[cfg(feature = "serde")]
impl serde::Serialize for Reason {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl Reason {
    pub(super) const BUILT_IN: [Self; 11] = [
        Self::Initial,
        Self::Growth,
        Self::Latency,
        Self::Overload,
        Self::Cancellations,
        Self::Probe,
        Self::RetryAfter,
        Self::Bounds,
        Self::RateLimit,
        Self::NoAnswer,
        Self::TargetRtt,
    ];

    /// The value of the `reason` label in metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Initial => "initial",
            Self::Growth => "growth",
            Self::Latency => "latency",
            Self::Overload => "overload",
            Self::Cancellations => "cancellations",
            Self::Probe => "probe",
            Self::RetryAfter => "retry_after",
            Self::Bounds => "bounds",
            Self::RateLimit => "rate_limit",
            Self::NoAnswer => "no_answer",
            Self::TargetRtt => "target_rtt",
            Self::Other(reason) => reason,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
