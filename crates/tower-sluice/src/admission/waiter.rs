//! One request's way through a limiter: at once, or as a waiter. Services, permits and stacks all
//! come through here.

use std::{
    mem,
    task::{Context, Poll},
    time::Duration,
};

use super::{
    limiter::{Limiter, LimiterRef, State, Time},
    list::WaiterId,
    policy::{ClockUse, Kind, Policy},
    queue::{Claim, Downstream, Reservation, Verdict, WaitQueue},
    rules::{QueueLimits, Request, Route, Rules},
    settings::Limit,
};
use crate::{cost::Cost, error::Rejected};

/// What an admitted request carries until it ends.
pub(crate) trait Pass {
    type Limit: Limit;

    fn new(
        limiter: LimiterRef<Self::Limit>,
        receipt: <Self::Limit as Policy>::Receipt,
        cost: Cost,
    ) -> Self;

    /// One that has been charged nothing, and reports nothing.
    fn uncharged(limiter: LimiterRef<Self::Limit>) -> Self;
}

/// The pass of a request that the limit doesn't apply to.
pub(super) fn exempt<P: Pass>(limiter: LimiterRef<P::Limit>) -> P {
    limiter.telemetry.exempted();
    P::uncharged(limiter)
}

impl<L: Limit> Limiter<L> {
    /// Charges a request if it need not wait. `now` is the time, if it has been read already.
    #[inline(always)]
    pub(super) fn try_admit(&self, request: &Request, now: Option<Duration>) -> Option<L::Receipt> {
        let receipt = self.update(
            now.map_or(Time::IfNeeded(ClockUse::ToCharge), Time::At),
            #[inline(always)]
            |state| {
                let State { queue, current, .. } = state;
                let may_go = queue.may_admit(None, request, &current.rules)
                    || (self.read_clock_again(queue)
                        && queue.may_admit(None, request, &current.rules));
                if may_go { Some(self.admit(state, None, request).0) } else { None }
            },
        )?;
        self.released(request.class, Duration::ZERO);
        Some(receipt)
    }

    /// Reserves a turn if that needs no wait.
    #[inline(always)]
    pub(super) fn try_reserve(&self) -> Option<Reservation> {
        self.update(
            Time::IfNeeded(ClockUse::Always),
            #[inline(always)]
            |State { queue, .. }| match queue.try_reserve() {
                None if self.read_clock_again(queue) => queue.try_reserve(),
                reservation => reservation,
            },
        )
    }

    /// The time was read before the lock was won, and a slot may have come since. One needless
    /// waiter would make all who follow queue too. Returns whether it is worth asking again.
    #[cold]
    fn read_clock_again(&self, queue: &mut WaitQueue<L>) -> bool {
        let may_help = L::KIND == Kind::Rate && !queue.has_backlog();
        if may_help {
            queue.set_time(self.clock().now());
        }
        may_help
    }

    /// Charges a call in back-pressure mode. Without a valid reservation it may be over the limit,
    /// and later requests then wait longer.
    #[inline(always)]
    pub(super) fn redeem(&self, reservation: Option<Reservation>) -> L::Receipt {
        self.update(
            Time::IfNeeded(ClockUse::ToCharge),
            #[inline(always)]
            |state| {
                let queue = &mut state.queue;
                if !reservation.is_some_and(|it| queue.release(it)) && !queue.has_room() {
                    self.telemetry.sent_over_limit();
                }
                self.admit(state, None, &Request::plain(Route::DIRECT)).0
            },
        )
    }
}

/// Admits a request that will not wait, or refuses it.
pub(crate) fn admit_now<P: Pass>(
    limiter: LimiterRef<P::Limit>,
    request: Request,
) -> Result<P, Rejected> {
    let mut locked = limiter.lock();
    let State { queue, current, .. } = &mut *locked;
    // Working out the refusal lets the policy act on the time, which may make room after all.
    if !queue.may_admit(None, &request, &current.rules) {
        let rejected = queue.refuse(request, &current.rules);
        if !queue.is_open() && !queue.may_admit(None, &request, &current.rules) {
            return Err(limiter.refusal(rejected, request.class));
        }
    }
    let (receipt, waited) = limiter.admit(&mut locked, None, &request);
    drop(locked);
    limiter.released(request.class, waited);
    Ok(P::new(limiter, receipt, request.cost))
}

/// Why a wait ended with nothing sent.
pub(crate) enum Failure<E> {
    Rejected(Rejected),
    /// The inner service's `poll_ready` failed.
    Inner(E),
}

