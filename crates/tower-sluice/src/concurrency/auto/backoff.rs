//! Sending one request at a time while nothing succeeds, and speeding up once something does.

use super::{Seconds, moment::Moment};

/// Each failure multiplies the gap between requests by this, and then each success divides it.
const FACTOR: f64 = 4.0;
pub(super) const FIRST_GAP: Seconds = 0.01;
/// The gap is at most two thirds of the silence expected, within these bounds. That is how late the
/// backend's return may be noticed.
pub(super) const LONGEST_GAP: (Seconds, Seconds) = (1.0, 8.0);
/// A silence with this many steps is too long for chance.
const SURE_STEPS: u32 = 3;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    /// How many may be in flight, of the requests from the sequence number `first` on.
    limit: usize,
    first: u64,
    /// The requests from before that which are still in flight. Refusals are quick and answers can
    /// take minutes, so waiting for these would idle a backend that has long had room again.
    earlier: usize,
    pub(super) gap: Seconds,
    /// `None` once a request has succeeded, and the backoff is being undone.
    pub(super) silent_since: Option<Seconds>,
    /// How many times it has backed off in this silence.
    steps: u32,
}

impl Backoff {
    /// One step further, from requests that were `spacing` apart. The silence has lasted `since`
    /// then, and may last for `expected`.
    pub(super) fn step(
        self,
        since: Seconds,
        spacing: Seconds,
        expected: Seconds,
        moment: &Moment,
    ) -> Self {
        let longest = (expected / 1.5).clamp(LONGEST_GAP.0, LONGEST_GAP.1).max(self.gap);
        let gap = (FACTOR * spacing).clamp(FIRST_GAP, longest);
        Self {
            limit: 1,
            first: moment.next_sequence,
            earlier: moment.in_flight.saturating_sub(1),
            gap,
            silent_since: Some(since),
            steps: self.steps.saturating_add(1),
        }
    }

    /// How many may be in flight in all.
    pub(super) fn limit(&self) -> usize {
        self.limit + self.earlier
    }

    pub(super) fn make_room(&mut self, room: usize) {
        self.limit = self.limit.max(room.saturating_sub(self.earlier));
    }

    /// The request `sequence` has ended, in whatever way.
    pub(super) fn on_finish(&mut self, sequence: u64, moment: &Moment) {
        let left = self.earlier.saturating_sub(usize::from(sequence < self.first));
        // The end of an untimed request is never reported.
        self.earlier = left.min(moment.in_flight.saturating_sub(1));
    }

    /// Whether it has been undone so far that demand doesn't notice it.
    pub(super) fn is_over(&self, moment: &Moment) -> bool {
        self.limit > 4 * (moment.in_flight.saturating_sub(self.earlier) + 2)
    }

    /// `duration` is the mean time for which a success has its slot.
    pub(super) fn on_success(&mut self, duration: Seconds) {
        (self.gap, self.silent_since, self.steps) = (self.gap / FACTOR, None, 0);
        if self.gap < duration {
            (self.gap, self.limit) = (0.0, self.limit + 1);
        }
    }

    /// Whether requests are still a second or more apart.
    pub(super) fn is_deep(&self) -> bool {
        self.gap >= LONGEST_GAP.0
    }

    pub(super) fn is_beyond_chance(&self) -> bool {
        self.steps >= SURE_STEPS
    }
}

#[cfg(test)]
mod tests {
    use super::{Backoff, Moment};

    /// As a request ends, with `in_flight` that include it, and 100 started so far.
    fn moment(in_flight: usize) -> Moment {
        Moment { next_sequence: 100, in_flight, ..Moment::default() }
    }

    #[test]
    fn one_request_may_start_beside_those_from_before() {
        let mut backoff = Backoff::default().step(0.0, 0.0, 0.0, &moment(21));
        assert_eq!(backoff.limit(), 21);
        backoff.on_finish(90, &moment(21));
        assert_eq!(backoff.limit(), 20, "the slot of an earlier request is not handed on");
        backoff.on_finish(100, &moment(20));
        assert_eq!(backoff.limit(), 20, "that of a later one is");
    }

    #[test]
    fn earlier_requests_that_ended_unseen_leave_no_room_behind() {
        let mut backoff = Backoff::default().step(0.0, 0.0, 0.0, &moment(21));
        backoff.on_finish(100, &moment(1));
        assert_eq!(backoff.limit(), 1);
    }
}
