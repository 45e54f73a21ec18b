//! A process's side of a stored warm-up: the quota in hand, and what the store has yet to hear.

use std::{mem, sync::Arc, time::Duration};

use super::{
    draft::{Draft, Expected, IfBlank, Proposal},
    journal::Journal,
    record::Record,
};
use crate::{
    clock::{NEVER, Stamp},
    warmup::model::{Change, Plan, Progress, Rules, Steering, response_time},
};

/// While there is traffic, the store is read this often, so that a pause is known within 10 s.
const REFRESH_INTERVAL: Duration = Duration::from_secs(9);

/// After a failure, the store is left alone for this long.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// A lease is meant to last for a sixth of the controller's response time (5 s for an hourly cap),
/// and for at least this many exchanges with the store.
const LEASES_PER_RESPONSE_TIME: u32 = 6;
const EXCHANGES_PER_LEASE: u32 = 8;

/// A lease is at most this share of a cap, or one request. That is what a crash can waste.
const MAX_LEASE_SHARE: f64 = 0.02;

/// In a shared store, a lease that is not spent goes back after this long at most.
const MAX_IDLE_LEASE: Duration = Duration::from_secs(30);

/// Quota that the store has recorded as used, and that this process may still spend.
#[derive(Clone, Copy, Debug)]
struct Lease {
    units: u64,
    charged_at: Duration,
    /// It can't be spent from then on: it is not recorded in the windows that follow.
    boundary: Stamp,
    /// The boundary, or sooner in a shared store, where others can use what lies idle.
    expires: Stamp,
}

/// The record of the last exchange.
#[derive(Clone, Copy, Debug, Default)]
struct Seen {
    id: u64,
    writes: u64,
    percent: Option<f64>,
    has_caps: bool,
    is_kept: bool,
}

/// How the coin fell for a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Toss {
    Won,
    /// Won by a sticky user, for whom no other request can stand in.
    WonByUser,
    /// It may still go dedicated, in place of a winner that found no quota in hand.
    Lost,
}

#[derive(Debug, Default)]
pub(crate) struct LeaseState {
    is_multi_process: bool,
    lease: Option<Lease>,
    /// Units of tosses that were won with no quota in hand. Later requests make up for them.
    owed: u64,
    /// How much the next exchange should leave in hand.
    wanted: u64,
    journal: Journal,
    /// `None` until the store has answered.
    seen: Option<Seen>,
    /// Why the last exchange failed, if it did.
    pub(crate) error: Option<Box<str>>,
    latency: Stamp,
    /// How long the store lately made background exchanges wait.
    pub(crate) write_delay: Stamp,
    /// Callers that wait for the dedicated backend. They must learn of a pause from elsewhere.
    pub(crate) waiting_callers: u32,
    sync_wanted: bool,
    refresh_at: Stamp,
    /// No background exchange starts before this.
    quiet_until: Option<Duration>,
}

