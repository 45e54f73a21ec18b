//! The trait for limit algorithms, and the values that pass through it.

use std::time::Duration;

use super::Control;
use crate::{InvalidSetting, Outcome};

/// Decides the concurrency limit.
///
/// An algorithm is a plain state machine. It is told when requests start and finish, and acts
/// through the [`Control`], which also has the time. Its methods run under the limiter's lock:
/// keep them short, and don't use the layer or its handle from them. To test one with no layer,
/// use a [`TestControl`](super::TestControl).
///
/// ```
/// use tower_sluice::concurrency::{Algorithm, Control, Reason, Sample};
/// use tower_sluice::{AdaptiveConcurrencyLimitLayer, Outcome};
///
/// #[derive(Clone)]
/// struct HalveOnOverload;
///
/// impl Algorithm for HalveOnOverload {
///     fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
///         match sample.outcome {
///             Some(Outcome::Success) => control.set_limit(control.limit() + 1, Reason::Growth),
///             Some(Outcome::Overload { .. }) => control.set_limit(control.limit() / 2, Reason::Overload),
///             _ => {}
///         }
///     }
/// }
///
/// let layer = AdaptiveConcurrencyLimitLayer::builder().algorithm(HalveOnOverload).build()?;
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
pub trait Algorithm: Send + 'static {
    /// A timed request has finished, or was cancelled. It still counts as in flight.
    fn on_finish(&mut self, sample: &Sample, control: &mut Control);

    /// A timed request is starting. It counts as in flight already.
    fn on_start(&mut self, _control: &mut Control) {}

    /// A timed request that goes on after its response, as a stream does, has had its
    /// [first data](Sample::first_data). [`on_finish`](Self::on_finish) follows when it ends.
    fn on_first_data(&mut self, _sample: &Sample, _control: &mut Control) {}

    /// The time of [`Control::set_timer`] has come, and a request is waiting or being refused.
    fn on_timer(&mut self, _control: &mut Control) {}

    /// A request that [was not timed](Control::skip) ended in overload.
    fn on_untimed_overload(&mut self, _retry_after: Option<Duration>, _control: &mut Control) {}

    /// Checks the algorithm's settings, for `build()`.
    ///
    /// # Errors
    ///
    /// If one is out of its range. `build()` then fails with that error.
    fn validate(&self) -> Result<(), InvalidSetting> {
        Ok(())
    }

    /// The limit to start at, unless the builder sets `initial_concurrency`.
    fn default_initial_limit(&self) -> usize {
        1
    }

    /// The highest limit, unless the builder sets `max_concurrency_limit`.
    fn default_max_limit(&self) -> usize {
        1_000
    }
}

/// One timed request, when it ends or has its first data.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// How many timed requests started before this one. See [`Control::started`].
    pub sequence: u64,
    /// When it started, on the clock of [`Control::now`].
    pub started_at: Duration,
    /// The time to its response, or to its cancellation.
    pub rtt: Duration,
    /// The classifier's verdict, or `None` if the request was dropped before it had a response.
    pub outcome: Option<Outcome>,
    /// The time to the first data of its body, or to the release of its slot if that came sooner.
    /// `None` if it ended before either, as any request does whose slot is not [held](super::Hold).
    pub first_data: Option<Duration>,
    /// How long it has had its slot.
    pub held: Duration,
    /// How many requests were in flight when it started, itself included.
    pub in_flight: usize,
}

impl Sample {
    /// A sample for a [test](super::TestControl): a layer's first request, alone in flight, which
    /// started at time zero and ended with its response. Assign to the fields for anything else.
    pub fn new(rtt: Duration, outcome: Option<Outcome>) -> Self {
        Self {
            sequence: 0,
            started_at: Duration::ZERO,
            rtt,
            outcome,
            first_data: None,
            held: rtt,
            in_flight: 1,
        }
    }
}
