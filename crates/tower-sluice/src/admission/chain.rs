//! Admission by several limiters at one instant, for stacks.
//!
//! A request takes its turns one after the other, and holds each one, uncharged, while it waits for
//! the next. With all in hand it locks the limiters together, and is charged by all or by none.
//!
//! Every stack takes them in one order, so none can deadlock with another: limits per key come
//! first, so that a key which must wait holds nothing that other keys need, and rates come before
//! concurrency limits, so that no slot stands empty for a rate.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use tokio::time::Instant;

use super::{
    keys::Limiters,
    limiter::State,
    policy::{Kind, Policy},
    rules::{QueueLimits, Request, Route},
    waiter::{Failure, Pass, Waiter, exempt},
};
use crate::{class::Class, clock::NEVER, cost::Cost, error::Rejected, request::Inspect};

/// The most limiters in one stack.
pub(crate) const MAX_STAGES: usize = 8;

/// A limiter's place in the order in which turns and locks are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_overall: bool,
    kind: Kind,
    serial: u64,
}

/// One request's dealings with one limiter of a stack.
pub(crate) struct Stage<P: Pass> {
    waiter: Waiter<P::Limit>,
    cost: Cost,
    rank: Rank,
    /// Whether it has had to wait for a turn here.
    was_held_back: bool,
    /// Whether the limit only observed when the request came to it. `None` until it has to wait.
    is_bypassed: Option<bool>,
    /// If so, it has its pass from the start, and this stage is left out of its chain.
    is_exempt: bool,
    pass: Option<P>,
}

impl<P: Pass> Stage<P> {
    pub(crate) fn new<Req>(
        limiters: &Limiters<P::Limit>,
        inspect: Option<&Inspect<Req>>,
        request: &Req,
        now: Instant,
    ) -> Self {
        let now = limiters.main().clock().time_of(now);
        let is_exempt = inspect.is_some_and(|it| it.is_exempt(request));
        let inspect = inspect.filter(|_| !is_exempt);
        let keyed =
            inspect.and_then(|it| it.with_key(request, |key| limiters.for_key_at(key, now)));
        let rank =
            Rank { is_overall: keyed.is_none(), kind: P::Limit::KIND, serial: limiters.serial };
        Self {
            waiter: Waiter::new(keyed.unwrap_or_else(|| limiters.main_ref())),
            cost: inspect.map_or(Cost::ONE, |it| it.cost(request)),
            rank,
            was_held_back: false,
            is_bypassed: None,
            is_exempt,
            pass: is_exempt.then(|| exempt(limiters.main_ref())),
        }
    }

    pub(crate) fn into_pass(mut self) -> P {
        self.pass.take().expect("the request was admitted")
    }

    fn request(&self, terms: Terms, route: Route) -> Request {
        let deadline = terms.deadline.map_or(NEVER, |it| self.waiter.limiter.clock().time_of(it));
        Request { cost: self.cost, deadline, route, class: terms.class }
    }
}

/// The inner service has failed. Its error is kept by whoever polled it.
pub(crate) struct InnerFailed;

type Turn = Poll<Result<(), Failure<InnerFailed>>>;

/// A [`Stage`] of either kind.
trait AnyStage {
    fn rank(&self) -> Rank;

    /// What tells a key's limiter from others. `None` for an overall one.
    fn key_limiter(&self) -> Option<usize>;

    /// The bounds that it enforces on its queue.
    fn queue_limits(&self) -> Option<QueueLimits>;

    /// A limit that only observes has no bounds, so the backlog must not stand in its queue.
    fn is_bypassed(&mut self) -> bool;

    /// Joins the queue, unless it is in it.
    fn join(&mut self, terms: Terms, later: Stages<'_, '_>) -> Result<(), Rejected>;

