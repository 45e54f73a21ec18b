//! A store in one local file.

use std::{
    fmt::Display,
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Loaded, Record, Store, StoreError, StoreFuture, StoreKey,
    file_format::{Name, Records, decode, encode},
};
use crate::{macros::debug_fields, sync::Mutex};

/// This bounds the memory and the file. More keys go to shared.
const MAX_RECORDS: usize = 100_000;

/// Each write is of the whole file, so background writes are spaced to keep to this rate.
const BYTES_PER_SECOND: f64 = 750_000.0;
/// They may run this far ahead of it, so a small file is never held up.
const WRITE_AHEAD: Duration = Duration::from_millis(250);
/// A very large file exceeds the rate, rather than leave its warm-ups without quota for longer.
const MAX_WRITE_DELAY: Duration = Duration::from_secs(10);

/// Keeps warm-ups' progress in a file, for one process at a time. Cheap to clone.
///
/// Layers with different names can share it. Each write replaces the file atomically, and writes
/// that overlap are made as one. A key that has never sent is not kept. It needs `<file>.lock` and `<file>.tmp` beside the file.
///
/// Keep it on a local disk. On macOS a write needs `F_FULLFSYNC`, and fails on a volume without that,
/// such as an SMB share.
///
/// ```no_run
/// use tower_sluice::{WarmupRoutingLayer, warmup::store::FileStore};
///
/// # async fn run(dedicated: ()) -> Result<(), tower::BoxError> {
/// let store = FileStore::open("warmup.state")?;
/// let warmup = WarmupRoutingLayer::builder().store(store).dedicated(dedicated).build()?;
/// warmup.handle().sync().await?;
/// // ... send traffic ...
/// warmup.handle().shutdown().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct FileStore {
    path: Arc<Path>,
    shared: Arc<Shared>,
}

debug_fields!(FileStore { path });

struct Shared {
    memory: Mutex<Memory>,
    /// The number of changes that the file has. Its lock is held while the file is written.
    written: Arc<tokio::sync::Mutex<u64>>,
    /// The system releases the lock when this is closed, however the process ends.
    _lock: File,
}

struct Memory {
    records: Records,
    changes: u64,
    file_bytes: usize,
    /// When the writes so far would be done, at [`BYTES_PER_SECOND`].
    paid_until: Option<Instant>,
}

impl Memory {
    fn time_owed(&self, now: Instant) -> Duration {
        self.paid_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(now))
    }
}

