//! What one response says of one quota, and what we know of its request.

/// Amounts are in the quota's unit, and times in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Report {
    pub(super) now: f64,
    pub(super) sent_at: f64,
    pub(super) limit: Option<f64>,
    pub(super) remaining: f64,
    pub(super) reset: f64,
    /// What we have sent since, which the server may not have counted.
    pub(super) in_flight: f64,
    /// What we sent after the request of the report before, up to and with this one.
    pub(super) since_last: f64,
    /// The bucket's own burst.
    pub(super) burst: f64,
}

impl Report {
    /// How long its request took.
    pub(super) fn flight(&self) -> f64 {
        self.now - self.sent_at
    }
}
