//! The errors that the layers themselves make.

use std::{any::Any, error::Error, fmt, io, iter, time::Duration};

/// A boxed error: the error type of queue mode and of the warm-up router.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// A setting is outside its allowed range.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{setting}` is {value}, but must be {allowed}")]
pub struct InvalidSetting {
    setting: String,
    value: String,
    allowed: String,
}

impl InvalidSetting {
    /// Describes a bad setting. `allowed` completes the sentence "it must be ...".
    pub fn new(
        setting: impl Into<String>,
        value: impl fmt::Debug,
        allowed: impl fmt::Display,
    ) -> Self {
        Self { setting: setting.into(), value: format!("{value:?}"), allowed: allowed.to_string() }
    }

    #[cfg(feature = "serde")]
    pub(crate) fn renamed(self, setting: &str) -> Self {
        Self { setting: setting.into(), ..self }
    }

    /// The name of the setting.
    pub fn setting(&self) -> &str {
        &self.setting
    }
}

pub(crate) fn require(
    valid: bool,
    setting: &str,
    value: impl fmt::Debug,
    allowed: impl fmt::Display,
) -> Result<(), InvalidSetting> {
    if valid { Ok(()) } else { Err(InvalidSetting::new(setting, value, allowed)) }
}

/// For a setting that a running layer can't change.
#[cfg(feature = "serde")]
pub(crate) fn require_unchanged<T: PartialEq + fmt::Debug>(
    setting: &str,
    old: T,
    new: T,
) -> Result<(), InvalidSetting> {
    require(old == new, setting, &new, format_args!("{old:?}, since it is fixed at `build()`"))
}

/// A layer refused a request, which was never sent.
///
/// It comes from the response future, never from `poll_ready`. Use [`Rejected::find`] to look for
/// it in an error that other layers may have wrapped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejected {
    reason: RejectReason,
    retry_after: Option<Duration>,
    is_rate_limit: bool,
}

impl Rejected {
    /// Makes a refusal, such as for a test of your own error handling.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_sluice::{BoxError, RejectReason, Rejected};
    ///
    /// let full = Rejected::new(RejectReason::QueueFull, Some(Duration::from_secs(2)));
    /// let error = BoxError::from(full.by_rate_limit(true));
    /// assert!(Rejected::find(&*error).is_some_and(Rejected::is_rate_limit));
    /// ```
    pub fn new(reason: RejectReason, retry_after: Option<Duration>) -> Self {
        Self { reason, retry_after, is_rate_limit: false }
    }

    /// Sets [`is_rate_limit`](Self::is_rate_limit), which is `false` at first. It stays `false` for
    /// [`RejectReason::Unavailable`].
    #[must_use]
    pub fn by_rate_limit(self, is_rate_limit: bool) -> Self {
        Self { is_rate_limit: is_rate_limit && self.reason != RejectReason::Unavailable, ..self }
    }

    /// Finds a refusal in `error` or among its sources. Pass a [`BoxError`] as `&*error`.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        causes(error).find_map(|cause| cause.downcast_ref())
    }

    /// Why the request was refused.
    pub fn reason(&self) -> RejectReason {
        self.reason
    }

    /// Whether requests came faster than a bucket's rate, as opposed to a lack of capacity.
    pub fn is_rate_limit(&self) -> bool {
        self.is_rate_limit
    }

    /// How long until the same request could be accepted, where that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "request not sent: {}", self.reason)?;
        match self.retry_after {
            Some(delay) => write!(f, "; retry in {delay:?}"),
            None => Ok(()),
        }
    }
}

impl Error for Rejected {
    #[cfg(feature = "grpc")]
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(status_for(self.reason))
    }
}

