//! First come, first served.

use super::Discipline;
use crate::admission::list::{Links, List, WaiterId};

#[derive(Debug, Default)]
pub(in crate::admission) struct Fifo(List);

impl Discipline for Fifo {
    fn push(&mut self, id: WaiterId, links: &mut Links) {
        self.0.push_back(id, links);
    }

    fn remove(&mut self, id: WaiterId, links: &mut Links) {
        self.0.remove(id, links);
    }

    fn next(&self) -> Option<WaiterId> {
        self.0.first()
    }

    fn upcoming(&self, count: usize, links: &Links) -> Vec<WaiterId> {
        self.0.iter(links).take(count).collect()
    }
}
