//! Slots that last as long as a body, and refusals as responses.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use http::Response;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody, combinators::BoxBody};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_sluice::{
    Outcome,
    http::{BodyHold, RejectionResponseLayer},
};

use crate::{
    bucket::bucket,
    concurrency::{fixed, steered_by},
    http_classifier::response,
    support::*,
};

/// Headers after 1 ms, and a body that takes 5 s to read.
async fn download((): ()) -> Result<Response<BoxBody<Bytes, Infallible>>, Infallible> {
    sleep(ms(1)).await;
    let body = stream::once(async {
        sleep(5 * SECOND).await;
        Ok(Frame::data(Bytes::from("data")))
    });
    Ok(Response::new(StreamBody::new(body).boxed()))
}

#[tokio::test(start_paused = true)]
async fn a_slot_is_held_to_the_end_of_the_body_when_asked_and_the_rtt_is_to_the_headers() {
    let samples = Arc::new(Mutex::new(Vec::new()));
    let log = samples.clone();
    let builder =
        steered_by(move |sample, _| log.lock().unwrap().push((sample.rtt, sample.outcome))).http();

    let plain = builder.clone().build().unwrap();
    let _unread = plain.layer(service_fn(download)).oneshot(()).await.unwrap();
    assert_eq!(plain.handle().snapshot().in_flight, 0);

    let held = builder.hold(BodyHold::until_end()).build().unwrap();
    let mut body = held.layer(service_fn(download)).oneshot(()).await.unwrap().into_body();
    assert_eq!(held.handle().snapshot().in_flight, 1);
    while body.frame().await.is_some() {}
    assert_eq!(held.handle().snapshot().in_flight, 0);

    drop(held.layer(service_fn(download)).oneshot(()).await);
    assert_eq!(held.handle().snapshot().in_flight, 0);
    assert_eq!(*samples.lock().unwrap(), [(ms(1), Some(Outcome::Success)); 3]);
}

#[tokio::test(start_paused = true)]
async fn max_hold_frees_the_slot_of_a_body_that_nobody_reads() {
    let layer = fixed(1).http().hold(BodyHold::until_end().max_hold(MINUTE)).build().unwrap();
    let (client, start) = (layer.layer(service_fn(download)), Instant::now());
    let stalled = client.clone().oneshot(()).await.unwrap();
    let next = client.oneshot(()).await.unwrap();
    assert_eq!(start.elapsed(), MINUTE + ms(2));
    assert_eq!(stalled.collect().await.unwrap().to_bytes(), "data");
    assert_eq!(layer.handle().snapshot().in_flight, 1);
    drop(next);
    assert_eq!(layer.handle().snapshot().in_flight, 0);

    let forever = fixed(1).hold(BodyHold::until_end().max_hold(Duration::MAX)).build().unwrap();
    let _body = forever.layer(service_fn(download)).oneshot(()).await;
    assert_eq!(forever.handle().snapshot().in_flight, 1);
}

/// Only a tokio that drops a timer's waker under its lock, such as 1.49 or 1.52, can deadlock here.
#[test]
fn dropping_a_body_before_its_max_hold_lets_a_waiter_go() {
    let (done, finished) = mpsc::channel();
    thread::spawn(move || {
        on_paused_time(async {
            let hold = BodyHold::until_end().max_hold(MINUTE);
            let layer = fixed(1).http().hold(hold).build().unwrap();
            let (client, start) = (layer.layer(service_fn(download)), Instant::now());
            let unread = client.clone().oneshot(()).await.unwrap();
            let waiters = [(); 2].map(|()| {
                let response = client.clone().oneshot(());
                tokio::spawn(async { response.await.is_ok() })
            });
            sleep(SECOND).await;
            drop(unread);
            for waiter in waiters {
                assert!(waiter.await.unwrap());
            }
            done.send((start.elapsed(), layer.handle().snapshot().in_flight)).unwrap();
        })
    });
    assert_eq!(finished.recv_timeout(20 * SECOND), Ok((SECOND + ms(3), 0)));
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_rounded_up_to_whole_seconds() {
    for (period, expected) in [(ms(200), "1"), (SECOND, "1"), (ms(1_001), "2")] {
        let stack = ServiceBuilder::new().layer(RejectionResponseLayer::new());
        let stack = stack.layer(bucket(1).rate(1, period).capacity(1).build().unwrap());
        let server = stack.service_fn(async |()| response(200, &[]));
        server.clone().oneshot(()).await.unwrap();
        let refusal = server.oneshot(()).await.unwrap();
        assert_eq!(
            (refusal.status().as_u16(), refusal.headers()["retry-after"].to_str().unwrap()),
            (429, expected)
        );
    }
}
