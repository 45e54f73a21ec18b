//! What an algorithm has seen that makes it hold requests back.

use std::{fmt, time::Duration};

/// The observation behind a limit. Its `Display` is a plain sentence, for logs and status pages.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Evidence {
    /// More requests in flight made each of them slower.
    #[non_exhaustive]
    Queueing {
        /// The mean RTT with fewer in flight.
        fewer: Measurement,
        /// The mean RTT with more.
        more: Measurement,
    },
    /// The backend failed requests beyond this many in flight.
    #[non_exhaustive]
    FailsAbove {
        /// The most that it accepted.
        in_flight: usize,
    },
    /// The backend refused requests that came faster than it accepts them.
    #[non_exhaustive]
    RateLimited {
        /// The successes per second between its refusals.
        per_second: f64,
    },
    /// Every request fails.
    #[non_exhaustive]
    NoSuccess {
        /// For how long that had gone on, at the latest failure.
        span: Duration,
    },
}

/// The mean RTT at one level of concurrency.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Measurement {
    /// The mean number of requests in flight.
    pub in_flight: f64,
    /// Their mean time to a response, or to the first data of a held body.
    pub rtt: Duration,
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queueing { fewer, more } => write!(f, "requests took {more}, and {fewer}"),
            Self::FailsAbove { in_flight } => {
                write!(f, "requests failed with more than {in_flight} in flight")
            }
            Self::RateLimited { per_second } => {
                write!(
                    f,
                    "the backend accepted {per_second:.2} requests a second, and refused more"
                )
            }
            Self::NoSuccess { span } => write!(f, "no request has succeeded for {span:.1?}"),
        }
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1?} with {:.0} in flight", self.rtt, self.in_flight)
    }
}
