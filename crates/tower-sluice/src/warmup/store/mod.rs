//! Keeping a warm-up's progress across restarts, or in common between processes.
//!
//! A process records quota in the store before it spends it, in small leases that it takes in the
//! background. So a crash may waste a little and never overshoots, and no request waits for I/O:
//! with no quota in hand it goes to shared.

mod exchange;
#[cfg(feature = "file-store")]
mod file;
#[cfg(feature = "file-store")]
mod file_format;
#[cfg(feature = "serde")]
mod format;
mod link;
mod record;
mod sync;

use std::{error::Error, fmt, future::Future, pin::Pin, sync::Arc, time::SystemTime};

#[cfg(feature = "file-store")]
pub use self::file::FileStore;
pub use self::record::Record;
pub(super) use self::{
    link::Link,
    sync::{sync, sync_in_background},
};
use crate::BoxError;

/// The future of a [`Store`]'s methods.
pub type StoreFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, StoreError>> + Send + 'a>>;

/// A place for [`Record`]s, with an atomic compare-and-swap.
///
/// All the rules of a warm-up run in the layer, which loads a record, changes it, and swaps it in
/// unless another process came first. Both methods must end by themselves, with a timeout if need
/// be.
pub trait Store: Send + Sync + 'static {
    /// The record under `key`, if there is one. One that can't be read is an error, never `None`.
    fn load<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded>;

    /// Puts `record` under `key` if the one there has the [`id`](Record::id) `expected`, or there
    /// is none and `expected` is `None`. Returns `true` only once that is durable.
    fn swap<'a>(
        &'a self,
        key: StoreKey<'a>,
        expected: Option<u64>,
        record: &'a Record,
    ) -> StoreFuture<'a, bool>;

    /// Whether other processes may use the same records at the same time.
    ///
    /// If so, leases are short, idle ones go back, and processes must agree on the plan.
    fn is_multi_process(&self) -> bool;
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn load<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        S::load(self, key)
    }

    fn swap<'a>(
        &'a self,
        key: StoreKey<'a>,
        expected: Option<u64>,
        record: &'a Record,
    ) -> StoreFuture<'a, bool> {
        S::swap(self, key, expected, record)
    }

    fn is_multi_process(&self) -> bool {
        S::is_multi_process(self)
    }
}

/// Which warm-up a record belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct StoreKey<'a> {
    /// The layer's name.
    pub name: &'a str,
    /// The requests' key, or `None` for the layer's own warm-up.
    pub key: Option<&'a str>,
}

impl<'a> StoreKey<'a> {
    /// The key of a layer's own warm-up, or of one of its keys.
    pub fn new(name: &'a str, key: Option<&'a str>) -> Self {
        Self { name, key }
    }
}

/// What [`Store::load`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The record, if there is one.
    pub record: Option<Record>,
    /// The store's own time, if it has a clock. Processes then use that in place of theirs.
    pub now: Option<SystemTime>,
}

impl Loaded {
    /// A store's answer.
    pub fn new(record: Option<Record>, now: Option<SystemTime>) -> Self {
        Self { record, now }
    }
}

/// A store could not be read or written.
#[derive(Clone, Debug)]
pub struct StoreError(Arc<dyn Error + Send + Sync>);

impl StoreError {
    /// Wraps an error or a message. It is logged, so it must hold no credentials.
    pub fn new(error: impl Into<BoxError>) -> Self {
        Self(error.into().into())
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source()
    }
}
