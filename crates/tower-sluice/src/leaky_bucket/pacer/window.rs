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

    pub(super) fn add(&mut self, now: Stamp, units: u64) {
        let now = now.nanos();
        while let Some(&oldest) = self.cells.front()
            && oldest.last.saturating_add(self.period) <= now
        {
            self.total -= oldest.units;
            self.cells.pop_front();
        }
        let units = units.min(u64::MAX - self.total);
        self.total += units;
        match self.cells.back_mut() {
            Some(cell) if now.saturating_sub(cell.first) <= self.period / CELLS_PER_PERIOD => {
                (cell.last, cell.units) = (cell.last.max(now), cell.units + units);
            }
            _ => self.cells.push_back(Cell { first: now, last: now, units }),
        }
    }

    /// Takes back `units` that left at `time`. If that isn't known, they are taken from the oldest
    /// cells, so that what remains expires no sooner than it should.
    pub(super) fn give_back(&mut self, time: Option<Stamp>, mut units: u64) {
        let holds_it = |cell: &&mut Cell| {
            time.is_none_or(|time| (cell.first..=cell.last).contains(&time.nanos()))
        };
        for cell in self.cells.iter_mut().filter(holds_it) {
            let taken = units.min(cell.units);
            (cell.units, self.total, units) =
                (cell.units - taken, self.total - taken, units - taken);
        }
    }

    /// When all that it holds has expired.
    pub(super) fn empty_at(&self) -> Stamp {
        self.room_at(Stamp::default(), 0, self.quota)
    }
}
