//! Strict priority between bands, and within a band fair queuing between tenants.

mod backlogs;
mod band;
mod lengths;
#[cfg(all(test, not(sluice_loom)))]
mod tests;

use std::cmp::Reverse;

use self::band::Band;
use super::{Burden, Discipline, Entry, Exit};
use crate::{
    admission::{
        list::{Links, WaiterId},
        policy::Demand,
    },
    class::{Class, Priority},
    clock::Stamp,
};

#[derive(Debug, Default)]
pub(in crate::admission) struct Fair {
    /// The lowest priority first.
    bands: [Band; Priority::ALL.len()],
}

impl Fair {
    fn band(&self, class: Class) -> &Band {
        &self.bands[class.priority() as usize]
    }
}

impl Discipline for Fair {
    fn push(&mut self, entry: Entry, standing_since: Option<Stamp>, links: &mut Links) {
        self.bands[entry.class.priority() as usize].push(entry, standing_since, links);
    }

    fn remove(
        &mut self,
        entry: Entry,
        exit: Exit,
        links: &mut Links,
        cost_of: &dyn Fn(WaiterId) -> u64,
    ) {
        self.bands[entry.class.priority() as usize].remove(entry, exit, links, cost_of);
    }

    fn take_back_turn(&mut self, entry: Entry) {
        self.bands[entry.class.priority() as usize].take_back_turn(entry);
    }

    fn next(&self) -> Option<WaiterId> {
        self.bands.iter().rev().find_map(Band::next)
    }

    fn upcoming(&self, count: usize, links: &Links) -> Vec<WaiterId> {
        self.bands.iter().rev().flat_map(|band| band.waiters(links)).take(count).collect()
    }

    fn passed_by(&self, class: Class, cost: u64) -> Demand {
        let lower = &self.bands[..class.priority() as usize];
        lower.iter().fold(self.band(class).passed_by(class, cost), |sum, band| sum + band.total())
    }

    fn line_length(&self, class: Class) -> u64 {
        self.band(class).line_length(class)
    }

    fn least_deserving(&self) -> Option<(Burden, WaiterId)> {
        self.bands.iter().zip(Priority::ALL).find_map(|(band, priority)| {
            let (places, newest) = band.longest_line()?;
            Some((Burden { priority: Reverse(priority), places }, newest))
        })
    }

    fn oldest_if_standing(&self, class: Class) -> Option<WaiterId> {
        self.band(class).oldest_if_standing(class)
    }
}
