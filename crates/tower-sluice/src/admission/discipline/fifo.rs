//! First come, first served.

use super::{Discipline, Entry, Exit};
use crate::{
    admission::list::{Links, List, WaiterId},
    clock::Stamp,
};

#[derive(Debug, Default)]
pub(in crate::admission) struct Fifo(List);

impl Discipline for Fifo {
    fn push(&mut self, entry: Entry, _: Option<Stamp>, links: &mut Links) {
        self.0.push_back(entry.id, links);
    }

    fn remove(&mut self, entry: Entry, _: Exit, links: &mut Links, _: &dyn Fn(WaiterId) -> u64) {
        self.0.remove(entry.id, links);
    }

    fn next(&self) -> Option<WaiterId> {
        self.0.first()
    }

    fn upcoming(&self, count: usize, links: &Links) -> Vec<WaiterId> {
        self.0.iter(links).take(count).collect()
    }
}