impl FileStore {
    /// Locks and reads the file. If there is none, it is made at the first write.
    ///
    /// # Errors
    ///
    /// Another store has the file open, or the file is corrupt, truncated or
    /// from a newer release. The file is then left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let given = path.as_ref();
        let fail = |problem: &dyn Display| failure("can't open", given, problem);
        let path = resolve(given).map_err(|error| fail(&error))?;
        // Windows can't lock a file that was opened only to append.
        let mut options = File::options();
        let lock = options.create(true).write(true).truncate(false).open(sibling(&path, ".lock"));
        let lock = lock.map_err(|error| fail(&error))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(fail(&"another process or store has it open"));
            }
            Err(TryLockError::Error(error)) => return Err(fail(&error)),
        }
        let (mut records, file_bytes) = match fs::read(&path) {
            Ok(bytes) => (decode(&bytes).map_err(|problem| fail(&problem))?, bytes.len()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => (Records::new(), 0),
            Err(error) => return Err(fail(&error)),
        };
        // Older releases kept keys that never sent, which could fill the file.
        if records.len() >= MAX_RECORDS / 2 {
            records.retain(|(_, key), record| key.is_none() || !record.is_blank());
        }
        let memory = Mutex::new(Memory { records, changes: 0, file_bytes, paid_until: None });
        Ok(Self {
            path: path.into(),
            shared: Arc::new(Shared { memory, written: Arc::default(), _lock: lock }),
        })
    }

    /// Copies every warm-up in the file to `target`, to move it there with its progress. Shut down
    /// the layers that use the file first.
    ///
    /// A warm-up that `target` has already is left as it is there. Returns how many were copied.
    ///
    /// # Errors
    ///
    /// `target` can't be read or written. What was copied until then stays.
    pub async fn copy_to(&self, target: &impl Store) -> Result<usize, StoreError> {
        let records = self.shared.memory.lock().records.clone();
        let mut copied = 0;
        for ((name, key), record) in &records {
            let key = StoreKey::new(name, key.as_deref());
            copied += usize::from(
                target.load(key).await?.record.is_none() && target.swap(key, None, record).await?,
            );
        }
        Ok(copied)
    }

    /// Makes sure that the file has the first `changes` changes.
    async fn flush(&self, changes: u64) -> io::Result<()> {
        let mut written = self.shared.written.clone().lock_owned().await;
        if *written >= changes {
            return Ok(());
        }
        self.pay_for_write();
        // Those who waited out the same delay get their changes into this write.
        tokio::task::yield_now().await;
        let this = self.clone();
        let write = move || {
            let memory = this.shared.memory.lock();
            let (records, changes) = (memory.records.clone(), memory.changes);
            drop(memory);
            let contents = encode(records)?;
            this.shared.memory.lock().file_bytes = contents.len();
            replace_file(&this.path, contents.as_bytes())?;
            *written = changes;
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
    }

    fn pay_for_write(&self) {
        let (memory, now) = (&mut *self.shared.memory.lock(), Instant::now());
        let cost = Duration::from_secs_f64(memory.file_bytes as f64 / BYTES_PER_SECOND);
        memory.paid_until = Some(now + (memory.time_owed(now) + cost).min(MAX_WRITE_DELAY));
    }

    /// Puts `record` under `key`, or with `None` removes what is there, if `is_expected` accepts the
    /// id of that. Returns whether it did.
    async fn replace(
        &self,
        key: StoreKey<'_>,
        is_expected: impl FnOnce(Option<u64>) -> bool,
        record: Option<&Record>,
    ) -> Result<bool, StoreError> {
        let name = name_of(key);
        let put = |records: &mut Records, record: Option<Arc<Record>>| match record {
            Some(record) => records.insert(name.clone(), record),
            None => records.remove(&name),
        };
        let (previous, changes) = {
            let Memory { records, changes, .. } = &mut *self.shared.memory.lock();
            let stored = records.get(&name).map(|it| it.id);
            match (is_expected(stored), stored, record) {
                (false, ..) => return Ok(false),
                (true, None, None) => return Ok(true),
                (true, None, Some(_)) if records.len() >= MAX_RECORDS => {
                    let problem = format_args!("it has {MAX_RECORDS} warm-ups");
                    return Err(failure("can't add to", &self.path, &problem));
                }
                _ => *changes += 1,
            }
            (put(records, record.cloned().map(Arc::new)), *changes)
        };
        let Err(error) = self.flush(changes).await else { return Ok(true) };

        // Its lease was never granted, and must not use up the cap.
        let records = &mut self.shared.memory.lock().records;
        if records.get(&name).map(|it| it.id) == record.map(Record::id) {
            put(records, previous);
        }
        Err(failure("can't write", &self.path, &error))
    }
}

impl Store for FileStore {
    fn load<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        let record =
            self.shared.memory.lock().records.get(&name_of(key)).map(|it| Record::clone(it));
        Box::pin(std::future::ready(Ok(Loaded::new(record, None))))
    }

    fn swap<'a>(
        &'a self,
        key: StoreKey<'a>,
        expected: Option<u64>,
        record: &'a Record,
    ) -> StoreFuture<'a, bool> {
        let record = Some(record).filter(|record| key.key.is_none() || !record.is_blank());
        Box::pin(self.replace(key, move |stored| stored == expected, record))
    }

    fn is_multi_process(&self) -> bool {
        false
    }

    fn list_keys<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Vec<String>> {
        let records = &self.shared.memory.lock().records;
        let names = records.range((name.into(), None)..).take_while(|(it, _)| &*it.0 == name);
        let keys = names.filter_map(|((_, key), _)| key.as_deref().map(String::from)).collect();
        Box::pin(std::future::ready(Ok(keys)))
    }

    fn remove_record<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, bool> {
        Box::pin(self.replace(key, |stored| stored.is_some(), None))
    }

    fn write_delay(&self) -> Duration {
        self.shared.memory.lock().time_owed(Instant::now()).saturating_sub(WRITE_AHEAD)
    }

    fn instance_id(&self) -> usize {
        Arc::as_ptr(&self.shared).addr()
    }
}

fn name_of(key: StoreKey<'_>) -> Name {
    (key.name.into(), key.key.map(Into::into))
}

fn failure(action: &str, path: &Path, problem: &dyn Display) -> StoreError {
    StoreError::new(format!("{action} the warm-up state file {}: {problem}", path.display()))
}

/// The real path, so that all names of a file have one lock, and a write doesn't replace a link.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    match fs::canonicalize(path) {
        // A link to nothing may be a volume that isn't mounted, where starting afresh would be wrong.
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
            std::path::absolute(path)
        }
        resolved => resolved,
    }
}

fn sibling(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// After a crash at any point, the file has either its old contents or all of the new.
fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let temporary = sibling(path, ".tmp");
    let mut file = File::create(&temporary)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(&temporary, path)?;
    match path.parent() {
        Some(directory) if cfg!(unix) => File::open(directory)?.sync_all(),
        _ => Ok(()),
    }
}
