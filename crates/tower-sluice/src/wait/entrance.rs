//! A service's way into its limiter, and back-pressure mode.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use tower_service::Service;

use super::{
    Gate, Limiters, Observer,
    door::Promise,
    line::Claim,
    list::Arrival,
    waiter::{Turn, Waiter},
};
use crate::clock::NEVER;

/// What one service has got from `poll_ready` since its last call.
#[repr(u8)] // A tag of its own is cheaper to test than one packed into the `Duration`.
pub(super) enum Readiness<G: Gate> {
    Idle,
    /// Back-pressure: in the line.
    Waiting(Waiter<G>),
    /// Back-pressure: has a turn.
    Promised {
        promise: Promise,
        waited: Duration,
    },
    /// Queue mode: the inner service was polled, and may be holding capacity.
    Polled {
        ready: bool,
    },
}

pub(crate) struct Entrance<G: Gate> {
    pub(crate) limiters: Arc<Limiters<G>>,
    pub(super) readiness: Readiness<G>,
    pub(super) origin: u32,
}

impl<G: Gate> Entrance<G> {
    pub(crate) fn new(limiters: Arc<Limiters<G>>) -> Self {
        static NEXT_ORIGIN: AtomicU32 = AtomicU32::new(0);
        Self { limiters, readiness: Readiness::Idle, origin: NEXT_ORIGIN.fetch_add(1, Relaxed) }
    }

    /// `poll_ready` in back-pressure mode.
    #[inline]
    pub(crate) fn poll_turn<S: Service<Req>, Req>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut S,
    ) -> Poll<Result<(), S::Error>> {
        let limiter = self.limiters.main();
        let has_turn = match self.readiness {
            Readiness::Idle => limiter.try_promise().is_some_and(|promise| {
                self.readiness = Readiness::Promised { promise, waited: Duration::ZERO };
                true
            }),
            // A promise that is no longer fresh could lapse before the call, so it is given up.
            Readiness::Promised { promise, .. } => limiter.door.is_fresh(promise),
            _ => false,
        };
        if has_turn && let Poll::Ready(result) = inner.poll_ready(cx) {
            if result.is_err() {
                self.give_up();
            }
            return Poll::Ready(result);
        }
        self.poll_in_line(cx, inner)
    }

    fn poll_in_line<S: Service<Req>, Req>(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut S,
    ) -> Poll<Result<(), S::Error>> {
        loop {
            if let Readiness::Waiting(waiter) = &mut self.readiness {
                let turn = ready!(waiter.poll(cx, Claim::Promise, |cx| inner.poll_ready(cx)));
                self.readiness = Readiness::Idle;
                match turn {
                    Turn::Taken { promise: Some(promise), waited } => {
                        self.readiness = Readiness::Promised { promise, waited };
                    }
                    Turn::InnerFailed(error) => return Poll::Ready(Err(error)),
                    // With no promise in hand, the call goes as a debt.
                    Turn::Taken { .. } | Turn::Refused(_) => {}
                }
                return Poll::Ready(Ok(()));
            }
            let asked_inner = matches!(self.readiness, Readiness::Promised { .. });
            self.give_up();
            let limiter = self.limiters.main();
            let Ok(Some(key)) =
                limiter.join(Arrival { cost: 1, deadline: NEVER, origin: self.origin }, false)
            else {
                unreachable!("a line with no limits refuses nobody");
            };
            self.readiness = Readiness::Waiting(Waiter::new(limiter.clone(), key, asked_inner));
        }
    }

    /// `call` in back-pressure mode.
    #[inline]
    pub(crate) fn call<S: Service<Req>, Req>(
        &mut self,
        inner: &mut S,
        request: Req,
    ) -> (S::Future, G::Pass) {
        let limiter = self.limiters.main();
        let (promise, waited) = match self.readiness {
            Readiness::Promised { promise, waited } => (Some(promise), waited),
            _ => (None, Duration::ZERO),
        };
        self.readiness = Readiness::Idle;
        limiter.redeem(promise);
        let pass = G::pass(limiter);
        limiter.shared.line_metrics().released(waited);
        (inner.call(request), pass)
    }

    fn give_up(&mut self) {
        let readiness = mem::replace(&mut self.readiness, Readiness::Idle);
        if let Readiness::Promised { promise, .. } = readiness {
            self.limiters.main().end_promise(promise);
        }
    }
}

/// A clone has no turn and no place in the line.
impl<G: Gate> Clone for Entrance<G> {
    fn clone(&self) -> Self {
        Self { limiters: self.limiters.clone(), readiness: Readiness::Idle, origin: self.origin }
    }
}

impl<G: Gate> Drop for Entrance<G> {
    fn drop(&mut self) {
        self.give_up();
    }
}
