//! What the queue knows of one waiter.

use std::{task::Waker, time::Duration};

use super::expiries::Tracked;
use crate::{
    admission::{
        discipline::Entry,
        list::WaiterId,
        policy::Demand,
        rules::{Request, Route},
    },
    class::Class,
    clock::Stamp,
    cost::Cost,
};

/// Where a waiter is. The [module's header](crate::admission) shows how it moves between these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// In the discipline.
    Queued,
    /// It had reached the front, and gets a turn before any that is `Queued`.
    Returned,
    /// A turn is set aside for it.
    Offered,
    /// It waits for its route, and leaves its turn to other routes.
    Blocked,
    /// It came up for a turn while another with its route was blocked, and waits behind that one.
    Following,
    /// Out of the queue, because it was woken and didn't answer.
    Lapsed,
    /// Out of the queue, because its time ran out.
    Expired,
    /// Out of the queue, because its place went to another.
    Displaced,
}

/// What a waiter last heard from its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::admission) enum Downstream {
    Unasked,
    Pending,
    Ready,
}

#[derive(Debug)]
pub(super) struct Node {
    pub(super) cost: Cost,
    pub(super) deadline: Stamp,
    pub(super) route: Route,
    pub(super) since: Stamp,
    pub(super) expires: Stamp,
    pub(super) tracked: Tracked,
    pub(super) waker: Option<Waker>,
    /// The sweep in which it was woken, until it answers by polling.
    pub(super) woken_in: Option<u16>,
    pub(super) downstream: Downstream,
    pub(super) state: State,
    /// Whether it was free to go when it last polled, and so waits for something else.
    pub(super) has_seen_turn: bool,
    /// Whether it is the one that tries its route on behalf of those `Following`.
    pub(super) leads_route: bool,
}

impl Node {
    #[inline]
    pub(super) fn new(request: Request, since: Duration, expires: Duration) -> Self {
        Self {
            cost: request.cost,
            deadline: Stamp::of(request.deadline),
            route: request.route,
            since: Stamp::of(since),
            expires: Stamp::of(expires),
            tracked: Tracked::No,
            waker: None,
            woken_in: None,
            downstream: Downstream::Unasked,
            state: State::Queued,
            has_seen_turn: false,
            leads_route: false,
        }
    }

    #[inline]
    pub(super) fn request(&self, class: Class) -> Request {
        Request { cost: self.cost, deadline: self.deadline.time(), route: self.route, class }
    }

    #[inline]
    pub(super) fn entry(&self, id: WaiterId, class: Class) -> Entry {
        Entry { id, class, cost: self.cost, since: self.since }
    }

    #[inline]
    pub(super) fn demand(&self) -> Demand {
        Demand::of(self.cost)
    }

    #[inline]
    pub(super) fn is_out(&self) -> bool {
        matches!(self.state, State::Lapsed | State::Expired | State::Displaced)
    }
}
