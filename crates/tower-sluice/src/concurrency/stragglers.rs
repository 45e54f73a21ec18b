//! Finding the requests that hang while others come and go.
//!
//! When a server is overloaded, requests end in about the order in which they started. One that
//! most later requests have overtaken is waiting for something else, such as its own dependency.

use std::{collections::VecDeque, time::Duration};

use super::Sample;
use crate::Outcome;

/// A younger request is only slow, and its time is evidence like any other.
const MIN_AGE: Duration = Duration::from_secs(1);
/// While this many hang, the next ones are not waited for that long: they would fill the limit.
const MANY: usize = 4;
const MIN_AGE_AMONG_MANY: Duration = Duration::from_millis(50);
/// This share of those that started after it must have ended, and at least so many.
const OVERTAKEN_BY_SHARE: f64 = 2.0 / 3.0;
const OVERTAKEN_BY: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Stragglers {
    /// The timed requests from the oldest that is in flight on, and `None` for one that has ended.
    requests: VecDeque<Option<Sample>>,
    /// The sequence number of the first of them.
    first: u64,
    ended: usize,
}

impl Stragglers {
    pub(super) fn on_start(&mut self, sequence: u64, now: Duration, in_flight: usize) {
        if self.requests.is_empty() {
            self.first = sequence;
        }
        self.requests.push_back(Some(Sample {
            sequence,
            started_at: now,
            rtt: Duration::ZERO,
            outcome: Some(Outcome::Ignore),
            first_data: None,
            held: Duration::ZERO,
            in_flight,
        }));
    }

    /// Returns whether the request still counts, and has not been taken out as a straggler.
    pub(super) fn on_first_data(&mut self, sample: &Sample) -> bool {
        self.place_of(sample)
            .and_then(Option::as_mut)
            .map(|it| it.first_data = sample.first_data)
            .is_some()
    }

    /// Returns whether the request still counted.
    pub(super) fn on_finish(&mut self, sample: &Sample) -> bool {
        let has_counted = self.place_of(sample).and_then(Option::take).is_some();
        self.ended += usize::from(has_counted);
        has_counted
    }

    /// Takes out a straggler, as a sample that says nothing of load. `hanging` were taken out before,
    /// and are still in flight.
    pub(super) fn take(&mut self, now: Duration, hanging: usize) -> Option<Sample> {
        while self.requests.front().is_some_and(Option::is_none) {
            self.requests.pop_front();
            (self.first, self.ended) = (self.first + 1, self.ended - 1);
        }
        let oldest = (*self.requests.front()?)?;
        let (age, later) = (now.saturating_sub(oldest.started_at), self.requests.len() - 1);
        let is_overtaken =
            self.ended >= OVERTAKEN_BY && self.ended as f64 >= OVERTAKEN_BY_SHARE * later as f64;
        let min_age = if hanging >= MANY { MIN_AGE_AMONG_MANY } else { MIN_AGE };
        (age >= min_age && is_overtaken).then(|| {
            self.requests.pop_front();
            self.first += 1;
            Sample { rtt: age, held: age, ..oldest }
        })
    }

    fn place_of(&mut self, sample: &Sample) -> Option<&mut Option<Sample>> {
        self.requests.get_mut(sample.sequence.checked_sub(self.first)? as usize)
    }
}
