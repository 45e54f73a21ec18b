//! Listing, finding and forgetting a layer's keys and members.

use std::{collections::BTreeSet, fmt::Display, sync::Arc};

use super::{Handle, snapshot_of, stop};
use crate::{
    key_text::with_key,
    warmup::{
        context::overall_name,
        destination::Destination,
        driver::Warmup,
        hook::MemberName,
        snapshot::{Snapshot, Status},
        store::{Store, StoreError, StoreKey},
    },
};

impl Handle {
    /// The handle of one key's warm-up, which stays in memory while the handle lives.
    ///
    /// A key that is new starts now; to look without that, use [`peek`](Self::peek). It is `None` if
    /// there is no room for the key, and on the handle of a whole pool, where each
    /// [`member`](Self::member) has its own keys.
    pub fn for_key(&self, key: impl Display) -> Option<Self> {
        let destination = Some(&self.destination).filter(|_| self.pool().is_none())?;
        Some(Self { warmup: with_key(key, |key| destination.get_or_insert(key))?, ..self.clone() })
    }

    /// How many keys are in memory. In a pool, a key counts once for each member that has it.
    pub fn key_count(&self) -> usize {
        let count = |it: &Arc<Destination>| it.keys.lock().table.as_ref().map_or(0, |it| it.len());
        self.destinations().iter().map(count).sum()
    }

    /// The keys that are in memory or in the store, sorted.
    ///
    /// # Errors
    ///
    /// If the store fails, or can't [list keys](Store::list_keys).
    pub async fn keys(&self) -> Result<Vec<String>, StoreError> {
        let mut keys = BTreeSet::new();
        for destination in self.destinations() {
            let in_memory = destination.keyed();
            keys.extend(in_memory.iter().filter_map(|it| it.subject.key().map(String::from)));
            if let Some((storage, store)) = destination.context.store() {
                keys.extend(store.list_keys(&storage.name).await?);
            }
        }
        Ok(keys.into_iter().collect())
    }

    /// The state of a key, if it is in memory or in the store. Nothing is made or written.
    ///
    /// A key that is only in the store has a probability of 0.
    ///
    /// # Errors
    ///
    /// If the store can't be read.
    pub async fn peek(&self, key: impl Display) -> Result<Option<Snapshot>, StoreError> {
        let (key, mut parts) = (with_key(key, str::to_owned), Vec::new());
        for destination in self.destinations() {
            let in_memory = destination.get(&key).map(|warmup| snapshot_of(&warmup));
            let snapshot = match in_memory {
                Some(snapshot) if snapshot.status != Status::Loading => Some(snapshot),
                in_memory => peek_stored(&destination, &key).await?.or(in_memory),
            };
            parts.extend(snapshot.map(|it| self.complete(&destination, it)));
        }
        Ok(Snapshot::sum(&parts))
    }

    /// Drops a key's progress from memory and from the store. Returns whether there was any.
    ///
    /// Its next request starts the plan again, with fresh caps. In a fleet, a process that still has
    /// the key in memory writes it back at its next request, so forget it on each.
    ///
    /// # Errors
    ///
    /// If the store fails, or can't [remove records](Store::remove_record).
    pub async fn forget(&self, key: impl Display) -> Result<bool, StoreError> {
        self.require_store()?;
        let (key, mut was_known) = (with_key(key, str::to_owned), false);
        for destination in self.destinations() {
            was_known |= destination.get(&key).is_some();
            // While the record is removed, a stopped warm-up keeps requests from loading it again.
            let warmup = match destination.context.storage {
                Some(_) => destination.get_or_insert(&key),
                None => destination.get(&key),
            };
            let forgotten = warmup.map(|warmup| Forgotten::new(&destination, warmup));
            let _turn = match &forgotten {
                Some(forgotten) => forgotten.warmup.take_turn().await,
                None => None,
            };
            if let Some((storage, store)) = destination.context.store() {
                let key = StoreKey::new(&storage.name, Some(destination.name_of(&key)));
                was_known |= store.remove_record(key).await?;
            }
        }
        Ok(was_known)
    }

    /// The names of the pool's members, sorted.
    pub fn members(&self) -> Vec<MemberName> {
        self.router.pool.as_ref().map(|pool| pool.names()).unwrap_or_default()
    }

    /// The handle of one member of the pool.
    pub fn member(&self, name: &str) -> Option<Self> {
        Some(Self::of(self.router.clone(), self.router.pool.as_ref()?.get(name)?))
    }

    /// Drops the stored progress of a member that was removed, with that of its keys. Returns
    /// whether there was any.
    ///
    /// # Errors
    ///
    /// If the member is still in the pool, or the store fails or can't list keys and remove records.
    pub async fn forget_member(&self, name: &str) -> Result<bool, StoreError> {
        if self.member(name).is_some() {
            return Err(StoreError::new(format!("{name:?} is still in the pool; remove it first")));
        }
        self.require_store()?;
        let context = &self.router.root.context;
        match context.store() {
            Some((_, store)) => remove_all(&*store, &context.stored_name_of(name)).await,
            None => Ok(false),
        }
    }

    fn require_store(&self) -> Result<(), StoreError> {
        let context = &self.destination.context;
        if context.storage.is_some() && context.store().is_none() {
            return Err(StoreError::new("it has been shut down, and has let go of its store"));
        }
        Ok(())
    }
}

async fn peek_stored(destination: &Destination, key: &str) -> Result<Option<Snapshot>, StoreError> {
    let context = &destination.context;
    let Some((storage, store)) = context.store() else { return Ok(None) };
    let loaded = store.load(StoreKey::new(&storage.name, Some(destination.name_of(key)))).await?;
    let now = loaded.store_time().unwrap_or(context.origin + context.elapsed());
    Ok(loaded.record.map(|mut record| {
        record.progress.advance_to(now, &record.plan);
        Snapshot::of_progress(&record.progress, &record.plan, 0, now)
    }))
}

async fn remove_all(store: &dyn Store, name: &str) -> Result<bool, StoreError> {
    let mut had_any = store.remove_record(StoreKey::new(&overall_name(name), None)).await?;
    for key in store.list_keys(name).await? {
        had_any |= store.remove_record(StoreKey::new(name, Some(&key))).await?;
    }
    Ok(store.remove_record(StoreKey::new(name, None)).await? || had_any)
}

/// A key's stopped warm-up. It leaves its table when this is dropped, even if the store failed.
struct Forgotten<'a> {
    destination: &'a Destination,
    warmup: Arc<Warmup>,
}

impl<'a> Forgotten<'a> {
    fn new(destination: &'a Destination, warmup: Arc<Warmup>) -> Self {
        stop(&warmup);
        // With no lease state, a handle that outlives it can't write it back.
        warmup.with(|state, _| state.lease = None);
        Self { destination, warmup }
    }
}

impl Drop for Forgotten<'_> {
    fn drop(&mut self) {
        if let Some(table) = &self.destination.keys.lock().table {
            table.remove(&self.warmup);
        }
    }
}
