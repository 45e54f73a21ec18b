//! The waiters of one priority, in self-clocked fair queuing (Golestani, 1994).
//!
//! Each tenant has a line. A request takes its cost, over its tenant's weight, of *virtual time*,
//! and the line whose first request would finish soonest goes next. The clock is the finish of the
//! latest to go, and a new line starts there. So idling earns no credit, and a line that empties
//! owes nothing and can be forgotten.

use std::collections::{BTreeMap, btree_map};

use hashbrown::HashTable;
use slab::Slab;

use super::{
    backlogs::{Backlog, Backlogs},
    lengths::Lengths,
};
use crate::{
    admission::{
        discipline::{Entry, Exit},
        list::{Id, KEPT_CAPACITY, Links, List, WaiterId},
        policy::Demand,
    },
    class::{Class, Weight},
    clock::Stamp,
};

type LineId = Id;
type VirtualTime = u128;

/// A free request counts as 1, or a flood of them would never have to give way.
fn units(cost: u64) -> u128 {
    cost.max(1).into()
}

fn units_of(entry: Entry) -> u128 {
    units(entry.class.share_of(entry.cost))
}

#[derive(Debug)]
struct Line {
    /// The oldest first.
    waiters: List,
    demand: Demand,
    units: u128,
    weight: Weight,
    /// It has not been empty since then.
    since: Stamp,
    is_standing: bool,
    /// Where the requests that it has sent have brought it.
    start: VirtualTime,
    /// Where its oldest request would bring it.
    finish: VirtualTime,
}

impl Line {
    fn next(&self) -> Option<WaiterId> {
        if self.is_standing { self.waiters.last() } else { self.waiters.first() }
    }

    fn backlog(&self) -> Backlog {
        Backlog { time: self.weight.time_for(self.units), demand: self.demand }
    }
}

#[derive(Debug, Default)]
pub(super) struct Band {
    lines: Slab<Line>,
    /// With the hash of each line's tenant.
    by_tenant: HashTable<(u64, LineId)>,
    /// Lines that tie go in the order in which they came. With equal costs and weights there are
    /// only two entries, however many tenants wait.
    by_finish: BTreeMap<VirtualTime, List>,
    finish_links: Links,
    lengths: Lengths,
    backlogs: Backlogs,
    clock: VirtualTime,
    total: Demand,
}

impl Band {
    pub(super) fn push(&mut self, entry: Entry, standing_since: Option<Stamp>, links: &mut Links) {
        let id = self.find(entry.class).unwrap_or_else(|| self.open_line(entry));
        self.total = self.total + Demand::of(entry.cost);
        self.change_line(id, |line| {
            line.waiters.push_back(entry.id, links);
            line.demand = line.demand + Demand::of(entry.cost);
            line.units += units_of(entry);
            line.weight = entry.class.weight;
            line.is_standing = standing_since.is_some_and(|since| line.since <= since);
        });
    }

    pub(super) fn remove(
        &mut self,
        entry: Entry,
        exit: Exit,
        links: &mut Links,
        cost_of: &dyn Fn(WaiterId) -> u64,
    ) {
        let id = self.find(entry.class).expect("a waiter has a line");
        let was_next = self.next() == Some(entry.id);
        self.total = self.total - Demand::of(entry.cost);
        self.change_line(id, |line| {
            line.waiters.remove(entry.id, links);
            line.demand = line.demand - Demand::of(entry.cost);
            line.units -= units_of(entry);
        });
        let line = &mut self.lines[id.index()];
        if exit == Exit::Turn {
            line.start = line.start.saturating_add(line.weight.time_for(units_of(entry)));
            if was_next {
                self.clock = self.clock.max(line.finish);
            }
        }
        let Some(oldest) = line.waiters.first() else { return self.close_line(id, entry.class) };
        let finish = line.start.saturating_add(line.weight.time_for(units(cost_of(oldest))));
        if finish != line.finish {
            self.unschedule(id);
            self.schedule(id, finish);
        }
    }

    pub(super) fn take_back_turn(&mut self, entry: Entry) {
        let Some(id) = self.find(entry.class) else { return };
        let line = &mut self.lines[id.index()];
        let time = line.weight.time_for(units_of(entry)).min(line.start);
        line.start -= time;
        let finish = line.finish.saturating_sub(time);
        self.unschedule(id);
        self.schedule(id, finish);
    }

