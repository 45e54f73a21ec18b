//! A keyed warm-up as a whole: its overall cap, and what the layer's handle shows and does.

use tokio::time::sleep;
use tower::Layer;
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Advance, Builder, Handle, Signal, Stage, Status},
};

use crate::{
    support::*,
    warmup_plan::daily,
    warmup_routing::{eager, plan},
};

/// The request is its key.
pub fn keyed(builder: Builder, dedicated: &Backend) -> (impl Client + use<>, Handle) {
    let layer = builder.key(|key: &u64| *key).dedicated(dedicated.clone()).build().unwrap();
    (layer.layer(Backend::instant()), layer.handle())
}

#[tokio::test(start_paused = true)]
async fn an_overall_cap_holds_across_keys_and_past_their_ends_and_charges_no_key_for_a_refusal() {
    let dedicated = Backend::instant();
    let (client, handle) = keyed(eager().plan(daily()).overall_cap(Stage::per_day(25)), &dedicated);
    dedicated.set_ready(false);
    send_all(&client, [0; 5]).await;
    dedicated.set_ready(true);
    send_all(&client, [[0; 20], [1; 20], [2; 20], [3; 20]].concat()).await;
    let snapshot = handle.snapshot();
    assert_eq!(dedicated.requests(), [[0; 10].as_slice(), &[1; 10], &[2; 5]].concat());
    assert_eq!((snapshot.windows[0].sent, snapshot.overall[0].remaining), (25, 0));

    handle.finish();
    sleep(DAY).await;
    send_all(&client, [0, 1].repeat(50)).await;
    assert_eq!(dedicated.count(), 50);
}

#[tokio::test(start_paused = true)]
async fn the_default_controller_fills_an_overall_cap_and_starves_no_key() {
    let (dedicated, overall) = (Backend::instant(), Stage::per_hour(300));
    let builder = WarmupRoutingLayer::builder().plan(plan([Stage::per_hour(200)])).seed(1);
    let (client, _) = keyed(builder.overall_cap(overall), &dedicated);
    for key in (0..3).cycle().take(3_600) {
        trickle(&client, key, SECOND, SECOND).await;
    }
    let sent = [0, 1, 2].map(|key| dedicated.requests().iter().filter(|&&it| it == key).count());
    assert!(sent.iter().sum::<usize>() == 300 && sent.iter().all(|&it| it > 70), "{sent:?}");
}

#[tokio::test(start_paused = true)]
async fn a_request_in_flight_does_not_end_the_hold_of_a_pause() {
    let dedicated = Backend::taking(SECOND);
    let (client, handle) = keyed(eager().plan(daily().advance(Advance::Calendar)), &dedicated);
    let in_flight = spawn_all(&client, [0]);
    sleep(ms(1)).await;
    handle.pause();
    answers(in_flight).await;
    sleep(3 * DAY).await;
    let snapshot = handle.for_key(0).unwrap().snapshot();
    assert_eq!((snapshot.stage, snapshot.status), (0, Status::Paused));

    handle.resume();
    send_all(&client, [0]).await;
    sleep(DAY).await;
    assert_eq!(handle.snapshot().stage, 1);
}

#[tokio::test(start_paused = true)]
async fn the_layers_handle_sums_up_its_keys_and_a_report_reaches_those_that_sent() {
    let (client, handle) = keyed(eager().plan(daily()), &Backend::instant());
    let (busy, quiet) = (handle.for_key(0).unwrap(), handle.for_key(1).unwrap());
    busy.set_stage(4).unwrap();
    quiet.set_stage(2).unwrap();
    send_all(&client, [0; 100]).await;
    let snapshot = handle.snapshot();
    assert_eq!(
        (snapshot.stage, snapshot.windows[0].cap.limit, snapshot.windows[0].sent),
        (2, 200, 100)
    );

    (0..5).for_each(|_| handle.report(Signal::Bounce, 1));
    assert_eq!(handle.snapshot().status, Status::NeedsVolume);
    handle.report(Signal::Bounce, 1);
    let statuses = [&handle, &busy, &quiet].map(|it| it.snapshot().status);
    assert_eq!(statuses, [Status::Unhealthy, Status::Unhealthy, Status::NeedsVolume]);
}

#[tokio::test(start_paused = true)]
async fn keys_can_be_listed_looked_at_and_forgotten() {
    let dedicated = Backend::instant();
    let (client, handle) = keyed(eager().plan(daily()), &dedicated);
    send_all(&client, [[7; 20], [3; 20]].concat()).await;
    assert_eq!(handle.peek("gmial").await.unwrap(), None);
    assert_eq!(handle.peek(7).await.unwrap().unwrap().windows[0].sent, 10);
    assert_eq!(handle.keys().await.unwrap(), ["3", "7"]);
    assert!(handle.forget(7).await.unwrap() && !handle.forget(7).await.unwrap());
    assert_eq!((handle.keys().await.unwrap(), handle.key_count()), (vec!["3".into()], 1));
    send_all(&client, [[7; 20], [3; 20]].concat()).await;
    assert_eq!(dedicated.count(), 30);
}
