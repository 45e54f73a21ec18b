//! The warm-up's reservation of quota.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use tower::Layer;
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Builder, Controller, Gains, Handle, Plan, Stage},
};

use crate::{one_record::OneRecord, support::*};

/// Every toss is won, so only the guard holds the caps.
fn eager<const N: usize>(caps: [u64; N]) -> Builder {
    let controller = Controller::classic(Gains::new(0.0, 0.0, 0.0, 100.0), HOUR);
    let plan = Plan::new(caps.map(Stage::per_day)).unwrap().start_at(N - 1);
    WarmupRoutingLayer::builder().controller(controller).plan(plan).seed(1).wall_time(UNIX_EPOCH)
}

fn sent(handle: &Handle) -> usize {
    handle.snapshot().windows[0].sent as usize
}

#[test]
fn three_threads_race_for_two_units() {
    model(|_| {
        let (dedicated, shared) = (Backend::default(), Backend::default());
        let client = eager([2]).dedicated(dedicated.clone()).build().unwrap().layer(shared.clone());
        let racers =
            [(); 2].map(|()| client.clone()).map(|it| spawn(move || drop(try_call(&it, 0))));
        drop(try_call(&client, 0));
        racers.into_iter().for_each(|racer| racer.join().unwrap());
        assert_eq!((dedicated.count(), shared.count(), sent(&client.handle())), (2, 1, 2));
    });
}

#[test]
fn a_charge_for_an_unready_backend_comes_back_even_across_a_change_of_stage() {
    model(|_| {
        let layer = eager([1, 2]).dedicated(Backend::unready()).build().unwrap();
        let clients = [(); 2].map(|()| layer.layer(Backend::default()));
        let racers = clients.map(|client| spawn(move || drop(try_call(&client, 0))));
        layer.handle().set_stage(0).unwrap();
        racers.into_iter().for_each(|racer| racer.join().unwrap());
        assert_eq!(sent(&layer.handle()), 0);
    });
}

#[test]
fn a_cap_that_comes_back_after_the_end_holds_at_once() {
    model(|_| {
        let dedicated = Backend::default();
        let client =
            eager([1]).dedicated(dedicated.clone()).build().unwrap().layer(Backend::default());
        client.handle().finish();
        (0..3).for_each(|id| drop(try_call(&client, id)));
        let clone = client.clone();
        let racer = spawn(move || (0..2).for_each(|id| drop(try_call(&clone, id))));
        client.handle().set_stage(0).unwrap();
        (0..3).for_each(|_| drop(try_call(&client, 9)));
        racer.join().unwrap();
        assert!(dedicated.requests().iter().filter(|&&request| request == 9).count() <= 1);
        assert_eq!(sent(&client.handle()), 1);
    });
}

#[test]
fn requests_that_race_with_leases_leave_the_store_with_exactly_what_was_sent() {
    model(|runtime| {
        let (store, dedicated) = (Arc::new(OneRecord::default()), Backend::default());
        let open = || eager([2]).store(store.clone()).dedicated(dedicated.clone()).build().unwrap();
        let client = open().layer(Backend::default());
        let handle = client.handle();
        runtime.block_on(handle.sync()).unwrap();
        let sender = spawn(move || (0..3).for_each(|id| drop(try_call(&client, id))));
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(1)).await });
        runtime.block_on(handle.sync()).unwrap();
        sender.join().unwrap();
        runtime.block_on(handle.shutdown()).unwrap();

        let reopened = open().handle();
        runtime.block_on(reopened.sync()).unwrap();
        assert!((1..=2).contains(&dedicated.count()));
        assert_eq!(sent(&reopened), dedicated.count());
        runtime.block_on(reopened.shutdown()).unwrap();
    });
}
