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
use crate::{class::Class, clock::NEVER, cost::Cost, error::Rejected, key_text::with_key};

/// What the caller has said of its request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub(crate) cost: Cost,
    pub(crate) deadline: Option<Instant>,
    pub(crate) class: Class,
}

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

    pub(crate) fn class_of(&self, tenant: impl Display) -> Class {
        with_key(tenant, |tenant| self.limiters.classes().of_tenant(tenant))
    }

    pub(crate) fn now(mut self, wanted: Wanted) -> Result<P, Rejected> {
        self.waiter.leave();
        admit_now(self.waiter.limiter.clone(), self.request(wanted))
    }

    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        wanted: Wanted,
    ) -> Poll<Result<P, Rejected>> {
        if self.waiter.id().is_none() {
            let (request, limiter) = (self.request(wanted), &self.waiter.limiter);
            let now = wanted.deadline.map(|_| limiter.clock().now());
            if let Some(receipt) = limiter.try_admit(&request, now) {
                return Poll::Ready(Ok(P::new(limiter.clone(), receipt, request.cost)));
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

    fn request(&self, Wanted { cost, deadline, class }: Wanted) -> Request {
        let deadline = deadline.map_or(NEVER, |it| self.limiters.main().clock().time_of(it));
        Request { cost, deadline, route: Route::DIRECT, class }
    }
}
