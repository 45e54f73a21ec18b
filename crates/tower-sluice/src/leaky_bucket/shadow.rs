//! The bucket that a layer which only observes runs in place of its own.

use std::{collections::VecDeque, time::Duration};

use super::{pacer::Pacer, schedule::Schedule};
use crate::admission::{Demand, Forecast, Observation, Request, Rules};

/// The real schedule is not charged meanwhile, so that enforcement starts with no debt.
pub(super) struct Shadow {
    pub(super) pacer: Pacer,
    /// When those who would be waiting would leave.
    departures: VecDeque<Duration>,
    pub(super) observation: Observation,
    /// Whether the latest request was charged.
    pub(super) has_charged: bool,
}

impl Shadow {
    pub(super) fn new(pacer: Pacer) -> Self {
        Self {
            pacer,
            departures: VecDeque::new(),
            observation: Observation::default(),
            has_charged: false,
        }
    }

    pub(super) fn observe(&mut self, now: Duration, request: Request, rules: &Rules) -> Forecast {
        while self.departures.front().is_some_and(|&time| time <= now) {
            self.departures.pop_front();
        }
        let slot = self.pacer.next_slot_for_cost(now, Demand::NONE, request.cost);
        // The latest request to leave keeps its place until its slot ends.
        let forecast = Forecast::new(now, slot, self.departures.len() + 1, request, rules);
        self.has_charged = match forecast {
            Forecast::Send => true,
            // Back-pressure would have slowed the caller. Nothing does now, so a backlog that was
            // kept for it would grow without end.
            Forecast::Delay(_) => rules.limits.is_some(),
            Forecast::Refuse(_) => false,
        };
        if self.has_charged {
            self.departures.extend(slot.time());
            self.pacer.charge_cost(slot.time().unwrap_or(now), request.cost);
        }
        self.observation.count(forecast);
        forecast
    }
}
