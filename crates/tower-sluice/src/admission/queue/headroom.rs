//! How many more requests a queue would let in.

use std::time::Duration;

use super::{WaitQueue, refusal};
use crate::admission::{
    policy::{Demand, NextSlot, Policy},
    rules::{Request, Rules},
};

impl<P: Policy> WaitQueue<P> {
    /// How many like `request` would be let in now, up to `most`. Also returns the time until those
    /// ahead have gone, or if there is no room until there is.
    pub(crate) fn headroom(
        &mut self,
        request: Request,
        most: u64,
        rules: &Rules,
    ) -> (u64, Duration) {
        let now = self.now();
        if let Err(rejected) = self.find_place(now, request, rules) {
            return (0, rejected.retry_after().unwrap_or_default());
        }
        let crowd = self.crowd(request, rules);
        let (mut low, mut high) = (1, most);
        if let Some(limits) = rules.limits {
            let taken = refusal::places_taken(&mut self.capacity, crowd, request.cost);
            high = high.min((limits.capacity as u64).saturating_sub(taken));
            // The first is known to fit. This bisects for the last that does.
            while low < high {
                let count = low + (high - low).div_ceil(2);
                let before = Demand::of(request.cost).typical(count - 1);
                match self.capacity.slot_after(crowd.ahead + before, request.cost) {
                    NextSlot::Now => low = count,
                    NextSlot::At(time) if time - now <= limits.max_wait => low = count,
                    _ => high = count - 1,
                }
            }
        }
        (
            low,
            self.capacity
                .slot_after(crowd.ahead, request.cost)
                .time()
                .map_or(Duration::ZERO, |it| it - now),
        )
    }
}
