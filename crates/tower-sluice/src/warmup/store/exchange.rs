//! One exchange with the store: load the record, apply the journal, take a lease, swap it in.

use std::{
    mem,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use super::{
    Loaded, Record, Store, StoreError, StoreKey,
    link::{Lease, Seen},
    sync::link,
};
use crate::warmup::{
    change::Change, controller::response_time, router::Context, steering::shortest_window,
    track::Track,
};

/// Each lost race means that another process got through, so this many is a crowd, not a fault.
const MAX_ATTEMPTS: u32 = 32;

/// In a shared store, a lease that is not spent goes back after this long at most.
const MAX_IDLE_LEASE: Duration = Duration::from_secs(30);

/// The fleet's arrival rate is averaged over this long: several of each process's reports.
const FLEET_RATE_MEMORY: Duration = Duration::from_secs(30);

/// Ids stay below this, so that JSON and Lua can hold them exactly.
const ID_RANGE: u64 = 1 << 53;

/// What a process brings to an exchange. If that fails or is dropped, the journal goes back.
pub(super) struct Exchange<'a> {
    track: &'a Arc<Track>,
    journal: Option<Vec<(Duration, Change)>>,
    lacking: u64,
    /// This process's view, which already has the journal applied.
    own: Record,
    is_loaded: bool,
    origin: Duration,
}

/// The result of an exchange, if its swap succeeds.
struct Proposal {
    record: Record,
    granted: u64,
    origin: Duration,
    restored: bool,
}

impl<'a> Exchange<'a> {
    pub(super) fn begin(track: &'a Arc<Track>, is_explicit: bool) -> Option<Self> {
        track.update_quietly(|state| {
            let (plan, progress) = (state.plan.clone(), state.progress.clone());
            let (origin, shut_down) = (state.origin, state.shut_down);
            let link = link(state);
            let (is_loaded, Seen { id, writes, .. }) =
                (link.is_loaded(), link.seen.unwrap_or_default());
            if shut_down && !is_explicit {
                link.park();
                return None;
            }
            // With the store to itself, a process keeps a unit ready for the next request.
            link.wanted = link.wanted.max(u64::from(!link.is_shared && is_explicit));
            let (journal, lacking) = link.begin_sync(progress.now);
            let own = Record { id, writes, plan, progress, arrival_rate: 0.0 };
            let lacking = if shut_down { 0 } else { lacking };
            Some(Self { track, journal: Some(journal), lacking, own, is_loaded, origin })
        })
    }

    pub(super) async fn run(&mut self, store: &dyn Store) -> Result<(), StoreError> {
        let context = &*self.track.context;
        let key = StoreKey::new(&context.telemetry.identity.name, self.track.key.as_deref());
        for attempt in 0..MAX_ATTEMPTS {
            let asked_at = context.clock.now();
            let loaded = store.load(key).await?;
            let expected = loaded.record.as_ref().map(Record::id);
            let proposal = self.propose(loaded, asked_at, context)?;

            // If the swap's fate stays unknown, a credit must not be applied a second time.
            let journal = self.journal.clone();
            self.journal.iter_mut().for_each(|it| it.retain(|(_, change)| !change.is_credit()));
            if store.swap(key, expected, &proposal.record).await? {
                self.commit(proposal, asked_at);
                return Ok(());
            }
            self.journal = journal;
            // Backing off by a random part of the time taken thins out a crowd.
            let share = self.track.access_quietly(|state| state.steering.random());
            let taken = context.clock.now() - asked_at;
            tokio::time::sleep(taken.mul_f64(share * f64::from(attempt))).await;
        }
        Err(StoreError::new("too many processes are writing this warm-up at once"))
    }

    fn propose(
        &self,
        loaded: Loaded,
        asked_at: Duration,
        context: &Context,
    ) -> Result<Proposal, StoreError> {
        // Matching the store's time to when we asked puts ours ahead, so leases end early, not late.
        let store_now = loaded.now.and_then(|now| now.duration_since(UNIX_EPOCH).ok());
        let now = store_now.unwrap_or(self.origin + asked_at);
        let now = now.max(loaded.record.as_ref().map_or(now, |record| record.progress.now));
        let origin = now.saturating_sub(asked_at);

        let restored =
            self.is_loaded && loaded.record.as_ref().is_none_or(|it| self.supersedes(it));
        let mut record = match loaded.record {
            stored if restored => self.restore_over(stored),
            Some(record) => record,
            None => {
                let age = (self.origin + asked_at).saturating_sub(self.own.progress.started_at);
                Record::new(self.own.plan.clone(), now.saturating_sub(age))
            }
        };
        self.agree_on_plan(&mut record, context)?;

        let Record { plan, progress, arrival_rate, .. } = &mut record;
        let memory = FLEET_RATE_MEMORY.as_secs_f64();
        *arrival_rate *= (-now.saturating_sub(progress.now).as_secs_f64() / memory).exp();
        for &(at, change) in self.journal.iter().flatten().filter(|_| !restored) {
            // Times in the journal are on our old reckoning of the clock.
            progress.advance_to((at + origin).saturating_sub(self.origin).min(now), plan);
            progress.apply(change, plan, &context.health);
            if let Change::Arrived(units) = change {
                *arrival_rate += units as f64 / memory;
            }
        }
        progress.advance_to(now, plan);
        if restored {
            // What other processes spent since our last exchange is unknown, so assume all.
            progress.windows.iter_mut().for_each(|window| window.charge(window.remaining()));
        }

        let on_pace =
            progress.windows.iter().all(|it| it.used <= context.controller.ceiling(it, now));
        let may_lease = on_pace && !progress.is_stopped() && !progress.windows.is_empty();
        let granted = if may_lease { self.lacking.min(progress.remaining()) } else { 0 };
        progress.charge(granted);
        record.writes += 1;
        record.id = fastrand::u64(1..ID_RANGE);
        Ok(Proposal { record, granted, origin, restored })
    }