    fn poll_hold(
        &mut self,
        cx: &mut Context<'_>,
        poll_later: &mut dyn FnMut(&mut Context<'_>) -> Turn,
    ) -> Turn;

    /// Charges the request, if it may go here and `admit_later`, which runs under the lock, agrees.
    fn admit(&mut self, now: Instant, terms: Terms, admit_later: &mut dyn FnMut() -> bool) -> bool;

    fn leave(&mut self);
}

impl<P: Pass> AnyStage for Stage<P> {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn key_limiter(&self) -> Option<usize> {
        (!self.rank.is_overall).then(|| Arc::as_ptr(&self.waiter.limiter).addr())
    }

    fn queue_limits(&self) -> Option<QueueLimits> {
        let rules = self.waiter.limiter.rules();
        rules.limits.filter(|_| !rules.options.observe_only)
    }

    fn is_bypassed(&mut self) -> bool {
        let limiter = &self.waiter.limiter;
        *self.is_bypassed.get_or_insert_with(|| limiter.rules().options.observe_only)
    }

    fn join(&mut self, terms: Terms, later: Stages<'_, '_>) -> Result<(), Rejected> {
        if self.waiter.id().is_some() {
            return Ok(());
        }
        let later = || later.iter().flatten();
        let mut route =
            if later().next().is_some() { terms.stack_route } else { terms.inner_route };
        if !self.rank.is_overall {
            route = route.after_key(later().filter_map(|stage| stage.key_limiter()));
        }
        // A queue with no bounds of its own would keep the backlog from those that have some.
        let is_unbounded = later().next().is_some() && self.queue_limits().is_none();
        let limits = is_unbounded.then(|| later().find_map(|stage| stage.queue_limits())).flatten();
        self.waiter.join_within(self.request(terms, route), limits)
    }

    fn poll_hold(
        &mut self,
        cx: &mut Context<'_>,
        poll_later: &mut dyn FnMut(&mut Context<'_>) -> Turn,
    ) -> Turn {
        // A key checks that it still has its turn before it asks for those that others need. If it has
        // left its turn to another route, it keeps its places further on until they come up.
        self.waiter.has_asked_route =
            self.waiter.has_asked_route && (self.rank.is_overall || self.waiter.is_blocked());
        let turn = self.waiter.poll_hold(cx, poll_later);
        self.was_held_back |= turn.is_pending() && !self.waiter.has_asked_route;
        turn
    }

    fn admit(&mut self, now: Instant, terms: Terms, admit_later: &mut dyn FnMut() -> bool) -> bool {
        let (id, request) = (self.waiter.id(), self.request(terms, Route::DIRECT));
        let limiter = self.waiter.limiter.clone();
        let mut state = limiter.lock_unsettled(limiter.clock().time_of(now));
        let State { queue, current, .. } = &mut *state;
        // A newcomer never comes back to settle the queue, so there must be nobody in it.
        let is_possible = id.is_some() || !queue.is_active();
        let is_bypassed = self.is_bypassed == Some(true);
        let may_go = is_bypassed || (is_possible && queue.may_admit(id, &request, &current.rules));
        if !(may_go && admit_later()) {
            return false;
        }
        if is_bypassed && !queue.is_open() && P::Limit::KIND == Kind::Rate {
            // Enforcement has begun since it came, and nothing is owed for what came before.
            drop(state);
            self.pass = Some(P::uncharged(limiter));
            return true;
        }
        queue.policy().on_upstream_backlog(if self.was_held_back { terms.backlog } else { 0 });
        let (receipt, waited) = limiter.admit(&mut state, id, &request);
        if id.is_some() {
            self.waiter.set_sending();
        }
        drop(state);
        limiter.released(terms.class, waited);
        self.pass = Some(P::new(limiter, receipt, self.cost));
        true
    }

    fn leave(&mut self) {
        self.waiter.leave();
    }
}

type Stages<'a, 'b> = &'b mut [Option<&'a mut dyn AnyStage>];

/// The stages of one request, in the order in which they are passed.
#[derive(Default)]
pub(crate) struct Chain<'a> {
    stages: [Option<&'a mut dyn AnyStage>; MAX_STAGES],
    len: usize,
}

/// What all the stages of one request have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) deadline: Option<Instant>,
    /// The backlog stands in the first queue, so that must know the class too.
    pub(crate) class: Class,
    /// How many other requests wait in the stack.
    pub(crate) backlog: usize,
    /// Stands for the stack's later limits.
    pub(crate) stack_route: Route,
    /// Stands for the inner service.
    pub(crate) inner_route: Route,
}

