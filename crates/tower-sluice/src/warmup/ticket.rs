//! What a request carries to the dedicated backend.

use std::sync::Arc;

use super::{state::Charge, track::Track};
use crate::Outcome;

/// A request's right to go to the dedicated backend. Dropping it reports a cancellation.
pub(super) struct Ticket {
    /// `None` once the request has been accounted for.
    track: Option<Arc<Track>>,
    charge: Charge,
}

impl Ticket {
    #[inline]
    pub(super) fn new(track: Arc<Track>, charge: Charge) -> Self {
        Self { track: Some(track), charge }
    }

    pub(super) fn refund(&mut self) {
        if let Some(track) = self.track.take() {
            track.refund(self.charge);
        }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, outcome: Option<Outcome>) {
        if let Some(track) = self.track.take() {
            track.finish(self.charge, outcome);
        }
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        if self.track.is_some() {
            self.finish(None);
        }
    }
}
