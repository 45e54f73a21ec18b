//! Warm-ups in Redis.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use percent_encoding::percent_decode_str;
use tower_sluice::warmup::store::{Loaded, Record, Store, StoreError, StoreFuture, StoreKey};

use crate::{Fleet, connection::Script};

static LOAD: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("load.lua")));
static SWAP: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("swap.lua")));
static REMOVE: LazyLock<Script> =
    LazyLock::new(|| Script::new("return redis.call('DEL', KEYS[1])"));

/// How long a command keeps other processes from writing, unless it is written sooner.
const HOLD_MILLISECONDS: u64 = 1_000;

/// Shares warm-ups between processes. From [`Fleet::store`]; cheap to clone.
///
/// Together they never exceed a cap. They share the stage, pauses and health holds, on Redis's
/// clock, and any of them may advance the plan.
#[derive(Clone, Debug)]
pub struct FleetStore {
    fleet: Fleet,
    /// Tells its own hold on a record from that of another process.
    token: u64,
}

impl FleetStore {
    pub(crate) fn new(fleet: Fleet) -> Self {
        Self { fleet, token: fastrand::u64(..) }
    }

    fn key(&self, key: StoreKey<'_>) -> String {
        self.fleet.key("warmup", key.name, key.key)
    }

    async fn read(
        &self,
        key: StoreKey<'_>,
        hold: Option<(u64, u64)>,
    ) -> Result<Loaded, StoreError> {
        let key = self.key(key);
        let answer = self.fleet.connection.run(&LOAD, &key, hold).await;
        let (seconds, micros, text): (u64, u64, Option<String>) =
            answer.map_err(StoreError::new)?;
        let record = text.as_deref().map(serde_json::from_str).transpose();
        let record = record.map_err(|error| {
            StoreError::new(format!("can't read the warm-up at {key}: {error}"))
        })?;
        let now =
            SystemTime::UNIX_EPOCH + Duration::from_secs(seconds) + Duration::from_micros(micros);
        Ok(Loaded::new(record, Some(now)))
    }
}

impl Store for FleetStore {
    fn load<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        Box::pin(self.read(key, None))
    }

    fn load_with_priority<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        Box::pin(self.read(key, Some((self.token, HOLD_MILLISECONDS))))
    }

    fn swap<'a>(
        &'a self,
        key: StoreKey<'a>,
        expected: Option<u64>,
        record: &'a Record,
    ) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let text = serde_json::to_string(record).map_err(StoreError::new)?;
            let expected = expected.map(|id| id.to_string()).unwrap_or_default();
            let args = (expected, record.id(), text, self.token, HOLD_MILLISECONDS);
            self.fleet.connection.run(&SWAP, &self.key(key), args).await.map_err(StoreError::new)
        })
    }

    fn is_multi_process(&self) -> bool {
        true
    }

    fn list_keys<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Vec<String>> {
        Box::pin(async move {
            let start = self.key(StoreKey::new(name, Some("")));
            // The user's prefix may have characters that mean something in a pattern.
            let literal = start.replace(['*', '?', '[', ']', '\\'], "?");
            let found = self.fleet.connection.scan(&format!("{literal}*")).await;
            let found = found.map_err(StoreError::new)?;
            let decode = |key: &String| {
                Some(percent_decode_str(key.strip_prefix(&start)?).decode_utf8_lossy().into_owned())
            };
            Ok(found.iter().filter_map(decode).collect())
        })
    }

    fn remove_record<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let key = self.key(key);
            self.fleet.connection.run(&REMOVE, &key, None::<u8>).await.map_err(StoreError::new)
        })
    }

    fn instance_id(&self) -> usize {
        Arc::as_ptr(&self.fleet.connection).addr()
    }
}