    pub(super) fn next(&self) -> Option<WaiterId> {
        let id = self.by_finish.first_key_value()?.1.first()?;
        self.lines[id.index()].next()
    }

    /// Line by line, with the next one first.
    pub(super) fn waiters<'a>(&'a self, links: &'a Links) -> impl Iterator<Item = WaiterId> {
        let ids = self.by_finish.values().flat_map(|tied| tied.iter(&self.finish_links));
        ids.map(|id| &self.lines[id.index()]).flat_map(|line| {
            let others = line.waiters.iter(links).filter(|&id| Some(id) != line.next());
            line.next().into_iter().chain(others)
        })
    }

    pub(super) fn total(&self) -> Demand {
        self.total
    }

    /// By the time that a newcomer goes, each other line has had as much virtual time as its own.
    pub(super) fn passed_by(&self, class: Class, cost: u64) -> Demand {
        let own = self.line(class).filter(|line| !line.is_standing).map_or(0, |line| line.units);
        self.backlogs.left_after(class.weight.time_for(own + units(cost)))
    }

    pub(super) fn line_length(&self, class: Class) -> u64 {
        self.line(class).map_or(0, |line| line.demand.requests)
    }

    /// Its length, and its newest waiter.
    pub(super) fn longest_line(&self) -> Option<(u64, WaiterId)> {
        let line = &self.lines[self.lengths.longest()?.index()];
        Some((line.demand.requests, line.waiters.last()?))
    }

    pub(super) fn oldest_if_standing(&self, class: Class) -> Option<WaiterId> {
        self.line(class).filter(|line| line.is_standing)?.waiters.first()
    }

    fn find(&self, class: Class) -> Option<LineId> {
        let hash = class.tenant_hash();
        self.by_tenant.find(hash, |&(other, _)| other == hash).map(|&(_, id)| id)
    }

    fn line(&self, class: Class) -> Option<&Line> {
        self.find(class).map(|id| &self.lines[id.index()])
    }

    /// Adds or removes one waiter, and keeps the indexes of the lines up to date.
    fn change_line(&mut self, id: LineId, change: impl FnOnce(&mut Line)) {
        let line = &mut self.lines[id.index()];
        let before = line.backlog();
        change(line);
        self.lengths.update(id, before.demand.requests, line.demand.requests);
        self.backlogs.update(before, line.backlog());
    }

    fn open_line(&mut self, entry: Entry) -> LineId {
        let Entry { class, since, .. } = entry;
        let id = LineId::new(self.lines.insert(Line {
            waiters: List::default(),
            demand: Demand::NONE,
            units: 0,
            weight: class.weight,
            since,
            is_standing: false,
            start: self.clock,
            finish: self.clock,
        }));
        let hash = class.tenant_hash();
        self.by_tenant.insert_unique(hash, (hash, id), |&(hash, _)| hash);
        self.schedule(id, self.clock.saturating_add(class.weight.time_for(units_of(entry))));
        id
    }

    fn close_line(&mut self, id: LineId, class: Class) {
        self.unschedule(id);
        self.lines.remove(id.index());
        if let Ok(listed) = self.by_tenant.find_entry(class.tenant_hash(), |&(_, it)| it == id) {
            listed.remove();
        }
        if self.lines.is_empty() && self.lines.capacity() + self.lengths.capacity() > KEPT_CAPACITY
        {
            *self = Self::default();
        }
    }

    fn schedule(&mut self, id: LineId, finish: VirtualTime) {
        self.lines[id.index()].finish = finish;
        self.by_finish.entry(finish).or_default().push_back(id, &mut self.finish_links);
    }

    fn unschedule(&mut self, id: LineId) {
        let btree_map::Entry::Occupied(mut tied) =
            self.by_finish.entry(self.lines[id.index()].finish)
        else {
            unreachable!("a line is scheduled from when it opens");
        };
        tied.get_mut().remove(id, &mut self.finish_links);
        if tied.get().first().is_none() {
            tied.remove();
        }
    }
}
