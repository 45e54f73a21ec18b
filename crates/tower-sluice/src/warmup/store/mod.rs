//! Keeping a warm-up's progress across restarts, or in common between processes.
//!
//! A process records quota in the store before it spends it, in small leases that it takes in the
//! background. So a crash may waste a little and never overshoots, and no request waits for I/O:
//! with no quota in hand it goes to shared.

#[cfg(feature = "file-store")]
mod file;
#[cfg(feature = "file-store")]
mod file_format;
#[cfg(feature = "serde")]
mod format;

use std::{
    error::Error,
    fmt,
    future::Future,
    pin::Pin,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

#[cfg(feature = "file-store")]
pub use self::file::FileStore;
pub use super::lease::Record;
use crate::BoxError;

/// The future of a [`Store`]'s methods.
pub type StoreFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, StoreError>> + Send + 'a>>;

/// A place for [`Record`]s, with an atomic compare-and-swap.
///
/// All the rules of a warm-up run in the layer, which loads a record, changes it, and swaps it in
/// unless another process came first. Its methods must end by themselves, with a timeout if need
/// be.
///
/// One of your own needs only a load and a compare-and-swap. This one is in memory:
///
/// ```
/// use std::{collections::HashMap, sync::Mutex};
/// use tower_sluice::WarmupRoutingLayer;
/// use tower_sluice::warmup::store::{Loaded, Record, Store, StoreFuture, StoreKey};
///
/// #[derive(Default)]
/// struct Memory(Mutex<HashMap<(String, Option<String>), Record>>);
///
/// fn owned(key: StoreKey<'_>) -> (String, Option<String>) {
///     (key.name.into(), key.key.map(String::from))
/// }
///
/// impl Store for Memory {
///     fn load<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
///         let record = self.0.lock().unwrap().get(&owned(key)).cloned();
///         Box::pin(async { Ok(Loaded::new(record, None)) })
///     }
///
///     fn swap<'a>(
///         &'a self,
///         key: StoreKey<'a>,
///         expected: Option<u64>,
///         record: &'a Record,
///     ) -> StoreFuture<'a, bool> {
///         let mut records = self.0.lock().unwrap();
///         let is_current = records.get(&owned(key)).map(Record::id) == expected;
///         if is_current {
///             records.insert(owned(key), record.clone());
///         }
///         Box::pin(async move { Ok(is_current) })
///     }
///
///     fn is_multi_process(&self) -> bool {
///         false
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// # let backend = ();
/// let layer = WarmupRoutingLayer::builder().store(Memory::default()).dedicated(backend).build()?;
/// layer.handle().sync().await?;
/// # Ok(()) }
/// ```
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

    /// [`load`](Self::load), for a command such as a pause, or a `sync`, that has lost a race. A store that many processes
    /// share should make their swaps fail for a moment, so that this one's next swap succeeds.
    fn load_with_priority<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        self.load(key)
    }

    /// The keys that have a record under the layer's `name`, for [`Handle::keys`](super::Handle::keys).
    /// By default it is an error.
    fn list_keys<'a>(&'a self, _name: &'a str) -> StoreFuture<'a, Vec<String>> {
        Box::pin(async { Err(StoreError::new("this store can't list keys")) })
    }

    /// Removes the record under `key`, for [`Handle::forget`](super::Handle::forget), and returns
    /// whether there was one. By default it is an error.
    fn remove_record<'a>(&'a self, _key: StoreKey<'a>) -> StoreFuture<'a, bool> {
        Box::pin(async { Err(StoreError::new("this store can't remove records")) })
    }

    /// How long background work should wait before its next write. A store whose writes are
    /// costly gathers them this way. [`Handle::sync`](super::Handle::sync) doesn't wait. Default: 0.
    #[doc(hidden)]
    fn write_delay(&self) -> Duration {
        Duration::ZERO
    }

    /// A number that this store has in common with its clones, and with no other in this process.
    /// It shows that two layers use one name in one store. Default: its address.
    #[doc(hidden)]
    fn instance_id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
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

    fn load_with_priority<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        S::load_with_priority(self, key)
    }

    fn list_keys<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Vec<String>> {
        S::list_keys(self, name)
    }

    fn remove_record<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, bool> {
        S::remove_record(self, key)
    }

    fn write_delay(&self) -> Duration {
        S::write_delay(self)
    }

    fn instance_id(&self) -> usize {
        S::instance_id(self)
    }
}

/// Which warm-up a record belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct StoreKey<'a> {
    /// The layer's name. For a pool's member it is `<layer>/<member>`, and for an overall cap it
    /// starts with `overall:`.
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

    /// The store's time from the Unix epoch, which is how a warm-up counts.
    pub(super) fn store_time(&self) -> Option<Duration> {
        self.now?.duration_since(UNIX_EPOCH).ok()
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
