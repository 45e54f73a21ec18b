//! Holding a slot while a response body streams.

use std::{
    future::Future,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Wake, Waker, ready},
    time::Duration,
};

use http::Response;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tokio::{
    task::coop::unconstrained,
    time::{Sleep, sleep},
};

use super::classifier::judge_error;
use crate::{
    Outcome,
    concurrency::{Hold, Slot, UntilResponse},
    macros::debug_fields,
    sync::Mutex,
};

/// A [`Hold`] that passes the slot to the response body, as a [`HeldBody`].
///
/// The default algorithm then goes by the time to the body's first data, so read it promptly. A
/// body that is cut off by a timeout or a reset counts as overload, and so does a gRPC status in
/// its trailers.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::{AdaptiveConcurrencyLimitLayer, http::BodyHold};
///
/// let limit = AdaptiveConcurrencyLimitLayer::builder()
///     .http()
///     .hold(BodyHold::until_end().max_hold(Duration::from_secs(120)))
///     .build()?;
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct BodyHold {
    max_hold: Option<Duration>,
}

impl BodyHold {
    /// Keeps the slot until the body ends, fails or is dropped.
    pub fn until_end() -> Self {
        Self { max_hold: None }
    }

    /// Frees the slot this long after the headers at the latest, even if nobody polls the body.
    /// The body itself goes on.
    pub fn max_hold(self, max_hold: Duration) -> Self {
        Self { max_hold: Some(max_hold) }
    }
}

/// Frees the slot at the headers, and still takes the outcome from the end of the body.
impl From<UntilResponse> for BodyHold {
    fn from(_: UntilResponse) -> Self {
        Self { max_hold: Some(Duration::ZERO) }
    }
}

impl<B: Body> Hold<Response<B>> for BodyHold {
    type Response = Response<HeldBody<B>>;

    fn hold(&self, response: Response<B>, mut slot: Slot) -> Self::Response {
        let custody = match self.max_hold {
            _ if response.body().is_end_stream() => Custody::Over,
            None => Custody::Own(slot),
            Some(Duration::ZERO) => {
                slot.release();
                Custody::Own(slot)
            }
            Some(max_hold) => Custody::timed(slot, max_hold),
        };
        response.map(|inner| HeldBody { inner, custody })
    }
}

pin_project! {
    /// A response body that carries its request's slot. See [`BodyHold`].
    pub struct HeldBody<B> {
        #[pin]
        inner: B,
        custody: Custody,
    }
}

debug_fields!(HeldBody<B> {});

/// An empty body, with no slot.
impl<B: Default> Default for HeldBody<B> {
    fn default() -> Self {
        Self { inner: B::default(), custody: Custody::Over }
    }
}

impl<B: Body<Error: 'static>> Body for HeldBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.inner.as_mut().poll_frame(cx));
        match &frame {
            Some(Ok(frame)) if frame.is_data() && !this.inner.is_end_stream() => {
                this.custody.first_data()
            }
            Some(Ok(frame)) => this.custody.finish(judge_last(frame)),
            Some(Err(error)) => this.custody.finish(judge_error(error)),
            None => this.custody.finish(Outcome::Success),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

fn judge_last<T>(_frame: &Frame<T>) -> Outcome {
    #[cfg(feature = "grpc")]
    if let Some(outcome) = _frame.trailers_ref().and_then(super::grpc_status::judge_status) {
        return outcome;
    }
    Outcome::Success
}

enum Custody {
    Own(Slot),
    /// The timer wakes the slot itself, since a stalled body may have no reader to wake.
    Timed {
        /// Must be dropped before `slot`, so that its waker is not the slot's last owner. Some
        /// versions of tokio drop that waker under their timer lock, and freeing a slot can set
        /// the limiter's timer, which takes the same lock.
        _timer: Pin<Box<Sleep>>,
        slot: Arc<TimedSlot>,
    },
    Over,
}

struct TimedSlot(Mutex<Option<Slot>>);

impl Wake for TimedSlot {
    fn wake(self: Arc<Self>) {
        if let Some(slot) = &mut *self.0.lock() {
            slot.release();
        }
    }
}

impl Custody {
    fn timed(slot: Slot, max_hold: Duration) -> Self {
        let (slot, mut timer) =
            (Arc::new(TimedSlot(Mutex::new(Some(slot)))), Box::pin(sleep(max_hold)));
        let waker = Waker::from(slot.clone());
        if pin!(unconstrained(timer.as_mut())).poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
        Self::Timed { slot, _timer: timer }
    }

    fn first_data(&mut self) {
        match self {
            Self::Own(slot) => slot.first_data(),
            Self::Timed { slot, .. } => slot.0.lock().iter_mut().for_each(Slot::first_data),
            Self::Over => {}
        }
    }

    fn finish(&mut self, outcome: Outcome) {
        let slot = match std::mem::replace(self, Self::Over) {
            Self::Own(slot) => Some(slot),
            Self::Timed { slot, .. } => slot.0.lock().take(),
            Self::Over => None,
        };
        if let Some(slot) = slot {
            slot.finish(outcome);
        }
    }
}
