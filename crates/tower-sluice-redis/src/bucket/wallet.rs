//! The spans of the fleet's timeline that one process has leased, and how much more it wants.
//!
//! A request leaves when the oldest span has begun, and uses up as much of it as it occupies.

use std::{collections::VecDeque, ops::Range, time::Duration};

use super::terms::LONGEST;

/// A busy process leases this much at a time, or this many round trips, and holds two such leases.
const QUANTUM: Duration = Duration::from_millis(25);
const ROUND_TRIPS_PER_QUANTUM: u32 = 4;

/// A slot can be used this long after its time. That lets a quiet process keep a few in hand, and
/// is how far the fleet can run ahead of its rate.
const LIFETIME: Duration = Duration::from_millis(200);

/// A process keeps in hand what it used in about this long. Half the lifetime wastes next to none.
const MEMORY: Duration = Duration::from_millis(100);

/// As much of `span` as is whole `unit`s.
pub(super) fn round_down(span: Duration, unit: Duration) -> Duration {
    span - Duration::from_nanos(span.as_nanos().checked_rem(unit.as_nanos()).unwrap_or(0) as u64)
}

#[derive(Debug, Default)]
pub(super) struct Wallet {
    spans: VecDeque<Range<Duration>>,
    /// Time that was used and not leased, and leased and given back. The next lease settles both.
    pub(super) debt: Duration,
    pub(super) credit: Duration,
    pub(super) round_trip: Duration,
    recent_use: Duration,
    used_at: Duration,
}

impl Wallet {
    pub(super) fn add(&mut self, span: Range<Duration>) {
        self.spans.extend(Some(span).filter(|span| !span.is_empty()));
    }

    pub(super) fn clear(&mut self) {
        self.spans.clear();
    }

    /// Drops the slots, each `slot` long, that are too old to use.
    pub(super) fn expire(&mut self, now: Duration, slot: Duration) {
        while let Some(span) = self.spans.front_mut() {
            let stale = now.saturating_sub(span.start + LIFETIME);
            if !stale.is_zero() {
                span.start += round_down(stale, slot) + slot;
            }
            if !Range::is_empty(span) {
                break;
            }
            self.spans.pop_front();
        }
    }

    /// When the slot begins that follows `ahead`, if it is in hand.
    pub(super) fn slot_after(&self, mut ahead: Duration) -> Option<Duration> {
        self.spans.iter().find_map(|span| {
            let found = (ahead < span.end - span.start).then(|| span.start + ahead);
            ahead = ahead.saturating_sub(span.end - span.start);
            found
        })
    }

    pub(super) fn spend(&mut self, now: Duration, mut amount: Duration) {
        (self.recent_use, self.used_at) = ((self.recent_use(now) + amount).min(MEMORY), now);
        while let Some(span) = self.spans.front_mut() {
            let taken = amount.min(span.end - span.start);
            (span.start, amount) = (span.start + taken, amount - taken);
            if !Range::is_empty(span) {
                break;
            }
            self.spans.pop_front();
        }
        self.debt = (self.debt + amount).min(LONGEST);
    }

    /// How much to lease now, in whole `request`s, when those who wait need `waiting`.
    pub(super) fn shortfall(
        &self,
        now: Duration,
        waiting: Duration,
        request: Duration,
    ) -> Duration {
        let whole = |span: Duration| round_down(span, request);
        let in_hand: Duration = self.spans.iter().map(|span| span.end - span.start).sum();
        let quantum = QUANTUM.max(self.round_trip * ROUND_TRIPS_PER_QUANTUM);
        // One request says nothing of the next, so it doesn't count toward the forecast.
        let forecast = whole(self.recent_use(now).saturating_sub(request));
        if in_hand >= (waiting + forecast / 3).min(quantum) {
            return Duration::ZERO;
        }
        whole((waiting + forecast - in_hand).min(quantum)).max(request)
    }

    fn recent_use(&self, now: Duration) -> Duration {
        self.recent_use.mul_f64((-now.saturating_sub(self.used_at).div_duration_f64(MEMORY)).exp())
    }
}
