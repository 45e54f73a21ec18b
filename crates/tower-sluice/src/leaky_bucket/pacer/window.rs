//! What has left in the last period, for a strict window.

use std::collections::VecDeque;

use crate::{clock::Stamp, leaky_bucket::Rate};

/// Releases that are closer together than a period over this share a cell. That bounds the memory,
/// and keeps a release in the window for under 1% too long.
const CELLS_PER_PERIOD: u64 = 128;

#[derive(Clone, Copy, Debug)]
struct Cell {
    first: u64,
    /// All of its units count as if they had left then.
    last: u64,
    units: u64,
    /// The part of those that is still an estimate.
    unsettled: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Window {
    quota: u64,
    period: u64,
    cells: VecDeque<Cell>,
    total: u64,
}

impl Window {
    pub(super) fn new(rate: Rate) -> Self {
        let period = Stamp::of(rate.period()).nanos();
        Self { quota: rate.quota(), period, cells: VecDeque::new(), total: 0 }
    }

    pub(super) fn continue_from(&mut self, old: Self) {
        (self.cells, self.total) = (old.cells, old.total);
    }

    /// The earliest that `own` units fit, after those `ahead`. It is exact with none ahead.
    pub(super) fn room_at(&self, now: Stamp, ahead: u64, own: u64) -> Stamp {
        // A request can be above the quota only if that was lowered while it waited.
        let needed = ahead.saturating_add(own.min(self.quota));
        let full_windows = needed.saturating_sub(1) / self.quota;
        let room = self.quota - (needed - full_windows * self.quota);
        let (mut excess, mut time) = (self.total.saturating_sub(room), now.nanos());
        for cell in &self.cells {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(cell.units);
            time = time.max(cell.last.saturating_add(self.period));
        }
        Stamp::from_nanos(time.saturating_add(full_windows.saturating_mul(self.period)))
    }

    pub(super) fn charge(&mut self, now: Stamp, estimate: u64) {
        self.add(now, estimate, true);
    }

    /// Corrects a charge that was made at `time`. What is above the estimate counts from now.
    pub(super) fn correct(&mut self, now: Stamp, time: Option<Stamp>, estimated: u64, actual: u64) {
        let mut added = actual.saturating_sub(estimated);
        if let Some(time) = time.map(Stamp::nanos) {
            let mut cells = self.cells.iter_mut();
            if let Some(cell) = cells.find(|cell| (cell.first..=cell.last).contains(&time)) {
                let refund = estimated.saturating_sub(actual).min(cell.units);
                (cell.units, self.total) = (cell.units - refund, self.total - refund);
                cell.unsettled = cell.unsettled.saturating_sub(estimated).min(cell.units);
            }
        } else {
            // It isn't known when the request left. So the oldest estimate goes, and the real cost
            // counts from now: whichever it was, nothing then expires too soon.
            added += self.take_oldest_estimates(estimated).min(actual);
        }
        self.add(now, added, false);
    }

    pub(super) fn clear(&mut self) {
        (self.cells, self.total) = (VecDeque::new(), 0);
    }

    fn take_oldest_estimates(&mut self, wanted: u64) -> u64 {
        let mut sum = 0;
        for cell in &mut self.cells {
            let taken = cell.unsettled.min(wanted - sum);
            (cell.units, cell.unsettled) = (cell.units - taken, cell.unsettled - taken);
            sum += taken;
        }
        self.total -= sum;
        sum
    }

    fn add(&mut self, now: Stamp, units: u64, is_estimate: bool) {
        let now = now.nanos();
        while let Some(&oldest) = self.cells.front()
            && oldest.last.saturating_add(self.period) <= now
        {
            self.total -= oldest.units;
            self.cells.pop_front();
        }
        let units = units.min(u64::MAX - self.total);
        let unsettled = if is_estimate { units } else { 0 };
        self.total += units;
        match self.cells.back_mut() {
            _ if units == 0 => {}
            Some(cell) if now.saturating_sub(cell.first) <= self.period / CELLS_PER_PERIOD => {
                cell.last = cell.last.max(now);
                (cell.units, cell.unsettled) = (cell.units + units, cell.unsettled + unsettled);
            }
            _ => self.cells.push_back(Cell { first: now, last: now, units, unsettled }),
        }
    }

    /// When all that it holds has expired.
    pub(super) fn empty_at(&self) -> Stamp {
        self.room_at(Stamp::default(), 0, self.quota)
    }
}
