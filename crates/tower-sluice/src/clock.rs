//! The one clock. Inside the crate, a point in time is the `Duration` since a layer was built.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

use crate::InvalidSetting;

/// The longest period or window that a setting may name. It keeps all time arithmetic in range.
pub(crate) const LONGEST_SPAN: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A time that never comes.
pub(crate) const NEVER: Duration = Duration::MAX;

/// So many seconds, or [`NEVER`] if that is more than a `Duration` holds. It must not be negative.
#[inline]
pub(crate) fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(NEVER)
}

/// The wall time at `build()`, from the Unix epoch: the user's, or else the system's.
pub(crate) fn wall_origin(wall_time: Option<SystemTime>) -> Result<Duration, InvalidSetting> {
    let time = wall_time.unwrap_or_else(SystemTime::now);
    let origin = time.duration_since(UNIX_EPOCH).ok().filter(|&it| it <= 3 * LONGEST_SPAN);
    origin.ok_or_else(|| InvalidSetting::new("wall_time", time, "from 1970 to 2269"))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    origin: Instant,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { origin: Instant::now() }
    }

    #[inline(always)]
    pub(crate) fn now(self) -> Duration {
        self.time_of(Instant::now())
    }

    #[inline(always)]
    pub(crate) fn time_of(self, instant: Instant) -> Duration {
        instant.saturating_duration_since(self.origin)
    }

    pub(crate) fn instant_of(self, time: Duration) -> Instant {
        self.origin + time.min(LONGEST_SPAN)
    }
}

/// A time in one word, where size matters: in futures, and in each of a million waiters.
///
/// After 584 years it is [`NEVER`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(u64);

impl Stamp {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn of(time: Duration) -> Self {
        Self(u64::try_from(time.as_nanos()).unwrap_or(u64::MAX))
    }

    #[inline]
    pub(crate) fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    #[inline]
    pub(crate) fn nanos(self) -> u64 {
        self.0
    }

    #[inline]
    pub(crate) fn time(self) -> Duration {
        if self == Self::NEVER { NEVER } else { Duration::from_nanos(self.0) }
    }
}
