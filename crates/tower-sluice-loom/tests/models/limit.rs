//! The wait queue under the adaptive limit.

use std::time::Duration;

use futures_util::FutureExt;
use loom::future::block_on;
use tower::{Layer, Service, ServiceExt};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer,
    concurrency::{Algorithm, Builder, Control, Handle, Sample},
};

use crate::support::*;

/// Times only the first request, which keeps the algorithm out of the way.
#[derive(Clone)]
struct Untimed;

impl Algorithm for Untimed {
    fn on_start(&mut self, control: &mut Control) {
        control.skip(100);
    }

    fn on_finish(&mut self, _: &Sample, _: &mut Control) {}
}

fn limit(limit: usize) -> Builder {
    AdaptiveConcurrencyLimitLayer::builder()
        .algorithm(Untimed)
        .initial_concurrency(limit)
        .grace(HOUR)
}

#[track_caller]
fn assert_at_rest(handle: &Handle) {
    let snapshot = handle.snapshot();
    assert_eq!((snapshot.in_flight, snapshot.waiting), (0, 0));
}

#[test]
fn two_callers_and_a_holder_share_one_slot_by_back_pressure() {
    model(|_| {
        let backend = Backend::default();
        let client = limit(1).build().unwrap().layer(backend.clone());
        let holder = try_call(&client, 0);
        let callers = [1, 2].map(|id| client.clone().oneshot(id)).map(|it| spawn(|| block_on(it)));
        drop(holder);
        callers.into_iter().for_each(|caller| caller.join().unwrap().unwrap());
        assert_eq!((backend.count(), backend.peak()), (3, 1));
        assert_at_rest(&client.handle());
        assert!(try_call(&client, 3).is_some());
    });
}

#[test]
fn a_waiter_that_cancels_as_its_turn_comes_passes_it_on() {
    model(|_| {
        let backend = Backend::default();
        let client = limit(1).queue(10, HOUR).build().unwrap().layer(backend.clone());
        let [holder, head, middle, tail] = [0, 1, 2, 3].map(|id| try_call(&client, id).unwrap());
        let cancels = spawn(move || drop((middle, head)));
        let waits = spawn(|| block_on(tail));
        drop(holder);
        cancels.join().unwrap();
        waits.join().unwrap().unwrap();
        assert_eq!((backend.count(), backend.peak()), (2, 1));
        assert_at_rest(&client.handle());
    });
}

#[test]
fn a_ready_service_that_is_dropped_passes_its_turn_on() {
    model(|_| {
        let client = limit(1).build().unwrap().layer(Backend::default());
        let ready = client.clone().ready_oneshot().now_or_never().unwrap();
        let response = client.clone().oneshot(0);
        let waits = spawn(|| block_on(response));
        drop(ready);
        waits.join().unwrap().unwrap();
        assert_at_rest(&client.handle());
    });
}

#[test]
fn a_raised_limit_reaches_a_caller_that_is_joining() {
    model(|_| {
        let client = limit(1).build().unwrap().layer(Backend::default());
        let _holder = try_call(&client, 0);
        let response = client.clone().oneshot(1);
        let waits = spawn(|| block_on(response));
        client.handle().set_bounds(2, 2).unwrap();
        waits.join().unwrap().unwrap();
        assert_eq!(client.handle().snapshot().in_flight, 1);
    });
}

#[test]
fn nobody_enters_on_a_limit_that_has_been_cut() {
    model(|_| {
        let backend = Backend::default();
        let client = limit(2).queue(0, HOUR).build().unwrap().layer(backend.clone());
        let (first, clone) = (try_call(&client, 0), client.clone());
        let racer = spawn(move || try_call(&clone, 1));
        client.handle().set_bounds(1, 1).unwrap();
        drop(first);
        let _in_flight = (try_call(&client, 2), racer.join().unwrap());
        let snapshot = client.handle().snapshot();
        assert_eq!(snapshot.in_flight + snapshot.waiting, 1);
    });
}

#[test]
fn a_newcomer_passes_a_woken_waiter_and_never_takes_its_slot() {
    model(|_| {
        let backend = Backend::default();
        let client = limit(1).queue(10, HOUR).build().unwrap().layer(backend.clone());
        let [holder, waiter] = [0, 1].map(|id| try_call(&client, id).unwrap());
        let waits = spawn(|| block_on(waiter));
        let clone = client.clone();
        let newcomers = spawn(move || [2, 3].map(|id| try_call(&clone, id).unwrap()));
        drop(holder);
        client.handle().set_bounds(2, 2).unwrap();
        let _in_flight = newcomers.join().unwrap();
        waits.join().unwrap().unwrap();
        assert!(backend.peak() <= 2);
    });
}

#[test]
fn a_reservation_that_lapses_as_it_is_used_leaks_nothing() {
    const GRACE: Duration = Duration::from_millis(2);
    model(|runtime| {
        let backend = Backend::default();
        let client = limit(1).grace(GRACE).build().unwrap().layer(backend.clone());
        let mut ready = client.clone().ready_oneshot().now_or_never().unwrap().unwrap();
        let mut waiter = client.clone().oneshot(1);
        assert!((&mut waiter).now_or_never().is_none());
        let calls = spawn(move || drop(ready.call(0)));
        runtime.block_on(async { tokio::time::sleep(2 * GRACE).await });
        calls.join().unwrap();
        block_on(waiter).unwrap();
        assert_at_rest(&client.handle());
        let only = try_call(&client, 2);
        assert!(only.is_some() && try_call(&client, 3).is_none());
    });
}

#[test]
fn a_reservation_that_is_used_while_a_cut_takes_a_turn_back_is_counted_once() {
    model(|_| {
        let client = limit(1).build().unwrap().layer(Backend::default());
        let (holder, mut waiter) = (try_call(&client, 0), client.clone().oneshot(1));
        assert!((&mut waiter).now_or_never().is_none());
        client.handle().set_bounds(3, 3).unwrap();
        let mut ready = client.clone().ready_oneshot().now_or_never().unwrap().unwrap();
        let calls = spawn(move || drop(ready.call(2)));
        client.handle().set_bounds(1, 1).unwrap();
        calls.join().unwrap();
        drop(holder);
        block_on(waiter).unwrap();
        assert_at_rest(&client.handle());
    });
}
