//! A measurement that knows how rough it is.

/// A measured value, and its standard error.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Estimate {
    pub(super) value: f64,
    pub(super) error: f64,
}

impl Estimate {
    /// The value, less so many standard errors.
    pub(super) fn at_least(self, errors: f64) -> f64 {
        self.value - errors * self.error
    }
}
