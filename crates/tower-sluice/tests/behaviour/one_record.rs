//! A store in memory, for one warm-up.

use std::sync::Mutex;

use tower_sluice::warmup::store::{Loaded, Record, Store, StoreFuture, StoreKey};

#[derive(Default)]
pub struct OneRecord(Mutex<Option<Record>>);

impl Store for OneRecord {
    fn load<'a>(&'a self, _: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        Box::pin(async { Ok(Loaded::new(self.0.lock().unwrap().clone(), None)) })
    }

    fn swap<'a>(
        &'a self,
        _: StoreKey<'a>,
        expected: Option<u64>,
        record: &'a Record,
    ) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let mut stored = self.0.lock().unwrap();
            let is_current = stored.as_ref().map(Record::id) == expected;
            if is_current {
                *stored = Some(record.clone());
            }
            Ok(is_current)
        })
    }

    fn is_multi_process(&self) -> bool {
        false
    }
}