/// What comes after the last stage.
pub(crate) trait Destination {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), InnerFailed>>;

    /// Gives back whatever `poll_ready` has reserved.
    fn release(&mut self);
}

impl<'a> Chain<'a> {
    pub(crate) fn add<P: Pass>(&mut self, stage: &'a mut Stage<P>) {
        if stage.is_exempt {
            return;
        }
        let is_earlier = |other: &&Option<&mut dyn AnyStage>| {
            other.as_ref().is_some_and(|other| other.rank() < stage.rank)
        };
        let index = self.stages.iter().take_while(is_earlier).count();
        self.stages[self.len] = Some(stage);
        self.len += 1;
        self.stages[index..self.len].rotate_right(1);
    }

    /// Charges all limiters if the request may go now at each, and otherwise none.
    pub(crate) fn try_admit(&mut self, now: Instant, terms: Terms) -> bool {
        admit(&mut self.stages, now, terms)
    }

    /// Joins the first queue.
    pub(crate) fn join(&mut self, terms: Terms) -> Result<(), Rejected> {
        join_first(&mut self.stages, terms)
    }

    /// Waits until all limiters have admitted the request. [`leave`](Self::leave) must follow.
    pub(crate) fn poll_admit(
        &mut self,
        cx: &mut Context<'_>,
        terms: Terms,
        destination: &mut dyn Destination,
    ) -> Turn {
        loop {
            std::task::ready!(poll_turns(&mut self.stages, cx, terms, destination))?;
            // This fails only if another thread has just taken a turn back.
            if self.try_admit(Instant::now(), terms) {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Lets the next requests follow.
    pub(crate) fn leave(&mut self) {
        leave(&mut self.stages);
    }
}

fn admit(stages: Stages<'_, '_>, now: Instant, terms: Terms) -> bool {
    let [Some(stage), later @ ..] = stages else { return true };
    stage.admit(now, terms, &mut || admit(later, now, terms))
}

fn join_first(stages: Stages<'_, '_>, terms: Terms) -> Result<(), Rejected> {
    let [Some(stage), later @ ..] = stages else { return Ok(()) };
    if stage.is_bypassed() { join_first(later, terms) } else { stage.join(terms, later) }
}

fn poll_turns(
    stages: Stages<'_, '_>,
    cx: &mut Context<'_>,
    terms: Terms,
    destination: &mut dyn Destination,
) -> Turn {
    let [Some(stage), later @ ..] = stages else {
        return destination.poll_ready(cx).map_err(Failure::Inner);
    };
    if stage.is_bypassed() {
        return poll_turns(later, cx, terms, destination);
    }
    stage.join(terms, later).map_err(Failure::Rejected)?;
    let mut waits_for_later = false;
    let turn = stage.poll_hold(cx, &mut |cx| {
        let turn = poll_turns(later, cx, terms, destination);
        waits_for_later = turn.is_pending();
        turn
    });
    if turn.is_pending() && !waits_for_later && !stage.rank().is_overall {
        // The key has no turn, or has lost it to a pause. Other keys must not wait for that.
        leave(later);
        destination.release();
    }
    turn
}

/// The last goes first, so that the request which follows finds its way clear.
fn leave(stages: Stages<'_, '_>) {
    stages.iter_mut().rev().flatten().for_each(|stage| stage.leave());
}
