//! Waiting for a pass with no service behind the limiter, as permits do.

use std::{
    convert::Infallible,
    fmt::Display,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::time::Instant;

use super::{
    keys::Limiters,
    rules::{Request, Route},
    waiter::{Failure, Pass, Waiter, admit_now},
};
use crate::{clock::NEVER, error::Rejected};

pub(crate) struct Acquiring<P: Pass> {
    limiters: Arc<Limiters<P::Limit>>,
    waiter: Waiter<P::Limit>,
}

impl<P: Pass> Acquiring<P> {
    pub(crate) fn new(limiters: Arc<Limiters<P::Limit>>) -> Self {
        Self { waiter: Waiter::new(limiters.main_ref()), limiters }
    }

    pub(crate) fn set_key(&mut self, key: impl Display) {
        self.waiter = Waiter::new(self.limiters.for_key(key));
    }

    pub(crate) fn now(mut self, cost: u64, deadline: Option<Instant>) -> Result<P, Rejected> {
        self.waiter.leave();
        admit_now(self.waiter.limiter.clone(), self.request(cost, deadline))
    }

    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        cost: u64,
        deadline: Option<Instant>,
    ) -> Poll<Result<P, Rejected>> {
        if self.waiter.id().is_none() {
            let (request, limiter) = (self.request(cost, deadline), &self.waiter.limiter);
            let now = deadline.map(|_| limiter.clock().now());
            if let Some(receipt) = limiter.try_admit(request, now) {
                return Poll::Ready(Ok(P::new(limiter.clone(), receipt)));
            }
            self.waiter.join(request)?;
        }
        let always_ready = |_: &mut Context<'_>| Poll::Ready(Ok::<_, Failure<Infallible>>(()));
        let result = ready!(self.waiter.poll_admit(cx, always_ready));
        self.waiter.leave();
        Poll::Ready(match result {
            Ok((pass, _)) => Ok(pass),
            Err(Failure::Rejected(rejected)) => Err(rejected),
        })
    }

    fn request(&self, cost: u64, deadline: Option<Instant>) -> Request {
        let deadline = deadline.map_or(NEVER, |it| self.limiters.main().clock().time_of(it));
        Request { cost, deadline, route: Some(Route::DIRECT) }
    }
}
