//! A model of a warm-up's store: a round trip for each operation, and perhaps an outage.

use std::{
    sync::Mutex,
    time::{Duration, SystemTime},
};

use tower_sluice::warmup::store::{Loaded, Record, Store, StoreError, StoreFuture, StoreKey};

use crate::{engine, scenario};

/// How long a client waits for a store that is down.
const TIMEOUT: Duration = Duration::from_secs(1);

pub struct ModelStore {
    spec: scenario::Store,
    /// The store's clock at the start of the run, if several clients share it.
    clock: Option<SystemTime>,
    record: Mutex<Option<Record>>,
}

impl ModelStore {
    pub fn new(spec: scenario::Store, clock: Option<SystemTime>) -> Self {
        Self { spec, clock, record: Mutex::default() }
    }

    fn round_trip<'a, T: Send + 'a>(
        &'a self,
        serve: impl FnOnce(&mut Option<Record>) -> T + Send + 'a,
    ) -> StoreFuture<'a, T> {
        Box::pin(async move {
            // These run in the layer's own tasks, so they use tokio's timers.
            let one_way = || tokio::time::sleep(self.spec.latency.0 / 2);
            one_way().await;
            if self
                .spec
                .outage
                .is_some_and(|it| (it.at.0..it.at.0 + it.length.0).contains(&engine::now()))
            {
                tokio::time::sleep(TIMEOUT).await;
                return Err(StoreError::new("the store is down"));
            }
            let answer = serve(&mut self.record.lock().expect("the run ends at the first panic"));
            one_way().await;
            Ok(answer)
        })
    }
}

impl Store for ModelStore {
    fn load<'a>(&'a self, _: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        self.round_trip(|record| {
            Loaded::new(record.clone(), self.clock.map(|start| start + engine::now()))
        })
    }

    fn swap<'a>(
        &'a self,
        _: StoreKey<'a>,
        expected: Option<u64>,
        new: &'a Record,
    ) -> StoreFuture<'a, bool> {
        self.round_trip(move |record| {
            let is_expected = record.as_ref().map(Record::id) == expected;
            if is_expected {
                *record = Some(new.clone());
            }
            is_expected
        })
    }

    fn is_multi_process(&self) -> bool {
        self.clock.is_some()
    }
}
