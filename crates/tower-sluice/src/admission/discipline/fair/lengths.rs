//! Which line is the longest. Lengths change by one, so that is found in constant time.

use crate::admission::list::{Id, Links, List};

#[derive(Debug, Default)]
pub(super) struct Lengths {
    /// The lines of length 1, then 2, and so on. The last list is never empty.
    lists: Vec<List>,
    links: Links,
}

impl Lengths {
    pub(super) fn update(&mut self, line: Id, from: u64, to: u64) {
        debug_assert_eq!(from.abs_diff(to), 1);
        if let Some(index) = (from as usize).checked_sub(1) {
            self.lists[index].remove(line, &mut self.links);
        }
        if let Some(index) = (to as usize).checked_sub(1) {
            if index == self.lists.len() {
                self.lists.push(List::default());
            }
            self.lists[index].push_back(line, &mut self.links);
        }
        self.lists.pop_if(|longest| longest.first().is_none());
    }

    /// Of several, the one that came to that length last.
    pub(super) fn longest(&self) -> Option<Id> {
        self.lists.last()?.last()
    }

    pub(super) fn capacity(&self) -> usize {
        self.lists.capacity()
    }
}
