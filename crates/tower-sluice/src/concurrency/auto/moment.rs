//! What the rules for failures are told of the limiter.

use super::Seconds;

/// The state of the limiter at an event.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moment {
    pub(super) now: Seconds,
    pub(super) next_sequence: u64,
    /// The mean time for which a success has its slot.
    pub(super) duration: Seconds,
    pub(super) in_flight: usize,
    /// The pause that a refusal has asked for, or zero.
    pub(super) pause: Seconds,
    /// Whether arrivals have built a backlog.
    pub(super) is_behind: bool,
}
