//! A process's side of a stored warm-up: the quota in hand, and what the store has yet to hear.

use std::{mem, sync::Arc, time::Duration};

use super::StoreError;
use crate::warmup::{
    Status,
    change::Change,
    controller::response_time,
    progress::Progress,
    steering::{Steering, shortest_window},
};

/// While there is traffic, the store is read at least this often, to learn of pauses and the like.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

/// After a failure, the store is left alone for this long.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// A lease is meant to last for a sixth of the controller's response time (5 s for an hourly cap),
/// and for at least this many exchanges with the store.
const LEASES_PER_RESPONSE_TIME: u32 = 6;
const EXCHANGES_PER_LEASE: u32 = 8;

/// A lease is at most this share of a cap, or one request. That is what a crash can waste.
const MAX_LEASE_SHARE: f64 = 0.02;

/// Quota that the store has recorded as used, and that this process may still spend.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lease {
    pub(super) units: u64,
    pub(super) charged_at: Duration,
    /// It can't be spent from then on: it is not recorded in the windows that follow.
    pub(super) boundary: Duration,
    /// The boundary, or sooner in a shared store, where others can use what lies idle.
    pub(super) expires: Duration,
}

/// The last record that this process wrote.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Seen {
    pub(super) id: u64,
    pub(super) writes: u64,
    pub(super) is_uncapped: bool,
}

#[derive(Debug)]
pub(in crate::warmup) struct Link {
    pub(super) is_shared: bool,
    pub(super) lease: Option<Lease>,
    /// Units of tosses that were won with no quota in hand. Later requests make up for them.
    pub(super) owed: u64,
    /// How much the next exchange should leave in hand.
    pub(super) wanted: u64,
    /// The changes that the store lacks, each with its time.
    pub(super) journal: Vec<(Duration, Change)>,
    /// `None` until the store has answered.
    pub(super) seen: Option<Seen>,
    pub(super) error: Option<StoreError>,
    pub(super) latency: Duration,
    /// Held for the length of an exchange, so that there is one at a time.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
    pub(super) in_background: bool,
    /// A task waits for [`Self::loose_end`].
    pub(super) is_watched: bool,
    sync_wanted: bool,
    refresh_at: Duration,
    /// No background exchange starts before this.
    quiet_until: Option<Duration>,
}

impl Link {
    pub(in crate::warmup) fn new(is_shared: bool) -> Self {
        Self {
            is_shared,
            lease: None,
            owed: 0,
            wanted: 0,
            journal: Vec::new(),
            seen: None,
            error: None,
            latency: Duration::ZERO,
            turn: Arc::default(),
            in_background: false,
            is_watched: false,
            sync_wanted: false,
            refresh_at: Duration::ZERO,
            quiet_until: None,
        }
    }

    #[inline]
    pub(in crate::warmup) fn is_loaded(&self) -> bool {
        self.seen.is_some()
    }

    #[inline]
    pub(in crate::warmup) fn may_be_uncapped(&self) -> bool {
        !self.is_shared || self.seen.is_some_and(|seen| seen.is_uncapped)
    }

    #[inline]
    pub(in crate::warmup) fn unspent(&self) -> u64 {
        self.lease.map_or(0, |lease| lease.units)
    }

    #[inline]
    pub(in crate::warmup) fn is_owed(&self) -> bool {
        self.owed > 0 && self.unspent() > 0
    }

    pub(in crate::warmup) fn lease_expiry(&self) -> Duration {
        self.lease.map_or(Duration::MAX, |lease| lease.expires)
    }

    pub(in crate::warmup) fn status(&self) -> Option<Status> {
        match &self.error {
            Some(error) => Some(Status::StoreFailing(error.to_string())),
            None => (!self.is_loaded()).then_some(Status::Loading),
        }
    }

    /// Spends `cost` of the quota in hand, and asks for more in time. Returns when it was charged.
    pub(in crate::warmup) fn spend(
        &mut self,
        cost: u64,
        won: bool,
        on_pace: bool,
        progress: &Progress,
        steering: &Steering,
    ) -> Option<Duration> {
        let charged_at = self.lease.as_mut().filter(|lease| lease.units >= cost).map(|lease| {
            lease.units -= cost;
            lease.charged_at
        });
        if charged_at.is_some() && !won {
            self.owed = self.owed.saturating_sub(cost.max(1));
        }
        if !on_pace || cost.saturating_sub(self.unspent()) > progress.remaining() {
            return charged_at;
        }

        let span = response_time(shortest_window(progress)) / LEASES_PER_RESPONSE_TIME;
        let expected = steering.expected_in(span.max(self.latency * EXCHANGES_PER_LEASE));
        let smallest_cap =
            progress.windows.iter().map(|window| window.cap.limit).min().unwrap_or(0);
        let stock = expected.min(MAX_LEASE_SHARE * smallest_cap as f64) as u64;
        let wanted = match charged_at {
            None => {
                self.owed =
                    self.owed.saturating_add(if won { cost } else { 0 }).min(stock.max(cost));
                stock.max(cost).max(1)
            }
            // Quota that waits in one process for a rare request is kept from all the others.
            Some(_) if self.is_shared && stock < cost => return charged_at,
            Some(_) => stock.max(cost),
        };
        if charged_at.is_none() || self.unspent() < wanted.div_ceil(2).max(cost) {
            self.wanted = self.wanted.max(wanted);
            self.sync_wanted = true;
        }
        charged_at
    }

