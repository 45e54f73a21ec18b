//! What a process proposes to the store.

use std::time::Duration;

use super::{journal::Journal, record::Record};
use crate::warmup::model::{Change, Rules};

/// The fleet's arrival rate is averaged over this long: several of each process's reports.
const FLEET_RATE_MEMORY: Duration = Duration::from_secs(30);

/// What the store should have, going by this process's last exchange.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Expected {
    /// There has been no exchange.
    Unknown,
    /// The record was blank, and was not kept.
    Nothing,
    Record,
}

/// What becomes of a record that is blank, as that of a key that has never sent is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum IfBlank {
    /// It is written and kept, as it is not a key's.
    Keep,
    /// It is written, as traffic is expected. A store that one process has to itself drops it.
    Write,
    /// The same, but only in place of a stored one: it is not worth a new record.
    Skip,
}

/// What a process brings to an exchange.
#[derive(Debug)]
pub(crate) struct Draft {
    pub(super) journal: Journal,
    /// The units to ask for.
    pub(super) lacking: u64,
    /// This process's view, which already has the journal applied.
    pub(crate) own: Record,
    pub(super) expected: Expected,
    /// The wall time at which the layer's clock read zero, as this process reckons it.
    pub(super) origin: Duration,
    pub(super) is_multi_process: bool,
    pub(super) if_blank: IfBlank,
    /// It has lost a race with nothing to say that can't wait, and now only reads.
    pub(super) only_reads: bool,
}

/// The result of an exchange, if its swap succeeds.
#[derive(Debug)]
pub(crate) struct Proposal {
    pub(crate) record: Record,
    pub(crate) granted: u64,
    /// The draft's `origin`, corrected by the store's clock.
    pub(crate) origin: Duration,
    /// When the store was asked, on the layer's clock.
    pub(super) asked_at: Duration,
    /// The store had lost progress, and this puts it back.
    pub(crate) restores: bool,
    /// If not, the record is the stored one, brought up to date, or a blank one that is skipped.
    pub(crate) needs_swap: bool,
    /// Whether the store has the record after the exchange.
    pub(super) is_kept: bool,
}

/// The store has another plan under this revision.
#[derive(Debug, PartialEq)]
pub(crate) struct PlanConflict {
    pub(crate) revision: u64,
}

impl Draft {
    /// The record that should replace `stored`, which was asked for at `asked_at` on the layer's
    /// clock. It still has its old id.
    pub(crate) fn propose(
        &self,
        stored: Option<Record>,
        store_time: Option<Duration>,
        asked_at: Duration,
        rules: &Rules,
    ) -> Result<Proposal, PlanConflict> {
        // Matching the store's time to when we asked puts ours ahead, so leases end early, not late.
        let now = store_time.unwrap_or(self.origin + asked_at);
        let now = now.max(stored.as_ref().map_or(now, |record| record.progress.now));
        let origin = now.saturating_sub(asked_at);

        let is_new = stored.is_none();
        let restores = self.expected == Expected::Record
            && stored.as_ref().is_none_or(|stored| self.supersedes(stored));
        let has_our_plan = |stored: &Record| stored.plan.revision >= self.own.plan.revision;
        let needs_swap = !self.only_reads || restores || !stored.as_ref().is_some_and(has_our_plan);
        let (mut record, journal) = match stored {
            stored if restores => (self.restore_over(stored), &[][..]),
            Some(record) => (record, &self.journal.entries[..]),
            None if self.expected == Expected::Nothing => (self.own.clone(), &[][..]),
            None => {
                let age = (self.origin + asked_at).saturating_sub(self.own.progress.started_at);
                (
                    Record::new(self.own.plan.clone(), now.saturating_sub(age)),
                    &self.journal.entries[..],
                )
            }
        };
        self.agree_on_plan(&mut record)?;

        let Record { plan, progress, arrival_rate, .. } = &mut record;
        let memory = FLEET_RATE_MEMORY.as_secs_f64();
        *arrival_rate *= (-now.saturating_sub(progress.now).as_secs_f64() / memory).exp();
        for &(at, change) in journal {
            // Times in the journal are on our old reckoning of the clock.
            progress.advance_to((at + origin).saturating_sub(self.origin).min(now), plan);
            progress.apply(change, plan, &rules.health);
            if let Change::Arrived(units) = change {
                *arrival_rate += units as f64 / memory;
            }
        }
        progress.advance_to(now, plan);
        if restores {
            // What other processes spent since our last exchange is unknown, so assume all.
            progress.windows.iter_mut().for_each(|window| window.charge(window.remaining()));
        }

        let on_pace = progress.percent.is_some()
            || progress.windows.iter().all(|it| it.used <= rules.controller.ceiling(it, now));
        let may_lease = on_pace && !progress.is_stopped() && !progress.windows.is_empty();
        let granted =
            if may_lease && needs_swap { self.lacking.min(progress.remaining()) } else { 0 };
        progress.charge(granted);
        record.writes += u64::from(needs_swap);

        let is_blank = self.if_blank != IfBlank::Keep && record.is_blank();
        let is_skipped = is_blank && is_new && self.if_blank == IfBlank::Skip;
        let is_kept = !is_blank || (self.is_multi_process && !is_skipped);
        let needs_swap = needs_swap && !is_skipped;
        Ok(Proposal { record, granted, origin, asked_at, restores, needs_swap, is_kept })
    }

    /// Forgets the changes that must not be applied twice, when a swap may or may not have landed.
    pub(crate) fn drop_credits(&mut self) {
        self.journal.drop_credits();
    }

    pub(crate) fn has_command(&self) -> bool {
        self.journal.has(Change::is_command)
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
            record.progress.rolled_back |= stored.progress.rolled_back;
            record.progress.rest = record.progress.rest.or(stored.progress.rest);
            if stored.plan.revision > record.plan.revision {
                record.progress.adopt(&stored.plan, record.plan.stages().len());
                record.plan = stored.plan;
            }
        }
        record
    }

    fn agree_on_plan(&self, record: &mut Record) -> Result<(), PlanConflict> {
        let ours = &self.own.plan;
        if record.plan.revision > ours.revision {
            return Ok(());
        }
        if !record.plan.has_same_rules(ours) {
            if record.plan.revision == ours.revision && self.is_multi_process {
                return Err(PlanConflict { revision: ours.revision });
            }
            record.progress.adopt(ours, record.plan.stages().len());
        }
        record.plan = ours.clone();
        Ok(())
    }
}
