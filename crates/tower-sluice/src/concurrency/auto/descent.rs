//! A run of cuts for delay, and whether they are having any effect.

/// After cuts to this share of the window, the RTT must have moved, by this factor either way.
const TRIAL: f64 = 0.85;
const RESPONSE: f64 = 1.07;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Descent {
    /// The window, and the RTT in unloaded RTTs, when the RTT last moved.
    anchor: Option<(f64, f64)>,
}

impl Descent {
    pub(super) fn from(window: f64, delay: f64) -> Self {
        Self { anchor: Some((window, 1.0 + delay)) }
    }

    pub(super) fn has_begun(self) -> bool {
        self.anchor.is_some()
    }

    /// The window from which the fruitless cuts began.
    pub(super) fn window(self) -> f64 {
        self.anchor.map_or(0.0, |(window, _)| window)
    }

    /// Whether to cut again. If the RTT stays where it was, cuts only give throughput away.
    pub(super) fn may_go_on(&mut self, window: f64, delay: f64) -> bool {
        let (from, rtt) = *self.anchor.get_or_insert((window, 1.0 + delay));
        if window > TRIAL * from || window + 1.0 > from {
            return true;
        }
        let has_moved = !(rtt / RESPONSE..rtt * RESPONSE).contains(&(1.0 + delay));
        if has_moved {
            *self = Self::from(window, delay);
        }
        has_moved
    }
}