/// Why a request was [`Rejected`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RejectReason {
    /// The queue was at its capacity.
    QueueFull,
    /// The wait was known in advance to exceed `max_wait` or the request's deadline.
    WaitTooLong,
    /// The request waited for `max_wait` and its turn did not come.
    TimedOut,
    /// The request's own deadline passed before it could be sent.
    DeadlineExceeded,
    /// The request costs more than a whole period's quota.
    CostTooHigh,
    /// What the layer depends on can't serve the request now, such as the bucket's slot source.
    Unavailable,
    /// The request was waiting, and lost its place to one of a higher priority or of a tenant with
    /// fewer in the queue, or under `adaptive_lifo` to newer ones.
    Displaced,
}

impl RejectReason {
    /// In the order of the discriminants, which index tables of counters.
    pub(crate) const ALL: [Self; 7] = [
        Self::QueueFull,
        Self::WaitTooLong,
        Self::TimedOut,
        Self::DeadlineExceeded,
        Self::CostTooHigh,
        Self::Unavailable,
        Self::Displaced,
    ];

    /// The value of the `reason` label in metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::QueueFull => "queue_full",
            Self::WaitTooLong => "wait_too_long",
            Self::TimedOut => "timed_out",
            Self::DeadlineExceeded => "deadline_exceeded",
            Self::CostTooHigh => "cost_too_high",
            Self::Unavailable => "unavailable",
            Self::Displaced => "displaced",
        }
    }
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::QueueFull => "the queue is full",
            Self::WaitTooLong => "the wait would be too long",
            Self::TimedOut => "it timed out in the queue",
            Self::DeadlineExceeded => "its deadline passed",
            Self::CostTooHigh => "it costs more than one period's quota",
            Self::Unavailable => "no capacity is available",
            Self::Displaced => "another request took its place in the queue",
        })
    }
}

/// tonic looks for a status among an error's sources, and reports `Unknown` if there is none.
#[cfg(feature = "grpc")]
fn status_for(reason: RejectReason) -> &'static tonic::Status {
    use std::sync::LazyLock;

    use tonic::Status;

    static STATUSES: LazyLock<[Status; RejectReason::ALL.len()]> = LazyLock::new(|| {
        RejectReason::ALL.map(|reason| match reason {
            RejectReason::DeadlineExceeded => {
                Status::deadline_exceeded(format!("request not sent: {reason}"))
            }
            _ => Status::resource_exhausted(format!("request not sent: {reason}")),
        })
    });
    &STATUSES[reason as usize]
}

/// `error`, then its sources.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| {
        // The `source` of these wrappers skips the error that they wrap.
        #[cfg(feature = "reqwest-middleware")]
        match error.downcast_ref() {
            Some(reqwest_middleware::Error::Reqwest(wrapped)) => return Some(wrapped),
            Some(reqwest_middleware::Error::Middleware(wrapped)) => return Some(wrapped.as_ref()),
            None => {}
        }
        match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped),
            None => error.source(),
        }
    })
}

/// Views a service's error as an [`Error`], if its type is one that we know.
///
/// No trait bound covers both `BoxError` and the types that implement `Error`, hence the list.
pub(crate) fn as_error(error: &dyn Any) -> Option<&(dyn Error + 'static)> {
    fn cast<E: Error + 'static>(error: &dyn Any) -> Option<&(dyn Error + 'static)> {
        Some(error.downcast_ref::<E>()?)
    }

    if let Some(boxed) = error.downcast_ref::<BoxError>() {
        return Some(boxed.as_ref());
    }
    let casts = [
        cast::<Rejected>,
        cast::<io::Error>,
        #[cfg(feature = "hyper")]
        cast::<hyper::Error>,
        #[cfg(feature = "hyper")]
        cast::<h2::Error>,
        #[cfg(feature = "hyper")]
        cast::<hyper_util::client::legacy::Error>,
        #[cfg(feature = "reqwest")]
        cast::<reqwest::Error>,
        #[cfg(feature = "reqwest-middleware")]
        cast::<reqwest_middleware::Error>,
        #[cfg(feature = "grpc")]
        cast::<tonic::transport::Error>,
        #[cfg(feature = "grpc")]
        cast::<tonic::Status>,
    ];
    casts.into_iter().find_map(|cast| cast(error))
}
