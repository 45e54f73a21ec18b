//! A limit that doesn't adapt.

use super::{Algorithm, Control, Sample, aimd::Windows, control::MAX_LIMIT};
use crate::{InvalidSetting, error::require};

/// The weight of the newest window in the mean RTT, which only the metrics use.
const EWMA_ALPHA: f64 = 0.4;

/// A fixed limit, with the layer's queueing, metrics and handle.
///
/// To change it while running, set both [bounds](super::Handle::set_bounds) to the new value.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fixed {
    limit: usize,
    windows: Windows,
}

impl Fixed {
    /// Allows `limit` requests in flight, from 1 to 1,000,000.
    pub fn new(limit: usize) -> Self {
        Self { limit, windows: Windows::default() }
    }
}

impl Algorithm for Fixed {
    fn on_start(&mut self, control: &mut Control) {
        self.windows.on_start(control);
    }

    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        self.windows.on_finish(sample, EWMA_ALPHA, control);
    }

    fn validate(&self) -> Result<(), InvalidSetting> {
        let valid = (1..=MAX_LIMIT).contains(&self.limit);
        require(valid, "concurrency", self.limit, format_args!("from 1 to {MAX_LIMIT}"))
    }

    fn default_initial_limit(&self) -> usize {
        self.limit
    }

    fn default_max_limit(&self) -> usize {
        self.limit
    }
}