    /// Whether `stored` shows that the store has lost what we have seen in it.
    fn supersedes(&self, stored: &Record) -> bool {
        let (ours, theirs) = (self.own.progress.started_at, stored.progress.started_at);
        let is_behind = stored.writes <= self.own.writes && stored.id != self.own.id;
        ours < theirs || (ours == theirs && is_behind)
    }

    /// Our own record, with any newer plan and any stop that the `stored` one has.
    fn restore_over(&self, stored: Option<Record>) -> Record {
        let mut record = self.own.clone();
        if let Some(stored) = stored {
            record.progress.paused |= stored.progress.paused;
            record.progress.rest = record.progress.rest.or(stored.progress.rest);
            if stored.plan.revision > record.plan.revision {
                record.progress.adopt(&stored.plan, record.plan.stages().len());
                record.plan = stored.plan;
            }
        }
        record
    }

    fn agree_on_plan(&self, record: &mut Record, context: &Context) -> Result<(), StoreError> {
        let ours = &self.own.plan;
        if record.plan.revision > ours.revision {
            return Ok(());
        }
        if !record.plan.has_same_rules(ours) {
            if record.plan.revision == ours.revision && context.store_is_multi_process == Some(true)
            {
                return Err(StoreError::new(format!(
                    "warm-up `{}` is stored with a different plan under the same revision, {}; \
                     give the newer plan a higher revision",
                    context.telemetry.identity.name, ours.revision
                )));
            }
            record.progress.adopt(ours, record.plan.stages().len());
        }
        record.plan = ours.clone();
        Ok(())
    }

    fn commit(&mut self, proposal: Proposal, asked_at: Duration) {
        let Proposal { record, granted, origin, restored } = proposal;
        let context = &*self.track.context;
        self.journal = None;
        if restored {
            context.telemetry.store_lost_progress();
        }
        self.track.update_quietly(|state| {
            let Record { id, writes, plan, mut progress, arrival_rate } = record;
            let response_time = response_time(shortest_window(&progress));
            let old_origin = mem::replace(&mut state.origin, origin);
            let now = origin + context.clock.now();
            let (boundary, charged_at) = (progress.next_boundary(), progress.now);
            let is_same_stage = progress.stage == state.progress.stage;

            let link = link(state);
            link.seen = Some(Seen { id, writes, is_uncapped: progress.windows.is_empty() });
            link.latency = context.clock.now() - asked_at;
            // A refused process asks again when the setpoint has moved on.
            link.end_sync(now, (granted == 0 && self.lacking > 0).then(|| response_time / 30));
            let idle_limit = response_time.min(MAX_IDLE_LEASE).max(link.latency * 4);
            let expires = if link.is_shared { boundary.min(now + idle_limit) } else { boundary };
            let is_shared = link.is_shared;

            // Changes made during the exchange stay in the journal, and apply to the new record.
            let mut journal = mem::take(&mut link.journal);
            let mut lease = Lease { units: granted, charged_at, boundary, expires };
            match link.lease.take().filter(|_| !restored) {
                Some(old) if old.boundary == boundary && is_same_stage => {
                    (lease.units, lease.charged_at) = (granted + old.units, old.charged_at);
                    lease.expires = if granted > 0 { expires } else { old.expires };
                }
                Some(Lease { units: units @ 1.., charged_at, .. }) => {
                    journal.push((charged_at, Change::Refund { charged_at, units }));
                }
                _ => {}
            }
            let mut is_overtaken = false;
            for (at, change) in &mut journal {
                *at = (*at + origin).saturating_sub(old_origin).min(now);
                progress.advance_to(*at, &plan);
                progress.apply(*change, &plan, &context.health);
                is_overtaken |= matches!(change, Change::SetStage { .. } | Change::Finish);
            }
            (link.journal, link.lease) = (journal, Some(lease));

            let newest_plan = mem::replace(&mut state.plan, plan);
            state.progress = progress;
            state.steering.fleet_rate = if is_shared { arrival_rate } else { 0.0 };
            if !Arc::ptr_eq(&newest_plan, &self.own.plan) {
                state.replace_plan(newest_plan, context);
            }
            if is_overtaken || state.shut_down || state.progress.is_stopped() {
                state.return_lease(context);
            }
            state.catch_up(context.clock.now(), context);
        });
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if let Some(journal) = self.journal.take() {
            let now = self.track.context.clock.now();
            self.track.access_quietly(|state| {
                let now = state.origin + now;
                link(state).abort_sync(now, journal);
            });
        }
    }
}
