//! One place in a line, in either mode.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::{
    Gate, Limiter,
    door::Promise,
    line::{Claim, Step},
    list::{Inner, Key},
};
use crate::error::Rejected;

/// How a wait ended.
pub(super) enum Turn<E> {
    /// The turn has come and the inner service is ready.
    Taken {
        waited: Duration,
        promise: Option<Promise>,
    },
    Refused(Rejected),
    InnerFailed(E),
}

/// Leaves the line when dropped.
pub(super) struct Waiter<G: Gate> {
    pub(super) limiter: Arc<Limiter<G>>,
    key: Option<Key>,
    /// The inner service is first polled when the turn comes, so that waiters don't tie up its
    /// capacity. From then on it may hold some, and is polled every time.
    asked_inner: bool,
    /// It was admitted in strict order, and the next one waits until it is dropped.
    departing: bool,
}

impl<G: Gate> Waiter<G> {
    pub(super) fn new(limiter: Arc<Limiter<G>>, key: Key, asked_inner: bool) -> Self {
        Self { limiter, key: Some(key), asked_inner, departing: false }
    }

    pub(super) fn poll<E>(
        &mut self,
        cx: &mut Context<'_>,
        claim: Claim,
        mut poll_inner: impl FnMut(&mut Context<'_>) -> Poll<Result<(), E>>,
    ) -> Poll<Turn<E>> {
        loop {
            let inner = match self.asked_inner.then(|| poll_inner(cx)) {
                None => Inner::Unasked,
                Some(Poll::Pending) => Inner::Pending,
                Some(Poll::Ready(Ok(()))) => Inner::Ready,
                Some(Poll::Ready(Err(error))) => return Poll::Ready(Turn::InnerFailed(error)),
            };
            let key = self.key.as_mut().expect("a waiter is dropped when its wait ends");
            match self.limiter.step(key, inner, claim, cx.waker()) {
                Step::Parked => return Poll::Pending,
                Step::AskInner => self.asked_inner = true,
                Step::Through { waited, promise } => {
                    self.key = None;
                    self.departing = G::STRICT_ORDER && matches!(claim, Claim::Admit);
                    return Poll::Ready(Turn::Taken { waited, promise });
                }
                Step::Refused(rejected) => {
                    self.key = None;
                    return Poll::Ready(Turn::Refused(rejected));
                }
            }
        }
    }
}

impl<G: Gate> Drop for Waiter<G> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.limiter.leave(key);
        } else if self.departing {
            self.limiter.update(|line| line.departing = false);
        }
    }
}
