//! Queue disciplines: the order in which waiters get their turns.

mod fifo;

use std::fmt::Debug;

pub(super) use self::fifo::Fifo;
use super::list::{Links, WaiterId};

/// Orders the waiters that have not had a turn yet. It may keep them in lists on `links`.
pub(super) trait Discipline: Debug + Send {
    fn push(&mut self, id: WaiterId, links: &mut Links);

    /// Takes out a waiter: the next one, or any other that gives up.
    fn remove(&mut self, id: WaiterId, links: &mut Links);

    /// Whose turn is next.
    fn next(&self) -> Option<WaiterId>;

    /// Up to `count` of those whose turns are near, with the next one first.
    fn upcoming(&self, count: usize, links: &Links) -> Vec<WaiterId>;
}

/// Makes an empty discipline.
pub(super) type NewDiscipline = fn() -> Box<dyn Discipline>;
