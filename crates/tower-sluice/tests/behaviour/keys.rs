//! The table of keys: long keys, the overflow, and changes that reach keys late.

use std::time::Duration;

use tokio::time::sleep;
use tower::Layer;
use tower_sluice::warmup::Stage;

use crate::{
    bucket::bucket,
    concurrency::fixed,
    support::*,
    warmup_routing::{eager, plan},
};

fn itself(request: &u64) -> u64 {
    *request
}

fn long_key(request: &u64) -> String {
    format!("x{}{request}", "é".repeat(200))
}

#[tokio::test(start_paused = true)]
async fn new_keys_leave_the_overflow_behind_once_there_is_room() {
    let backend = Backend::instant();
    let client = bucket(1).key(itself).build().unwrap().layer(backend.clone());
    let _flood = spawn_all(&client, 0..11_000);
    let mut tasks = Vec::new();
    for key in 20_000..24_000 {
        sleep(ms(5)).await;
        tasks.extend(spawn_all(&client, [key]));
    }
    // For the first second, every key in the table is still in its slot.
    assert!(answers(tasks).await[200..].iter().all(Result::is_ok));
    assert!(backend.times().pop().unwrap() <= 21 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_key_stays_in_the_overflow_while_it_has_a_request_in_flight_there() {
    let backend = Backend::new(|call| (SECOND * call.request as u32, true));
    let layer = fixed(1).queue(9, HOUR).key(itself).max_keys(1).build().unwrap();
    let client = layer.layer(backend.clone());
    let _first = spawn_all(&client, [1, 10]);
    sleep(2 * SECOND).await;
    send(&client, 10).await.unwrap();
    assert_eq!(backend.millis(), [0, 0, 10_000]);
}

#[tokio::test(start_paused = true)]
async fn long_keys_that_differ_only_at_their_end_are_kept_apart() {
    let (layer, backend) = (bucket(1).key(long_key).build().unwrap(), Backend::instant());
    send_all(&layer.layer(backend.clone()), [1, 2, 1]).await;
    assert_eq!(backend.millis(), [0, 0, 1_000]);
    // The same text is the same key, in whatever pieces it is written.
    let (start, end) = ("é".repeat(100), "é".repeat(100));
    assert!(layer.handle().snapshot_for(format_args!("x{start}{end}{}", 2)).is_some());
    assert!(layer.handle().snapshot_for(long_key(&3)).is_none());

    let dedicated = Backend::instant();
    let warmup = eager().plan(plan([Stage::per_day(1)])).key(long_key).dedicated(dedicated.clone());
    send_all(&warmup.build().unwrap().layer(Backend::instant()), [1, 2, 1]).await;
    assert_eq!(dedicated.requests(), [1, 2]);
}

#[cfg(feature = "file-store")]
#[tokio::test]
async fn a_stored_warm_up_keeps_the_first_256_bytes_as_its_key() {
    let directory = tempfile::tempdir().unwrap();
    let open = || {
        let store = tower_sluice::warmup::store::FileStore::open(directory.path().join("state"));
        let builder = eager().store(store.unwrap()).key(long_key);
        builder.dedicated(Backend::instant()).build().unwrap().handle()
    };
    // A character straddles byte 256, and is left out whole.
    let (handle, stored_key) = (open(), format!("x{}", "é".repeat(127)));
    handle.for_key(stored_key).unwrap().set_stage(3).unwrap();
    handle.shutdown().await.unwrap();

    let handle = open();
    let key = handle.for_key(long_key(&1)).unwrap();
    handle.sync().await.unwrap();
    assert_eq!(key.snapshot().stage, 3);
}

#[tokio::test(start_paused = true)]
async fn a_change_reaches_a_key_with_waiters_at_once_and_an_idle_one_as_of_its_time() {
    let (layer, backend) = (bucket(1).key(itself).build().unwrap(), Backend::instant());
    let client = layer.layer(backend.clone());
    let tasks = spawn_all(&client, [0, 1, 0]);
    sleep(ms(500)).await;
    layer.handle().set_rate(10, SECOND).unwrap();
    answers(tasks).await;
    send(&client, 1).await.unwrap();
    assert_eq!(backend.millis(), [0, 0, 550, 550]);
}

#[tokio::test(start_paused = true)]
async fn a_lower_rate_stretches_the_running_slot_of_a_key_that_nobody_looks_at() {
    let layer = bucket(1).capacity(2).key(itself).key_idle_timeout(Duration::ZERO).build().unwrap();
    let backend = Backend::instant();
    let client = layer.layer(backend.clone());
    send(&client, 0).await.unwrap();
    sleep(ms(500)).await;
    layer.handle().set_rate(1, 10 * SECOND).unwrap();
    sleep(2 * SECOND).await;
    // The new key tries to evict the old one, which would be idle at the old rate.
    send_all(&client, [1, 0]).await;
    assert_eq!(backend.millis(), [0, 2_500, 5_500]);
}
