//! The wait queue and its timer under the bucket.

use std::time::Duration;

use futures_util::FutureExt;
use loom::future::block_on;
use tokio::time::advance;
use tower::Layer;
use tower_sluice::LeakyBucketLayer;

use crate::support::*;

const SLOT: Duration = Duration::from_millis(10);

#[test]
fn the_timer_releases_waiters_in_order_and_spaced() {
    model(|runtime| {
        let backend = Backend::default();
        let bucket = LeakyBucketLayer::builder().rate(1, SLOT).max_wait(HOUR).grace(HOUR);
        let client = bucket.build().unwrap().layer(backend.clone());
        let callers = [0, 1, 2].map(|id| try_call(&client, id).unwrap());
        let [_, second, third] = callers;
        let waiters = [third, second].map(|waiter| spawn(|| block_on(waiter)));
        tick_until(&runtime, SLOT, || backend.count() == 3);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap().unwrap());
        let calls = backend.calls();
        assert_eq!(backend.requests(), [0, 1, 2]);
        assert!(calls[2].1 - calls[0].1 >= 2 * SLOT);
        assert_eq!(client.handle().snapshot().waiting, 0);
    });
}

#[test]
fn waiters_that_are_due_together_reach_the_backend_in_order() {
    model(|runtime| {
        let backend = Backend::default();
        let bucket = LeakyBucketLayer::builder().rate(100, SLOT).grace(HOUR);
        let client = bucket.build().unwrap().layer(backend.clone());
        let [_, second, third] = [0, 1, 2].map(|id| try_call(&client, id).unwrap());
        runtime.block_on(advance(SLOT / 10));
        let waiters = [third, second].map(|waiter| spawn(|| block_on(waiter)));
        block_on(try_call(&client, 3).unwrap()).unwrap();
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap().unwrap());
        assert_eq!(backend.requests(), [0, 1, 2, 3]);
    });
}

#[test]
fn a_newcomer_whose_slot_has_come_stays_behind_the_last_waiter() {
    model(|runtime| {
        let backend = Backend::default();
        let bucket = LeakyBucketLayer::builder().rate(100, SLOT).grace(HOUR);
        let client = bucket.build().unwrap().layer(backend.clone());
        let [_, waiter] = [0, 1].map(|id| try_call(&client, id).unwrap());
        runtime.block_on(advance(SLOT / 10));
        let newcomer = spawn(move || block_on(try_call(&client, 2).unwrap()));
        block_on(waiter).unwrap();
        newcomer.join().unwrap().unwrap();
        assert_eq!(backend.requests(), [0, 1, 2]);
    });
}

#[test]
fn slots_within_the_allowance_are_spent_once() {
    model(|runtime| {
        let (backend, slot) = (Backend::default(), Duration::from_micros(50));
        let bucket = LeakyBucketLayer::builder().rate(1, slot).max_wait(Duration::ZERO);
        let client = bucket.build().unwrap().layer(backend.clone());
        drop(try_call(&client, 0));
        runtime.block_on(advance(4 * slot));
        let flood = |client| {
            move || (0..3).for_each(|id| drop(try_call(&client, id).map(FutureExt::now_or_never)))
        };
        let other = spawn(flood(client.clone()));
        flood(client)();
        other.join().unwrap();
        assert_eq!(backend.count(), 5);
    });
}