impl LeaseState {
    pub(crate) fn new(is_multi_process: bool) -> Self {
        Self { is_multi_process, ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_loaded(&self) -> bool {
        self.seen.is_some()
    }

    /// In a fleet, limits are lifted only when the store says so: another process may have held
    /// the stage. These are the caps and the percentage that it last had.
    #[inline]
    pub(crate) fn store_has_caps(&self) -> bool {
        self.is_multi_process && self.seen.is_none_or(|seen| seen.has_caps)
    }

    #[inline]
    pub(crate) fn store_percent(&self) -> Option<f64> {
        self.seen.filter(|_| self.is_multi_process || self.error.is_some())?.percent
    }

    #[inline]
    pub(crate) fn unspent(&self) -> u64 {
        self.lease.map_or(0, |lease| lease.units)
    }

    #[inline]
    pub(crate) fn is_owed(&self) -> bool {
        self.owed > 0 && self.unspent() > 0
    }

    pub(crate) fn expires_at(&self) -> Duration {
        self.lease.map_or(NEVER, |lease| lease.expires.time())
    }

    /// Spends `cost` of the quota in hand, and asks for more in time. Returns when it was charged.
    pub(crate) fn spend(
        &mut self,
        cost: u64,
        toss: Toss,
        progress: &Progress,
        steering: &Steering,
    ) -> Option<Duration> {
        let charged_at = self.lease.as_mut().filter(|lease| lease.units >= cost).map(|lease| {
            lease.units -= cost;
            lease.charged_at
        });
        if charged_at.is_some() && toss == Toss::Lost {
            self.owed = self.owed.saturating_sub(cost.max(1));
        }
        let is_short = cost.saturating_sub(self.unspent()) > progress.remaining();
        if is_short || !steering.is_on_pace(progress) {
            return charged_at;
        }

        let stock = self.stock(progress, steering);
        let wanted = match charged_at {
            None => {
                let missed = if toss == Toss::Won { cost } else { 0 };
                self.owed = self.owed.saturating_add(missed).min(stock.max(cost));
                stock.max(cost).max(1)
            }
            // Quota that waits in one process for a rare request is kept from all the others.
            Some(_) if self.is_multi_process && stock < cost && toss != Toss::WonByUser => {
                return charged_at;
            }
            Some(_) => stock.max(cost),
        };
        if charged_at.is_none() || self.unspent() < wanted.div_ceil(2).max(cost) {
            self.wanted = self.wanted.max(wanted);
            self.sync_wanted = true;
        }
        charged_at
    }

    /// The units to keep in hand at the present rate.
    fn stock(&self, progress: &Progress, steering: &Steering) -> u64 {
        let span = response_time(progress.shortest_window()) / LEASES_PER_RESPONSE_TIME;
        let expected = steering.expected_in(span.max(self.latency.time() * EXCHANGES_PER_LEASE));
        let smallest_cap = progress.windows.iter().map(|it| it.cap.limit).min().unwrap_or(0);
        let until_next_write = steering.expected_in(self.write_delay.time() * 2);
        expected.min(MAX_LEASE_SHARE * smallest_cap as f64).max(until_next_write) as u64
    }

    /// Returns units to the lease that they came from, if that is still in hand.
    pub(crate) fn put_back(&mut self, units: u64, charged_at: Duration) -> bool {
        let lease = self.lease.as_mut().filter(|lease| lease.charged_at == charged_at);
        lease.map(|lease| lease.units += units).is_some()
    }

    pub(crate) fn give_up(&mut self) -> Option<Change> {
        (self.owed, self.wanted) = (0, 0);
        let Lease { units, charged_at, .. } = self.lease.take().filter(|lease| lease.units > 0)?;
        Some(Change::Refund { charged_at, units })
    }

    /// Returns the refund of a lease that has expired.
    pub(crate) fn pass_time(&mut self, now: Duration) -> Option<Change> {
        self.quiet_until.take_if(|until| now >= *until);
        self.sync_wanted |= now >= self.refresh_at.time();
        if now < self.expires_at() {
            return None;
        }
        let refund = self.give_up();
        self.sync_wanted |= refund.is_some();
        refund
    }

    #[inline]
    pub(crate) fn record(&mut self, at: Duration, change: Change) {
        self.sync_wanted |= change.is_urgent();
        if change.is_urgent() && self.error.is_none() {
            self.quiet_until.take_if(|until| *until != NEVER);
        }
        self.journal.add(at, change);
    }

    /// The warm-up has moved to another percentage, or its health has changed.
    pub(crate) fn note_milestone(&mut self) {
        self.journal.seal();
        self.sync_wanted = true;
    }

    pub(crate) fn has_command(&self) -> bool {
        self.journal.has(Change::is_command)
    }

    /// Takes the journal back from an exchange that has lost a race for no quota, if all of it can
    /// wait for the next. In a large fleet there are more such exchanges than the store has turns for.
    pub(crate) fn stand_back(&mut self, draft: &mut Draft) {
        let is_pressing =
            |change: Change| change.is_urgent() || matches!(change, Change::Refund { .. });
        if self.is_multi_process && !draft.journal.has(is_pressing) {
            let later = mem::replace(&mut self.journal, mem::take(&mut draft.journal));
            self.journal.append(later);
            draft.only_reads = true;
        }
    }

    /// Adds the journal to an exchange that is under way, if there is a command in it.
    pub(crate) fn add_commands(
        &mut self,
        draft: &mut Draft,
        plan: &Arc<Plan>,
        progress: &Progress,
    ) {
        if self.has_command() {
            draft.journal.append(mem::take(&mut self.journal));
            (draft.own.plan, draft.own.progress) = (plan.clone(), progress.clone());
            draft.only_reads = false;
        }
    }

    pub(crate) fn want_sync(&mut self) {
        self.sync_wanted = true;
    }

    /// With the store to itself, a process can keep a unit ready for the next request.
    pub(crate) fn want_first_unit(&mut self) {
        self.wanted = self.wanted.max(u64::from(!self.is_multi_process));
    }

    /// Whether the store has all that matters. If not, it is told soon.
    pub(crate) fn flush_for_eviction(&mut self) -> bool {
        let is_flushed = !self.journal.has(|change| !matches!(change, Change::Arrived(_)));
        self.sync_wanted = !is_flushed;
        is_flushed
    }

    #[inline]
    pub(crate) fn wants_sync_now(&self) -> bool {
        self.sync_wanted && self.quiet_until.is_none()
    }

    /// When an exchange is due even if no request comes: to retry a command, or in a fleet to give
    /// back an idle lease, report the last successes, or look for a pause.
    pub(crate) fn next_sync_at(&self) -> Duration {
        let has = |kind: fn(Change) -> bool| self.journal.has(kind);
        let due = if has(Change::is_urgent) {
            Duration::ZERO
        } else if self.is_multi_process && self.unspent() > 0 {
            self.expires_at()
        } else if self.is_multi_process && (has(Change::is_credit) || self.waiting_callers > 0) {
            self.refresh_at.time()
        } else {
            NEVER
        };
        due.max(self.quiet_until.unwrap_or_default())
    }

    /// Starts no more exchanges in the background.
    pub(crate) fn stop_syncing(&mut self) {
        self.quiet_until = Some(NEVER);
    }

    /// Hands the journal and the wish for quota to an exchange.
    pub(crate) fn begin(
        &mut self,
        plan: Arc<Plan>,
        progress: Progress,
        origin: Duration,
        if_blank: IfBlank,
    ) -> Draft {
        (self.sync_wanted, self.refresh_at) = (false, Stamp::of(progress.now + REFRESH_INTERVAL));
        let Seen { id, writes, .. } = self.seen.unwrap_or_default();
        Draft {
            journal: mem::take(&mut self.journal),
            lacking: mem::take(&mut self.wanted).saturating_sub(self.unspent()),
            own: Record { id, writes, plan, progress, arrival_rate: 0.0 },
            expected: match self.seen {
                None => Expected::Unknown,
                Some(Seen { is_kept: false, .. }) => Expected::Nothing,
                Some(Seen { is_kept: true, .. }) => Expected::Record,
            },
            origin,
            is_multi_process: self.is_multi_process,
            if_blank,
            only_reads: false,
        }
    }

    /// Takes in a proposal that the store has accepted, at `elapsed` on the layer's clock, when this
    /// process stood at `stage`. Returns the process's new view.
    pub(crate) fn commit(
        &mut self,
        draft: &Draft,
        proposal: Proposal,
        stage: usize,
        elapsed: Duration,
        rules: &Rules,
    ) -> Record {
        let Proposal { mut record, granted, origin, asked_at, restores, is_kept, .. } = proposal;
        let Record { id, writes, ref plan, ref mut progress, ref mut arrival_rate } = record;
        debug_assert!(granted <= draft.lacking, "more was granted than was asked for");
        let (now, latency) = (origin + elapsed, elapsed.saturating_sub(asked_at));
        let response_time = response_time(progress.shortest_window());
        let has_caps = !progress.windows.is_empty();
        self.seen = Some(Seen { id, writes, percent: progress.percent, has_caps, is_kept });
        (self.latency, self.error) = (Stamp::of(latency), None);
        self.refresh_at = Stamp::of(now + REFRESH_INTERVAL);
        // A refused process asks again when the setpoint has moved on.
        self.quiet_until = (granted == 0 && draft.lacking > 0).then(|| now + response_time / 30);

        let (boundary, charged_at) = (progress.next_boundary(), progress.now);
        let idle_limit = response_time.min(MAX_IDLE_LEASE).max(latency * 4);
        let expires = if self.is_multi_process { boundary.min(now + idle_limit) } else { boundary };
        let (boundary, expires) = (Stamp::of(boundary), Stamp::of(expires));
        let mut lease = Lease { units: granted, charged_at, boundary, expires };
        match self.lease.take().filter(|_| !restores) {
            Some(old) if old.boundary == boundary && progress.stage == stage => {
                (lease.units, lease.charged_at) = (granted + old.units, old.charged_at);
                lease.expires = if granted > 0 { expires } else { old.expires };
            }
            Some(Lease { units: units @ 1.., charged_at, .. }) => {
                self.journal.add(charged_at, Change::Refund { charged_at, units });
            }
            _ => {}
        }
        debug_assert!(lease.expires <= lease.boundary, "a lease would outlive its window");
        self.lease = Some(lease);

        // Changes made during the exchange stay in the journal, and apply to the new record.
        let mut has_jumped = false;
        for (at, change) in &mut self.journal.entries {
            *at = (*at + origin).saturating_sub(draft.origin).min(now);
            progress.advance_to(*at, plan);
            progress.apply(*change, plan, &rules.health);
            has_jumped |=
                matches!(change, Change::SetStage { .. } | Change::Finish | Change::Restart);
        }
        if (has_jumped || progress.is_stopped())
            && let Some(refund) = self.give_up()
        {
            progress.apply(refund, plan, &rules.health);
            self.record(progress.now, refund);
        }
        if !self.is_multi_process {
            *arrival_rate = 0.0;
        }
        record
    }

    /// Takes back the changes of an exchange that did not complete.
    pub(crate) fn abort(&mut self, draft: Draft, now: Duration) {
        let later = mem::replace(&mut self.journal, draft.journal);
        self.journal.append(later);
        self.sync_wanted = true;
        self.quiet_until = Some(now + RETRY_DELAY);
    }
}