    /// Returns units to the lease that they came from, if that is still in hand.
    pub(in crate::warmup) fn put_back(&mut self, units: u64, charged_at: Duration) -> bool {
        let lease = self.lease.as_mut().filter(|lease| lease.charged_at == charged_at);
        lease.map(|lease| lease.units += units).is_some()
    }

    pub(in crate::warmup) fn give_up_lease(&mut self) -> Option<Change> {
        (self.owed, self.wanted) = (0, 0);
        let Lease { units, charged_at, .. } = self.lease.take().filter(|lease| lease.units > 0)?;
        Some(Change::Refund { charged_at, units })
    }

    /// Returns the refund of a lease that has expired.
    pub(in crate::warmup) fn pass_time(&mut self, now: Duration) -> Option<Change> {
        self.quiet_until.take_if(|until| now >= *until);
        self.sync_wanted |= now >= self.refresh_at;
        if now < self.lease_expiry() {
            return None;
        }
        let refund = self.give_up_lease();
        self.sync_wanted |= refund.is_some();
        refund
    }

    #[inline]
    pub(in crate::warmup) fn record(&mut self, at: Duration, change: Change, is_milestone: bool) {
        self.sync_wanted |= is_milestone || change.is_urgent();
        if change.is_urgent() && self.error.is_none() {
            self.quiet_until.take_if(|until| *until != Duration::MAX);
        }
        if !self.journal.iter_mut().any(|(_, earlier)| earlier.absorb(change)) {
            self.journal.push((at, change));
        }
    }

    pub(in crate::warmup) fn want_sync(&mut self) {
        self.sync_wanted = true;
    }

    /// Whether the store has all that matters. If not, it is told soon.
    pub(in crate::warmup) fn flush_for_eviction(&mut self) -> bool {
        let is_flushed =
            self.journal.iter().all(|(_, change)| matches!(change, Change::Arrived(_)));
        self.sync_wanted = !is_flushed;
        is_flushed
    }

    /// Whether the caller must now start an exchange in the background.
    #[inline]
    pub(in crate::warmup) fn start_background_sync(&mut self) -> bool {
        let start = self.sync_wanted && !self.in_background && self.quiet_until.is_none();
        self.in_background |= start;
        start
    }

    /// When an exchange is due even if no request comes: to retry a command, or in a fleet to give
    /// back an idle lease and report the last successes.
    pub(super) fn loose_end(&self) -> Option<Duration> {
        let has = |kind: fn(Change) -> bool| self.journal.iter().any(|&(_, change)| kind(change));
        let due = if has(Change::is_urgent) {
            Duration::ZERO
        } else if self.is_shared && self.unspent() > 0 {
            self.lease_expiry()
        } else if self.is_shared && has(Change::is_credit) {
            self.refresh_at
        } else {
            return None;
        };
        Some(due.max(self.quiet_until.unwrap_or_default())).filter(|&due| due != Duration::MAX)
    }

    /// Starts no more exchanges in the background.
    pub(super) fn park(&mut self) {
        self.quiet_until = Some(Duration::MAX);
    }

    /// Hands the journal and the wish for quota to an exchange.
    pub(super) fn begin_sync(&mut self, now: Duration) -> (Vec<(Duration, Change)>, u64) {
        (self.sync_wanted, self.refresh_at) = (false, now + REFRESH_INTERVAL);
        let lacking = mem::take(&mut self.wanted).saturating_sub(self.unspent());
        (mem::take(&mut self.journal), lacking)
    }

    /// `now` is on the store's clock, which may have moved since the exchange began.
    pub(super) fn end_sync(&mut self, now: Duration, pause: Option<Duration>) {
        self.refresh_at = now + REFRESH_INTERVAL;
        self.quiet_until = pause.map(|pause| now + pause);
    }

    /// Takes back the changes of an exchange that did not complete.
    pub(super) fn abort_sync(&mut self, now: Duration, unsent: Vec<(Duration, Change)>) {
        for (at, change) in mem::replace(&mut self.journal, unsent) {
            self.record(at, change, false);
        }
        self.sync_wanted = true;
        self.quiet_until = Some(now + RETRY_DELAY);
    }
}
