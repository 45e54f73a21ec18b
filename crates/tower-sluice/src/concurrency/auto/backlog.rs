//! Telling requests that arrive by themselves from callers who wait for an answer first.
//!
//! Holding back the second kind only slows it down. Holding back the first builds a backlog that
//! has no end, unless throughput is as high as demand.

use crate::concurrency::Control;

/// A backlog that stays the same for this many looks is steady. None at all counts this much more.
const STEADY_LOOKS: u32 = 32;
const EMPTY_WEIGHT: u32 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backlog {
    /// The counts from which a change is measured.
    mark: Option<Counts>,
    looks_left: u32,
    has_shrunk: bool,
}

#[derive(Clone, Copy, Debug)]
struct Counts {
    waiting: f64,
    /// Those waiting and those in flight.
    open: f64,
    started: u64,
}

impl Backlog {
    /// Whether arrivals have built a backlog, and it has not settled since.
    pub(super) fn is_piling_up(&self) -> bool {
        self.looks_left > 0
    }

    /// Whether throughput is ahead of those arrivals now.
    pub(super) fn is_draining(&self) -> bool {
        self.is_piling_up() && self.has_shrunk
    }

    pub(super) fn look(&mut self, control: &Control) {
        let (waiting, in_flight) = (control.waiting() as f64, control.in_flight() as f64);
        let now = Counts { waiting, open: waiting + in_flight, started: control.started() };
        if waiting == 0.0 {
            // Callers who are all there from the start never show a backlog growing.
            self.mark = self.mark.and(Some(now));
            (self.looks_left, self.has_shrunk) =
                (self.looks_left.saturating_sub(EMPTY_WEIGHT), true);
            return;
        }
        let mark = *self.mark.get_or_insert(now);
        // A change of limit moves one of the two counts. Only arrivals and finishes move both.
        let changes = [now.waiting - mark.waiting, now.open - mark.open];
        let chance = 1.0 + 2.0 * in_flight.sqrt();
        if changes.iter().all(|&change| change > chance) {
            *self = Self { mark: Some(now), looks_left: STEADY_LOOKS, has_shrunk: false };
        } else if !self.is_piling_up() {
            let (waiting, open) = (waiting.min(mark.waiting), now.open.min(mark.open));
            self.mark = Some(Counts { waiting, open, ..now });
        } else if changes.iter().all(|&change| change < -chance) {
            // If nothing has arrived meanwhile, it was one batch of work, which can't pile up.
            let arrivals = (now.started - mark.started) as f64 + changes[0];
            let looks_left = if arrivals > chance { STEADY_LOOKS } else { 0 };
            *self = Self { mark: Some(now), looks_left, has_shrunk: true };
        } else {
            self.looks_left -= 1;
        }
    }
}
