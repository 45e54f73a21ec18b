//! What one round of requests showed, and how two of them compare.

use std::time::Duration;

use super::{Seconds, estimate::Estimate, geometric_mean::GeometricMean};
use crate::concurrency::{Evidence, Measurement};

/// Shorter times count as this long. Such delays are mostly scheduling, and not worth a limit.
pub(super) const MIN_DURATION: Seconds = 0.001;

/// Numbers in flight within this ratio of each other are about the same.
pub(super) const ALIKE: f64 = 1.3;

/// A rise is believed at this many standard errors.
const SURE: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    pub(super) requests: f64,
    /// The mean and the highest number in flight, as its requests started.
    pub(super) in_flight: f64,
    pub(super) peak: f64,
    /// The share of its requests that found the limit full.
    pub(super) held_share: f64,
    /// The mean time to a response, or to the first data of a held body.
    pub(super) rtt: Seconds,
    /// The same, or if `includes_bodies` the mean time for which a slot was held.
    pub(super) time: Seconds,
    pub(super) includes_bodies: bool,
    /// The shortest of those times, and their mean if each is weighted by its length. The latter is
    /// about how long the slow kind of request takes, whatever its share.
    pub(super) fastest: Seconds,
    pub(super) slow: Seconds,
    /// The squared relative error of `time`.
    pub(super) variance: f64,
    /// It is taken only while the limit doubles.
    pub(super) geometric_rtt: GeometricMean,
}

impl Reading {
    /// How long a request takes. By Little's law, throughput is `in_flight` over this.
    pub(super) fn duration(&self) -> Seconds {
        self.time.max(MIN_DURATION)
    }

    /// Whether the limit, and not demand, decided how many were in flight.
    pub(super) fn is_held(&self) -> bool {
        self.held_share > 0.5
    }

    /// Whether about as many were in flight throughout, as with a fixed number of busy callers.
    pub(super) fn is_level(&self) -> bool {
        self.peak < ALIKE * self.in_flight
    }

    /// The logarithm of how many times longer requests take in `other`.
    pub(super) fn rise_to(&self, other: &Self) -> Estimate {
        let value = (other.duration() / self.duration()).ln();
        Estimate { value, error: (self.variance + other.variance).sqrt() }
    }

    /// Whether requests are surely faster than in `other`, by `bar`, which is a logarithm.
    ///
    /// A few requests can all miss the slow kind, and their mean is then a small part of the true
    /// one. So the error is taken as a share of the slower mean, and not of this one.
    pub(super) fn is_surely_faster(&self, other: &Self, bar: f64) -> bool {
        let rise = self.rise_to(other);
        (bar - rise.value).exp() + SURE * rise.error < 1.0
    }

    /// The logarithm of how many times more are in flight in `other`.
    pub(super) fn growth_to(&self, other: &Self) -> f64 {
        (other.in_flight / self.in_flight).ln()
    }

    /// How much of a change in concurrency comes back as delay: 0 if the backend has room, and 1 if
    /// more requests only queue. The two must differ in concurrency.
    pub(super) fn slope_to(&self, other: &Self) -> Estimate {
        let (rise, growth) = (self.rise_to(other), self.growth_to(other));
        Estimate { value: rise.value / growth, error: rise.error / growth.abs() }
    }

    /// How many in flight would give this throughput, if requests were as fast as in `faster`.
    pub(super) fn without_queue(&self, faster: &Self) -> f64 {
        self.in_flight * (faster.duration() / self.duration()).min(1.0)
    }

    /// Both as one reading.
    pub(super) fn pooled(self, newer: Self) -> Self {
        let requests = self.requests + newer.requests;
        let mean = |old: f64, new: f64| (old * self.requests + new * newer.requests) / requests;
        Self {
            requests,
            in_flight: mean(self.in_flight, newer.in_flight),
            rtt: mean(self.rtt, newer.rtt),
            time: mean(self.time, newer.time),
            // A round of a few may have had no fast request, so the lower value counts for more.
            fastest: mean(self.fastest.recip(), newer.fastest.recip()).recip(),
            slow: mean(self.slow * self.duration(), newer.slow * newer.duration())
                / mean(self.duration(), newer.duration()),
            variance: newer.variance * newer.requests / requests,
            ..newer
        }
    }

    /// This reading, with what `newer` knows of the requests: how much they vary, and how long
    /// their bodies take.
    pub(super) fn revised_by(self, newer: &Self) -> Self {
        let is_same_kind = self.includes_bodies == newer.includes_bodies;
        Self {
            // Its requests said nothing of bodies, so it must not weigh on a mean that has them.
            requests: if is_same_kind { self.requests } else { 1.0 },
            time: if is_same_kind { self.time } else { self.rtt + newer.time - newer.rtt },
            includes_bodies: newer.includes_bodies,
            variance: newer.variance * newer.requests / self.requests,
            ..self
        }
    }

    /// `None` unless the one with more in flight is the slower.
    pub(super) fn evidence_with(&self, other: &Self) -> Option<Evidence> {
        let (fewer, more) =
            if self.in_flight < other.in_flight { (self, other) } else { (other, self) };
        let observe = |it: &Self| Measurement {
            in_flight: it.in_flight,
            rtt: Duration::from_secs_f64(it.rtt),
        };
        (more.time > fewer.time)
            .then(|| Evidence::Queueing { fewer: observe(fewer), more: observe(more) })
    }
}
