//! Eviction, the overflow, and changes of the settings, beside requests for the same key.

use std::time::Duration;

use loom::future::block_on;
use tokio::time::advance;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, concurrency::Fixed};

use crate::support::*;

#[test]
fn a_key_that_is_evicted_as_it_is_used_gets_no_second_slot() {
    model(|runtime| {
        let bucket = LeakyBucketLayer::builder().rate(1, HOUR).max_keys(1).build().unwrap();
        bucket.acquire().key("old").now().unwrap();
        runtime.block_on(advance(2 * HOUR));
        let take = |key: &'static str| {
            let bucket = bucket.clone();
            move || bucket.acquire().key(key).now().is_ok()
        };
        let (evicts, races) = (spawn(take("new")), spawn(take("old")));
        let first = take("old")();
        assert!(evicts.join().is_ok());
        let taken = [first, races.join().unwrap(), take("old")()];
        assert!(taken.iter().filter(|&&it| it).count() <= 1);
        assert_eq!(bucket.handle().key_count(), 1);
    });
}

#[test]
fn a_key_that_leaves_the_overflow_never_has_two_limits() {
    model(|_| {
        let limit = AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(1)).max_keys(1);
        let limit = limit.build().unwrap();
        let resident = limit.acquire().key("resident").now().unwrap();
        let racers = [limit.clone(), limit.clone()]
            .map(|limit| spawn(move || limit.acquire().key("guest").now()));
        drop(resident);
        let permits = racers.map(|racer| racer.join().unwrap());
        assert_eq!(permits.iter().flatten().count(), 1);
    });
}

#[test]
fn a_change_reaches_a_key_whose_first_waiter_is_parking() {
    model(|_| {
        let limit = AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(1));
        let limit = limit.queue(9, Duration::MAX).build().unwrap();
        let _held = limit.acquire().key("a").now().unwrap();
        let acquire = limit.acquire().key("a");
        let waits = spawn(|| block_on(acquire));
        limit.handle().set_bounds(2, 2).unwrap();
        waits.join().unwrap().unwrap();
    });
}
