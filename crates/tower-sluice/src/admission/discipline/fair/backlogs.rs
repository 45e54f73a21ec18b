//! A histogram of the lines' backlogs, to tell who is ahead of a newcomer without visiting them all.

use std::collections::{BTreeMap, btree_map::Entry};

use crate::admission::policy::Demand;

/// Each doubling is split in 2³ bins. The lines in a bin are taken to be equal, which is at most
/// 3% off.
const BITS_PER_DOUBLING: u32 = 3;

/// What waits in a line, and the virtual time that it will take.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backlog {
    pub(super) time: u128,
    pub(super) demand: Demand,
}

#[derive(Debug, Default)]
struct Bin {
    lines: u64,
    sum: Backlog,
}

#[derive(Debug, Default)]
pub(super) struct Backlogs(BTreeMap<u16, Bin>);

/// The leading bits of a float are a logarithmic scale.
fn bin_of(time: u128) -> u16 {
    ((time as f32).to_bits() >> (f32::MANTISSA_DIGITS - 1 - BITS_PER_DOUBLING)) as u16
}

impl Backlogs {
    /// An empty backlog stands for a line that isn't there.
    pub(super) fn update(&mut self, old: Backlog, new: Backlog) {
        if new.demand.requests > 0 {
            let Bin { lines, sum } = self.0.entry(bin_of(new.time)).or_default();
            *lines += 1;
            (sum.time, sum.demand) = (sum.time.saturating_add(new.time), sum.demand + new.demand);
        }
        if old.demand.requests > 0
            && let Entry::Occupied(mut bin) = self.0.entry(bin_of(old.time))
        {
            let Bin { lines, sum } = bin.get_mut();
            *lines -= 1;
            (sum.time, sum.demand) = (sum.time.saturating_sub(old.time), sum.demand - old.demand);
            if *lines == 0 {
                bin.remove();
            }
        }
    }

    /// What will still wait when each line has been served for `time`.
    pub(super) fn left_after(&self, time: u128) -> Demand {
        let (mut requests, mut cost, mut output) = (0.0, 0.0, 0.0);
        for (_, Bin { lines, sum }) in self.0.range(bin_of(time)..) {
            let share = (1.0 - time as f64 * *lines as f64 / sum.time as f64).max(0.0);
            requests += share * sum.demand.requests as f64;
            cost += share * sum.demand.cost as f64;
            output += share * sum.demand.output as f64;
        }
        let [requests, cost, output] = [requests, cost, output].map(|it: f64| it.round() as u64);
        Demand { requests, cost, output }
    }
}
