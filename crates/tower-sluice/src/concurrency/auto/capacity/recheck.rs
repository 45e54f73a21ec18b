//! A second look at the reading that ended the first doubling.
//!
//! Where a few requests have most of the work, a start can see none of them. It then takes the
//! first that it meets for a long queue, and its readings for far more precise than they are. At a
//! limit that low, the slope is too noisy for the wave to climb by.

use crate::concurrency::auto::reading::Reading;

/// The first wave's readings are pooled until they have more than this many requests.
const REQUESTS: f64 = 100.0;
/// A queue would raise the fastest time by this factor, if it raised the mean by as much.
const SLOWER: f64 = 1.5;
/// The base had missed the slow kind if the `slow` time has risen this many times more than the mean.
const MORE_UNEVEN: f64 = 2.0;

#[derive(Clone, Debug)]
pub(super) struct Recheck {
    base: Reading,
    since: Option<Reading>,
}

pub(super) enum Verdict {
    TooEarly,
    Stands,
    /// This is what requests are really like.
    Lucky(Reading),
}

impl Recheck {
    pub(super) fn of(base: Reading) -> Self {
        Self { base, since: None }
    }

    /// Takes the reading of a half.
    pub(super) fn judge(&mut self, reading: Reading) -> Verdict {
        let base = self.base;
        if base.includes_bodies != reading.includes_bodies {
            return Verdict::Stands;
        }
        let since = *self.since.insert(self.since.map_or(reading, |it| it.pooled(reading)));
        if since.requests <= REQUESTS {
            return Verdict::TooEarly;
        }
        let rise = since.duration() / base.duration();
        let was_lucky = rise > SLOWER
            && since.fastest < SLOWER * base.fastest
            && since.slow > MORE_UNEVEN * rise * base.slow;
        if was_lucky { Verdict::Lucky(since) } else { Verdict::Stands }
    }
}