/// Asks what comes after the limiter whether it is ready.
pub(super) trait PollRoute<E>:
    FnMut(&mut Context<'_>) -> Poll<Result<(), Failure<E>>>
{
}

impl<E, F: FnMut(&mut Context<'_>) -> Poll<Result<(), Failure<E>>>> PollRoute<E> for F {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Outside,
    Queued(WaiterId),
    /// It was admitted from the queue, which has to be told when it is on its way.
    Sending,
}

/// A place in a queue. Dropping it gives the place up.
pub(super) struct Waiter<L: Limit> {
    pub(super) limiter: LimiterRef<L>,
    place: Place,
    /// The route is first polled when the turn comes, so that waiters don't tie up its capacity.
    /// From then on it may hold some, and is polled every time.
    pub(super) has_asked_route: bool,
}

impl<L: Limit> Waiter<L> {
    /// One that has yet to join.
    #[inline]
    pub(super) fn new(limiter: LimiterRef<L>) -> Self {
        Self { limiter, place: Place::Outside, has_asked_route: false }
    }

    pub(super) fn id(&self) -> Option<WaiterId> {
        match self.place {
            Place::Queued(id) => Some(id),
            Place::Outside | Place::Sending => None,
        }
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.id().is_some_and(|id| self.limiter.lock().queue.is_blocked(id))
    }

    pub(super) fn join(&mut self, request: Request) -> Result<(), Rejected> {
        self.join_within(request, None)
    }

    /// `limits` apply if the queue has none of its own.
    pub(super) fn join_within(
        &mut self,
        request: Request,
        limits: Option<QueueLimits>,
    ) -> Result<(), Rejected> {
        debug_assert_eq!(self.place, Place::Outside);
        let State { queue, current, .. } = &mut *self.limiter.lock();
        let id = queue
            .join(request, &Rules { limits: current.rules.limits.or(limits), ..current.rules });
        self.place = Place::Queued(id.map_err(|it| self.limiter.refusal(it, request.class))?);
        Ok(())
    }

    /// Waits for a turn and a ready route, and is then charged. Also returns how long it waited.
    ///
    /// Under a rate the next request follows only when this waiter [leaves](Self::leave).
    pub(super) fn poll_admit<P: Pass<Limit = L>, E>(
        &mut self,
        cx: &mut Context<'_>,
        poll_route: impl PollRoute<E>,
    ) -> Poll<Result<(P, Duration), Failure<E>>> {
        let poll = self.poll_turn(cx, Claim::Send, poll_route, |limiter, state, id, _| {
            let request = state.queue.request(id);
            let place = if L::KIND == Kind::Rate { Place::Sending } else { Place::Outside };
            ((limiter.admit(state, Some(id), &request), request), place)
        });
        poll.map_ok(|((receipt, waited), request)| {
            self.limiter.released(request.class, waited);
            (P::new(self.limiter.clone(), receipt, request.cost), waited)
        })
    }

    /// Waits for a turn, and makes a reservation of it. Also returns how long it waited.
    /// The route is ready if it [has been asked](Self::has_asked_route).
    pub(super) fn poll_reserve<E>(
        &mut self,
        cx: &mut Context<'_>,
        poll_route: impl PollRoute<E>,
    ) -> Poll<Result<(Reservation, Duration), Failure<E>>> {
        self.poll_turn(cx, Claim::Reserve, poll_route, |_, state, id, _| {
            (state.queue.reserve(id), Place::Outside)
        })
    }

    /// Waits for a turn and a ready route, and stays in the queue with that turn.
    pub(super) fn poll_hold<E>(
        &mut self,
        cx: &mut Context<'_>,
        poll_route: impl PollRoute<E>,
    ) -> Poll<Result<(), Failure<E>>> {
        self.poll_turn(cx, Claim::Send, poll_route, |_, state, id, cx| {
            (state.queue.park(id, Downstream::Ready, cx.waker()), Place::Queued(id))
        })
    }

    /// Notes that it was admitted under a lock that didn't settle the queue.
    pub(super) fn set_sending(&mut self) {
        self.place = Place::Sending;
    }

    #[inline]
    pub(super) fn leave(&mut self) {
        self.has_asked_route = false;
        match mem::replace(&mut self.place, Place::Outside) {
            Place::Outside => {}
            Place::Queued(id) => _ = self.limiter.lock().queue.remove(id),
            Place::Sending => self.limiter.lock().queue.sent(),
        }
    }

    fn poll_turn<R, E>(
        &mut self,
        cx: &mut Context<'_>,
        claim: Claim,
        mut poll_route: impl PollRoute<E>,
        take_turn: impl FnOnce(&Limiter<L>, &mut State<L>, WaiterId, &Context<'_>) -> (R, Place),
    ) -> Poll<Result<R, Failure<E>>> {
        loop {
            let downstream = match self.has_asked_route.then(|| poll_route(cx)) {
                None => Downstream::Unasked,
                Some(Poll::Pending) => Downstream::Pending,
                Some(Poll::Ready(Ok(()))) => Downstream::Ready,
                Some(Poll::Ready(Err(failure))) => return Poll::Ready(Err(failure)),
            };
            let Place::Queued(id) = &mut self.place else {
                panic!("polled after completion");
            };
            let state = &mut *self.limiter.lock();
            let class = state.queue.request(*id).class;
            match state.queue.poll(id, downstream, claim, cx.waker(), &state.current.rules) {
                Verdict::AskDownstream => self.has_asked_route = true,
                Verdict::Wait => {
                    self.limiter.watch(state);
                    return Poll::Pending;
                }
                Verdict::Admit | Verdict::Overtake => {
                    let (result, place) = take_turn(&self.limiter, state, *id, cx);
                    if let Place::Queued(_) = place {
                        self.limiter.watch(state);
                    }
                    self.place = place;
                    return Poll::Ready(Ok(result));
                }
                Verdict::Reject(rejected) => {
                    self.place = Place::Outside;
                    let rejected = self.limiter.refusal(rejected, class);
                    return Poll::Ready(Err(Failure::Rejected(rejected)));
                }
            }
        }
    }
}

impl<L: Limit> Drop for Waiter<L> {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}
