//! The state that a layer's clones and services share, and where a request goes.

use std::sync::Arc;

use super::{
    destination::Destination,
    model::{Plan, StableHash},
    pool::Pool,
    state::Offer,
    ticket::Ticket,
};
use crate::Inspect;

pub(super) struct Router {
    /// The one dedicated backend. With a pool, it stands for all the members.
    pub(super) root: Arc<Destination>,
    pub(super) pool: Option<Box<Pool>>,
    /// The plan that is made of the overall cap.
    pub(super) overall: Option<Arc<Plan>>,
    pub(super) has_keys: bool,
    pub(super) is_sticky: bool,
}

impl Router {
    /// Does what is due at the first request, whose response `T` is judged by `C`.
    #[inline]
    pub(super) fn start<C, T>(&self) {
        self.root.start();
        let telemetry = &self.root.context.telemetry;
        telemetry.misuse.check::<C, T>(&telemetry.identity.name);
    }

    /// Whether the plan has ended, and a request should wait for dedicated if that is not ready.
    #[inline]
    pub(super) fn needs_only_dedicated(&self) -> bool {
        self.root.main.is_warm()
            && self.pool.is_none()
            && !self.root.context.rules.health.watches_after_end
    }

    /// A request goes dedicated if it gets a ticket for that, which means that `is_ready` has just
    /// said yes.
    #[inline(always)]
    pub(super) fn route<Req>(
        &self,
        request: &Req,
        inspect: Option<&Inspect<Req>>,
        mut is_ready: impl FnMut(&Destination) -> bool,
    ) -> Option<Ticket> {
        let Some(inspect) = inspect else { return self.offer(None, None, 1, &mut is_ready) };
        if inspect.keeps_shared(request) {
            return None;
        }
        let cost = inspect.cost(request).total();
        let name = &self.root.context.telemetry.identity.name;
        let user = inspect.with_tenant(request, |user| StableHash::of(name, user));
        let keyed =
            inspect.with_key(request, |key| self.offer(Some(key), user, cost, &mut is_ready));
        keyed.unwrap_or_else(|| self.offer(None, user, cost, &mut is_ready))
    }

    #[inline(always)]
    fn offer(
        &self,
        key: Option<&str>,
        user: Option<StableHash>,
        cost: u64,
        is_ready: &mut impl FnMut(&Destination) -> bool,
    ) -> Option<Ticket> {
        let offer = Offer { cost, fraction: user.map(StableHash::fraction), weight: 1.0 };
        let elapsed = self.root.context.elapsed();
        match &self.pool {
            None => self.root.offer(key, offer, elapsed, is_ready),
            Some(pool) => pool.offer(self.root.gate(elapsed), key, user, offer, elapsed, is_ready),
        }
    }
}
