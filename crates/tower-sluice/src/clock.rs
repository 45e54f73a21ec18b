//! The one clock. Inside the crate, a point in time is the `Duration` since a layer was built.

use std::time::Duration;

use tokio::time::Instant;

/// The longest period or window that a setting may name. It keeps all time arithmetic in range.
pub(crate) const LONGEST_SPAN: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A time that never comes.
pub(crate) const NEVER: Duration = Duration::MAX;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    origin: Instant,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { origin: Instant::now() }
    }

    #[inline]
    pub(crate) fn now(self) -> Duration {
        self.time_of(Instant::now())
    }

    #[inline]
    pub(crate) fn time_of(self, instant: Instant) -> Duration {
        instant.saturating_duration_since(self.origin)
    }

    pub(crate) fn instant_of(self, time: Duration) -> Instant {
        self.origin + time.min(LONGEST_SPAN)
    }
}
