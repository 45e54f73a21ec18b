//! A store in one local file.

use std::{
    fmt::Display,
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Loaded, Record, Store, StoreError, StoreFuture, StoreKey,
    file_format::{Name, Records, decode, encode},
};
use crate::{macros::debug_fields, sync::Mutex};

/// Records are never dropped, so this bounds the memory and the file. More keys go to shared.
const MAX_RECORDS: usize = 100_000;

/// Keeps warm-ups' progress in a file, for one process at a time. Cheap to clone.
///
/// Layers with different names can share it. Each write replaces the file atomically, and writes
/// that overlap are made as one. It needs `<file>.lock` and `<file>.tmp` beside the file.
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
}

impl FileStore {
    /// Locks and reads the file. If there is none, it is made at the first write.
    ///
    /// It is an error if another store has the file open, or if the file is corrupt, truncated or
    /// from a newer release. The file is then left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let given = path.as_ref();
        let fail = |problem: &dyn Display| failure("can't open", given, problem);
        let path = resolve(given).map_err(|error| fail(&error))?;
        let lock = File::options().create(true).append(true).open(sibling(&path, ".lock"));
        let lock = lock.map_err(|error| fail(&error))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(fail(&"another process or store has it open"));
            }
            Err(TryLockError::Error(error)) => return Err(fail(&error)),
        }
        let records = match fs::read(&path) {
            Ok(bytes) => decode(&bytes).map_err(|problem| fail(&problem))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Records::new(),
            Err(error) => return Err(fail(&error)),
        };
        let memory = Mutex::new(Memory { records, changes: 0 });
        Ok(Self {
            path: path.into(),
            shared: Arc::new(Shared { memory, written: Arc::default(), _lock: lock }),
        })
    }

    /// Copies every warm-up in the file to `target`, to move it there with its progress. Shut down
    /// the layers that use the file first.
    ///
    /// A warm-up that `target` has already is left as it is there. Returns how many were copied.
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
        let this = self.clone();
        let write = move || {
            let memory = this.shared.memory.lock();
            let (records, changes) = (memory.records.clone(), memory.changes);
            drop(memory);
            replace_file(&this.path, encode(records)?.as_bytes())?;
            *written = changes;
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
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
        Box::pin(async move {
            let (previous, changes) = {
                let Memory { records, changes } = &mut *self.shared.memory.lock();
                if records.get(&name_of(key)).map(|it| it.id) != expected {
                    return Ok(false);
                }
                if expected.is_none() && records.len() >= MAX_RECORDS {
                    return Err(failure(
                        "can't add to",
                        &self.path,
                        &format_args!("it has {MAX_RECORDS} warm-ups"),
                    ));
                }
                *changes += 1;
                (records.insert(name_of(key), Arc::new(record.clone())), *changes)
            };
            let Err(error) = self.flush(changes).await else { return Ok(true) };

            // Its lease was never granted, and must not use up the cap.
            let records = &mut self.shared.memory.lock().records;
            if records.get(&name_of(key)).is_some_and(|it| it.id == record.id) {
                match previous {
                    Some(previous) => records.insert(name_of(key), previous),
                    None => records.remove(&name_of(key)),
                };
            }
            Err(failure("can't write", &self.path, &error))
        })
    }

    fn is_multi_process(&self) -> bool {
        false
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
