//! How much more a bucket would take in, for a server to tell its clients.

use std::time::Duration;

use super::{Handle, Rate, policy::RatePolicy};
use crate::{
    Inspect,
    admission::{LimiterRef, Request, Route},
    class::Class,
};

/// What is left of a bucket for one caller.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remaining {
    /// The slowest.
    pub(crate) rate: Rate,
    /// How many requests of cost 1 it would take in now.
    pub(crate) units: u64,
    /// The time until it has drained, or if it is full until it has room.
    pub(crate) reset: Duration,
}

/// The bucket and the class of one request, to be read when it has been answered.
pub(crate) struct Meter {
    limiter: LimiterRef<RatePolicy>,
    class: Class,
}

impl Meter {
    /// `None` for a request that is exempt.
    pub(crate) fn new<Req>(
        Handle { limiters }: &Handle,
        inspect: Option<&Inspect<Req>>,
        request: &Req,
    ) -> Option<Self> {
        if inspect.is_some_and(|it| it.is_exempt(request)) {
            return None;
        }
        let now = limiters.main().clock().now();
        let keyed =
            inspect.and_then(|it| it.with_key(request, |key| limiters.for_key_at(key, now)));
        Some(Self {
            limiter: keyed.unwrap_or_else(|| limiters.main_ref()),
            class: inspect.map_or(Class::NONE, |it| limiters.classes().of_request(it, request)),
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.limiter.telemetry.identity.name
    }

    /// `None` while the bucket only observes.
    pub(crate) fn read(&self) -> Option<Remaining> {
        let state = &mut *self.limiter.lock();
        let (settings, rules) = (&state.current.settings, &state.current.rules);
        let rate = settings.full_rates().max_by_key(|rate| rate.time_for(1))?;
        let request = Request { class: self.class, ..Request::plain(Route::DIRECT) };
        let (units, reset) = state.queue.headroom(request, rate.max_units(), rules);
        (!rules.options.observe_only).then_some(Remaining { rate, units, reset })
    }
}
