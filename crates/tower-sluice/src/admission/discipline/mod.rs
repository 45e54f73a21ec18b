//! Queue disciplines: the order in which waiters get their turns, and who is dropped.

mod fair;
mod fifo;

use std::{cmp::Reverse, fmt::Debug};

pub(super) use self::{fair::Fair, fifo::Fifo};
use super::{
    list::{Links, WaiterId},
    policy::Demand,
};
use crate::{
    class::{Class, Priority},
    clock::Stamp,
    cost::Cost,
};

/// What a discipline is told of a waiter. It keeps none of this for each one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) id: WaiterId,
    pub(super) class: Class,
    pub(super) cost: Cost,
    pub(super) since: Stamp,
}

/// Why a waiter leaves a discipline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    /// Its turn has come, which counts against its tenant's share.
    Turn,
    /// It was cancelled or refused, which costs its tenant nothing.
    Dropped,
}

/// How little a tenant's newest waiter deserves its place. The greatest is dropped first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Burden {
    pub(super) priority: Reverse<Priority>,
    /// Places are what a full queue lacks, so cost doesn't count here. If it did, a tenant with one
    /// large request would always lose it to a flood of small ones.
    pub(super) places: u64,
}

/// Orders the waiters that have not had a turn yet. It may keep them in lists on `links`.
///
/// A *line* is the waiters of one tenant and priority. The provided methods are those of an order
/// that doesn't tell lines apart.
pub(super) trait Discipline: Debug + Send {
    /// If its line has not been empty since `standing_since`, that line is served newest first.
    fn push(&mut self, entry: Entry, standing_since: Option<Stamp>, links: &mut Links);

    /// Takes out a waiter: the next one, or any other. `cost_of` looks up those who remain.
    fn remove(
        &mut self,
        entry: Entry,
        exit: Exit,
        links: &mut Links,
        cost_of: &dyn Fn(WaiterId) -> u64,
    );

    /// Undoes what an [`Exit::Turn`] has counted against a tenant.
    fn take_back_turn(&mut self, _entry: Entry) {}

    /// Whose turn is next.
    fn next(&self) -> Option<WaiterId>;

    /// Up to `count` of those whose turns are near, with the next one first.
    fn upcoming(&self, count: usize, links: &Links) -> Vec<WaiterId>;

    /// The waiters that a newcomer would go before.
    fn passed_by(&self, _class: Class, _cost: u64) -> Demand {
        Demand::NONE
    }

    /// How many wait in the line of `class`.
    fn line_length(&self, _class: Class) -> u64 {
        0
    }

    /// Whom a full queue would drop for a newcomer with less of a burden.
    fn least_deserving(&self) -> Option<(Burden, WaiterId)> {
        None
    }

    /// The oldest in the line of `class`, if that is served newest first.
    fn oldest_if_standing(&self, _class: Class) -> Option<WaiterId> {
        None
    }
}
