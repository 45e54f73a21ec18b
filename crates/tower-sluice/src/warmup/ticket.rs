//! What a request carries to its backend, so that its outcome is counted.

use std::{sync::Arc, time::Duration};

use super::{
    driver::Warmup,
    hook::{Backend, MemberName},
    model::Observed,
    state::{Charge, Purpose, Verdict},
};
use crate::{Outcome, clock::Stamp};

/// A request that is dropped after this long was probably timed out, and counts as a failure.
const SLOW_CANCELLATION: Duration = Duration::from_secs(1);

/// How a request ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum End {
    Response(Outcome),
    /// Shared's errors are not classified, and have [`Outcome::Ignore`].
    Error(Outcome),
    /// A limiter of ours refused it, so it says nothing about the backend.
    Refused,
    Dropped,
}

/// Dropping it reports a cancellation.
pub(super) struct Ticket {
    /// `None` once the request has been accounted for.
    warmup: Option<Arc<Warmup>>,
    charge: Charge,
}

impl Ticket {
    #[inline]
    pub(super) fn new(warmup: Arc<Warmup>, charge: Charge) -> Self {
        Self { warmup: Some(warmup), charge }
    }

    /// For a request that goes to shared, if `warmup` is judged against such requests.
    #[inline]
    pub(super) fn baseline(warmup: &Arc<Warmup>, elapsed: Duration) -> Option<Self> {
        warmup.context.rules.health.judges_against_shared.then(|| {
            let (at, routed_at) = (Stamp::default(), Stamp::of(elapsed));
            Self::new(
                warmup.clone(),
                Charge { units: 0, at, routed_at, purpose: Purpose::Baseline },
            )
        })
    }

    #[inline]
    pub(super) fn backend(&self) -> Backend {
        match self.charge.purpose {
            Purpose::Baseline => Backend::Shared,
            Purpose::Traffic | Purpose::Probe => Backend::Dedicated,
        }
    }

    /// The pool's member that it is for, until it has been accounted for.
    #[inline]
    pub(super) fn member(&self) -> Option<&MemberName> {
        Some(&self.warmup.as_ref()?.context.membership.as_ref()?.name)
    }

    /// The request will not be sent with this ticket.
    pub(super) fn refund(mut self) {
        if let Some(warmup) = self.warmup.take().filter(|_| self.backend() == Backend::Dedicated) {
            warmup.with(|state, rules| state.refund(self.charge, rules));
        }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, end: End) {
        let Some(warmup) = self.warmup.take() else { return };
        let (charge, context) = (self.charge, &*warmup.context);
        let age = || context.elapsed().saturating_sub(charge.routed_at.time());
        let verdict = match end {
            End::Response(outcome) | End::Error(outcome) => match outcome {
                Outcome::Success => Verdict::Success,
                Outcome::Overload { .. } => Verdict::Failure,
                Outcome::Ignore => Verdict::Neither,
            },
            End::Dropped if age() >= SLOW_CANCELLATION => Verdict::Failure,
            End::Dropped | End::Refused => Verdict::Neither,
        };
        // The classifier may not take shared's type of error, so in the comparison every error is a
        // failure, on both sides.
        let observed = match (end, verdict) {
            _ if !context.rules.health.judges_against_shared => None,
            (End::Error(_), _) | (_, Verdict::Failure) => Some(Observed::Failure),
            (_, Verdict::Success) => Some(Observed::Success { latency: age() }),
            (_, Verdict::Neither) => None,
        };
        warmup.with(
            #[inline(always)]
            |state, rules| {
                if let Some(observed) = observed {
                    state.observe(charge.purpose, observed, context.elapsed(), rules);
                }
                if charge.purpose != Purpose::Baseline {
                    state.finish(charge, verdict, || context.elapsed(), rules);
                }
            },
        );
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        if self.warmup.is_some() {
            self.finish(End::Dropped);
        }
    }
}
