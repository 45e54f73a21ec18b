//! The spans of the fleet's timeline that one process has leased, and how much more it wants.
//!
//! A request leaves when the oldest span has begun, and uses up as much of it as it occupies.

use std::{collections::VecDeque, time::Duration};

use super::terms::LONGEST;

/// A busy process leases this much at a time, or this many round trips, and holds two such leases.
const QUANTUM: Duration = Duration::from_millis(25);
const ROUND_TRIPS_PER_QUANTUM: u32 = 4;

/// A slot can be used this long after its time. That lets a quiet process keep a few in hand, and
/// is how far the fleet can run ahead of its rate.
pub(super) const LIFETIME: Duration = Duration::from_millis(200);

/// One slot whose request has gone is kept for this long, for the next request.
const SPARE_LIFETIME: Duration = Duration::from_secs(60);

/// A process keeps in hand what it used in about this long. Half the lifetime wastes next to none.
const MEMORY: Duration = Duration::from_millis(100);

/// As much of `span` as is whole `unit`s.
pub(super) fn round_down(span: Duration, unit: Duration) -> Duration {
    span - Duration::from_nanos(span.as_nanos().checked_rem(unit.as_nanos()).unwrap_or(0) as u64)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) start: Duration,
    pub(super) length: Duration,
    /// In a burst, the slots that begin within this much of it are all due at the start.
    pub(super) at_once: Duration,
}

impl Span {
    fn take(&mut self, amount: Duration) {
        self.start += amount.saturating_sub(self.at_once);
        self.at_once = self.at_once.saturating_sub(amount);
        self.length = self.length.saturating_sub(amount);
    }
}

#[derive(Debug, Default)]
pub(super) struct Wallet {
    spans: VecDeque<Span>,
    /// The last slot that expired, while there is no other.
    spare: Option<Span>,
    /// Time that was used and not leased, and leased and given back. The next lease settles both.
    pub(super) debt: Duration,
    pub(super) credit: Duration,
    pub(super) round_trip: Duration,
    recent_use: Duration,
    used_at: Duration,
}

impl Wallet {
    pub(super) fn add(&mut self, span: Span) {
        if !span.length.is_zero() {
            self.spare = None;
            self.spans.push_back(span);
        }
    }

    pub(super) fn clear(&mut self) {
        (self.spans, self.spare) = Default::default();
    }

    pub(super) fn has_spare(&self) -> bool {
        self.spare.is_some()
    }

    /// Drops the slots, each `slot` long, that are too old to use.
    pub(super) fn expire(&mut self, now: Duration, slot: Duration) {
        while let Some(span) = self.spans.front_mut() {
            let stale = now.saturating_sub(span.start + LIFETIME);
            let last = Span { length: slot.min(span.length), at_once: Duration::ZERO, ..*span };
            if !stale.is_zero() {
                span.take(round_down(span.at_once + stale, slot) + slot);
            }
            if !span.length.is_zero() {
                break;
            }
            self.spans.pop_front();
            self.spare = Some(last).filter(|_| self.spans.is_empty());
        }
        self.spare.take_if(|spare| now > spare.start + SPARE_LIFETIME.max(slot));
    }

    /// When the slot begins that follows `ahead`, if it is in hand.
    pub(super) fn slot_after(&self, mut ahead: Duration) -> Option<Duration> {
        self.spare.iter().chain(&self.spans).find_map(|span| {
            let found =
                (ahead < span.length).then(|| span.start + ahead.saturating_sub(span.at_once));
            ahead = ahead.saturating_sub(span.length);
            found
        })
    }

    pub(super) fn spend(&mut self, now: Duration, mut amount: Duration) {
        self.note_demand(now, amount);
        if let Some(spare) = self.spare.take_if(|_| !amount.is_zero()) {
            amount = amount.saturating_sub(spare.length);
        }
        while let Some(span) = self.spans.front_mut() {
            let taken = amount.min(span.length);
            span.take(taken);
            amount -= taken;
            if !span.length.is_zero() {
                break;
            }
            self.spans.pop_front();
        }
        self.debt = (self.debt + amount).min(LONGEST);
    }

    /// Adds to the forecast.
    pub(super) fn note_demand(&mut self, now: Duration, amount: Duration) {
        (self.recent_use, self.used_at) = ((self.recent_use(now) + amount).min(MEMORY), now);
    }

    /// How much to lease now, in whole `request`s, when those who wait need `waiting`.
    pub(super) fn shortfall(
        &self,
        now: Duration,
        waiting: Duration,
        request: Duration,
    ) -> Duration {
        let whole = |span: Duration| round_down(span, request);
        let in_hand: Duration = self.spare.iter().chain(&self.spans).map(|span| span.length).sum();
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

#[cfg(test)]
mod tests {
    use super::*;

    const SLOT: Duration = ms(100);

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn slots(wallet: &Wallet) -> Vec<u128> {
        (0..).map_while(|ahead| wallet.slot_after(SLOT * ahead)).map(|at| at.as_millis()).collect()
    }

    #[test]
    fn a_burst_is_due_at_once_and_the_rest_follows_evenly() {
        let mut wallet = Wallet::default();
        wallet.add(Span { start: ms(50), length: SLOT * 5, at_once: SLOT * 2 });
        assert_eq!(slots(&wallet), [50, 50, 50, 150, 250]);
        wallet.spend(ms(50), SLOT);
        assert_eq!(slots(&wallet), [50, 50, 150, 250]);
        wallet.expire(ms(251), SLOT);
        assert_eq!(slots(&wallet), [150, 250]);
    }

    #[test]
    fn of_slots_that_went_unused_one_is_kept_for_a_minute_or_until_the_next_lease() {
        let stale = || {
            let mut wallet = Wallet::default();
            wallet.add(Span { start: ms(0), length: SLOT * 5, at_once: ms(0) });
            wallet.expire(ms(5_000), SLOT);
            wallet
        };
        let [mut spent, mut old, mut renewed] = [stale(), stale(), stale()];
        spent.spend(ms(5_000), SLOT);
        old.expire(ms(61_000), SLOT);
        renewed.add(Span { start: ms(5_000), length: SLOT, at_once: ms(0) });
        assert_eq!(
            [stale(), spent, old, renewed].each_ref().map(slots),
            [vec![0], vec![], vec![], vec![5_000]]
        );
    }
}
