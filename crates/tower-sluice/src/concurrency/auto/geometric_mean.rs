//! The geometric mean of some RTTs.
//!
//! Where requests vary widely in size, it shows a queue after far fewer of them than the plain mean
//! does, since one slow request hardly moves it. It says nothing of throughput, and little of a
//! queue that most requests never see, so it only helps to end the doubling.

use super::{Seconds, estimate::Estimate};

/// Fewer RTTs than this, in two means together, may differ by any amount.
const MIN_COUNT: f64 = 14.0;
/// Fewer than this can all be fast by luck, and would make every later round look slow.
const MIN_BASE_COUNT: f64 = 5.0;
/// A rise is believed at this many standard errors. Each doubling is a new chance to be wrong.
const SURE: f64 = 2.6;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct GeometricMean {
    count: f64,
    /// The sums of the logarithms, and of their squares.
    sum: f64,
    squares: f64,
}

impl GeometricMean {
    /// `rtt` must be above 0.
    pub(super) fn add(&mut self, rtt: Seconds) {
        let log = rtt.ln();
        *self = self.pooled(Self { count: 1.0, sum: log, squares: log * log });
    }

    pub(super) fn pooled(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
        }
    }

    /// The logarithm of how many times higher `other` is. `None` if either has no RTTs.
    pub(super) fn rise_to(&self, other: &Self) -> Option<Estimate> {
        (self.count > 0.0 && other.count > 0.0).then(|| {
            // A few requests can agree by chance, so one more is imagined that is far off.
            let shared =
                (self.scatter() + other.scatter() + 1.0) / (self.count + other.count - 1.0);
            // A queue makes requests more alike, which must not make this mean seem precise.
            let own = shared.max(self.scatter() / (self.count - 1.0).max(1.0));
            Estimate {
                value: other.sum / other.count - self.sum / self.count,
                error: (own / self.count + shared / other.count).sqrt(),
            }
        })
    }

    /// Whether it has too few RTTs for others to be judged against.
    pub(super) fn is_scant(&self) -> bool {
        self.count < MIN_BASE_COUNT
    }

    pub(super) fn is_surely_below(&self, other: &Self) -> bool {
        !self.is_scant()
            && self.count + other.count >= MIN_COUNT
            && self.rise_to(other).is_some_and(|rise| rise.at_least(SURE) > 0.0)
    }

    /// The sum of the squared distances from the mean.
    fn scatter(&self) -> f64 {
        (self.squares - self.sum * self.sum / self.count).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::GeometricMean;

    /// Of requests that take 10 ms, but for some that take 300 ms, and that all wait for `queue`.
    fn mean_of(fast: usize, slow: usize, queue: f64) -> GeometricMean {
        let mut mean = GeometricMean::default();
        (0..fast + slow).for_each(|index| mean.add(queue + if index < fast { 0.01 } else { 0.3 }));
        mean
    }

    #[test]
    fn a_queue_raises_it_surely_and_a_few_slow_requests_do_not() {
        assert!(mean_of(9, 1, 0.0).is_surely_below(&mean_of(15, 1, 0.03)));
        assert!(!mean_of(10, 0, 0.0).is_surely_below(&mean_of(13, 3, 0.0)));
    }

    #[test]
    fn too_few_requests_show_nothing() {
        assert!(!mean_of(6, 0, 0.0).is_surely_below(&mean_of(0, 4, 0.0)));
        assert!(!mean_of(3, 0, 0.0).is_surely_below(&mean_of(0, 40, 0.0)));
        assert!(!mean_of(0, 0, 0.0).is_surely_below(&mean_of(0, 40, 0.0)));
    }
}
