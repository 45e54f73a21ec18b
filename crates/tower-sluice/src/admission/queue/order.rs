//! The waiters that are left to a discipline, and the classes that it goes by.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, btree_map},
    iter, mem,
};

use slab::Slab;

use super::node::Node;
use crate::{
    admission::{
        discipline::{Burden, Discipline, Entry, Exit, Fair, Fifo},
        list::{Links, WaiterId},
        policy::Demand,
        rules::Route,
    },
    class::{Class, Priority},
    clock::Stamp,
};

/// How many of the waiters that have a class have each priority.
pub(in crate::admission) type Depths = [usize; Priority::ALL.len()];

/// It is a plain FIFO until a waiter needs more. That can be any waiter, since permits may name a
/// tenant or a priority on any layer.
#[derive(Debug)]
pub(super) struct Order {
    queued: Box<dyn Discipline>,
    /// Those `Following`, for each route that has a leader.
    following: BTreeMap<Route, Box<dyn Discipline>>,
    is_fair: bool,
    /// By waiter, and empty while there is no need. In the nodes, all waiters would pay for them.
    classes: Vec<Class>,
    pub(super) depths: Depths,
}

impl Default for Order {
    fn default() -> Self {
        Self {
            queued: Box::new(Fifo::default()),
            following: BTreeMap::new(),
            is_fair: false,
            classes: Vec::new(),
            depths: Depths::default(),
        }
    }
}

impl Order {
    #[inline]
    pub(super) fn is_fair(&self) -> bool {
        self.is_fair
    }

    #[inline]
    pub(super) fn class(&self, id: WaiterId) -> Class {
        self.classes.get(id.index()).copied().unwrap_or(Class::NONE)
    }

    /// Moves those who wait, in their order, to disciplines that tell classes apart.
    #[cold]
    pub(super) fn make_fair(&mut self, nodes: &Slab<Node>, links: &mut Links) {
        self.is_fair = true;
        for discipline in iter::once(&mut self.queued).chain(self.following.values_mut()) {
            let fifo = mem::replace(discipline, Box::new(Fair::default()));
            for id in fifo.upcoming(usize::MAX, links) {
                discipline.push(nodes[id.index()].entry(id, Class::NONE), None, links);
            }
        }
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Entry, standing_since: Option<Stamp>, links: &mut Links) {
        if self.is_fair {
            let index = entry.id.index();
            self.classes.resize(self.classes.len().max(index + 1), Class::NONE);
            self.classes[index] = entry.class;
            self.depths[entry.class.priority() as usize] += usize::from(entry.class.is_set());
        }
        self.queued.push(entry, standing_since, links);
    }

    /// A waiter has left the queue, from whatever state.
    #[inline]
    pub(super) fn count_out(&mut self, id: WaiterId) {
        let class = self.class(id);
        self.depths[class.priority() as usize] -= usize::from(class.is_set());
    }

    /// Takes a waiter out of those `Queued`, or with a route out of those `Following` on it.
    #[inline]
    pub(super) fn remove(
        &mut self,
        id: WaiterId,
        route: Option<Route>,
        exit: Exit,
        nodes: &Slab<Node>,
        links: &mut Links,
    ) {
        let entry = nodes[id.index()].entry(id, self.class(id));
        let discipline = match route {
            None => &mut self.queued,
            Some(route) => self.following.get_mut(&route).expect("it has a leader"),
        };
        let class = |id: WaiterId| self.classes.get(id.index()).unwrap_or(&Class::NONE);
        discipline.remove(entry, exit, links, &|id| class(id).share_of(nodes[id.index()].cost));
    }

    /// A waiter was refused after its turn had come, which must not count against its tenant.
    pub(super) fn take_back_turn(&mut self, id: WaiterId, nodes: &Slab<Node>) {
        let node = &nodes[id.index()];
        let entry = node.entry(id, self.class(id));
        self.queued.take_back_turn(entry);
        self.following.get_mut(&node.route).into_iter().for_each(|it| it.take_back_turn(entry));
    }

    #[inline]
    pub(super) fn queued(&self) -> &dyn Discipline {
        self.queued.as_ref()
    }

    #[inline]
    pub(super) fn has_leader(&self, route: Route) -> bool {
        self.following.contains_key(&route)
    }

    /// The followers on a route, which has a leader from now on.
    pub(super) fn followers(&mut self, route: Route) -> &mut dyn Discipline {
        let new = || -> Box<dyn Discipline> {
            if self.is_fair { Box::new(Fair::default()) } else { Box::new(Fifo::default()) }
        };
        self.following.entry(route).or_insert_with(new).as_mut()
    }

    /// Who leads `route` next. With nobody to do that, it has no leader any more.
    pub(super) fn next_leader(&mut self, route: Route) -> Option<WaiterId> {
        let btree_map::Entry::Occupied(followers) = self.following.entry(route) else {
            unreachable!("a route is listed for as long as it has a leader");
        };
        let next = followers.get().next();
        if next.is_none() {
            followers.remove();
        }
        next
    }

    /// The waiters that a newcomer would go before.
    #[inline]
    pub(super) fn passed_by(&self, class: Class, cost: u64) -> Demand {
        if !self.is_fair {
            return Demand::NONE;
        }
        self.all().fold(Demand::NONE, |sum, it| sum + it.passed_by(class, cost))
    }

    /// Whom a full queue drops for a newcomer of `class`, if anyone.
    pub(super) fn displaced_by(&self, class: Class) -> Option<WaiterId> {
        let (burden, id) = self.all().filter_map(|it| it.least_deserving()).max()?;
        let places = self.all().map(|it| it.line_length(class)).sum::<u64>() + 1;
        (Burden { priority: Reverse(class.priority()), places } < burden).then_some(id)
    }

    #[cfg(debug_assertions)]
    pub(super) fn all_followers(&self, links: &Links) -> Vec<Vec<WaiterId>> {
        self.following.values().map(|it| it.upcoming(usize::MAX, links)).collect()
    }

    fn all(&self) -> impl Iterator<Item = &dyn Discipline> {
        iter::once(&self.queued).chain(self.following.values()).map(Box::as_ref)
    }
}
