//! Where a request goes, and what it carries there.

use std::sync::Arc;

use super::{state::Charge, track::Track};
use crate::Outcome;

pub(super) enum Decision {
    Shared,
    Dedicated(Ticket),
}

/// A request's right to go to the dedicated backend. Dropping it reports a cancellation.
pub(super) struct Ticket {
    track: Arc<Track>,
    charge: Option<Charge>,
}

impl Ticket {
    #[inline]
    pub(super) fn new(track: Arc<Track>, charge: Charge) -> Self {
        Self { track, charge: Some(charge) }
    }

    pub(super) fn refund(mut self) {
        if let Some(charge) = self.charge.take() {
            self.track.refund(charge);
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, outcome: Option<Outcome>) {
        if let Some(charge) = self.charge.take() {
            self.track.finish(charge, outcome);
        }
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        self.finish(None);
    }
}
