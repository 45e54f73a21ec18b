//! Requests that go on for long: watches, long polls and streams, and what algorithms see of them.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::Response;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, RejectReason,
    concurrency::{Algorithm, Control, Reason, Sample, UntilResponse},
    http::BodyHold,
};

use crate::{auto::auto, support::*};

/// Headers after 10 ms, and then a chunk after each of these delays.
async fn chunks(
    delays: Vec<Duration>,
) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, Infallible> {
    sleep(ms(10)).await;
    let body = stream::iter(delays).then(async |delay| {
        sleep(delay).await;
        Ok(Frame::data(Bytes::from("data")))
    });
    Ok(Response::new(StreamBody::new(body).boxed_unsync()))
}

#[tokio::test(start_paused = true)]
async fn open_watches_do_not_keep_the_limit_from_rising() {
    // The first is what `.grpc()` uses. With the second, each watch keeps a slot.
    for (hold, setup) in
        [(BodyHold::from(UntilResponse::default()), SECOND), (BodyHold::until_end(), 7 * SECOND)]
    {
        let layer = auto(1).http().hold(hold).build().unwrap();
        let client = layer.layer(service_fn(chunks));
        let call = async |delays| client.clone().oneshot(delays).await.unwrap().collect().await;
        let watches = join_all((0..6).map(|_| call(vec![ms(1), DAY])));
        let unary = async {
            sleep(setup).await;
            let start = Instant::now();
            join_all((0..2_000).map(|_| call(vec![Duration::ZERO]))).await;
            start.elapsed()
        };
        tokio::select! {
            _ = watches => panic!("the unary calls waited for the watches"),
            took = unary => assert!(took < 2 * SECOND, "{took:?}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn others_get_past_a_long_poll_that_comes_first_within_a_second() {
    let backend = Backend::new(|call| (if call.request == 0 { HOUR } else { ms(10) }, true));
    let layer = auto(1).queue(1_000, 10 * SECOND).build().unwrap();
    let client = layer.layer(backend.clone());
    let _long_poll = spawn_all(&client, [0]);
    let others = spawn_all(&client, 1..500);
    sleep(SECOND + ms(2)).await;
    assert_eq!((backend.count(), layer.handle().snapshot().reason), (2, Reason::NoAnswer));
    assert!(timeout(SECOND, answers(others)).await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_watches_that_keep_their_slots_open_within_seconds() {
    let layer = auto(1).http().hold(BodyHold::until_end()).build().unwrap();
    let client = layer.layer(service_fn(chunks));
    let watch = async |_| client.clone().oneshot(vec![ms(1), DAY]).await.unwrap().collect().await;
    timeout(15 * SECOND, join_all((0..500).map(watch))).await.unwrap_err();
    assert!(layer.handle().snapshot().limit >= 500);
}

#[tokio::test(start_paused = true)]
async fn a_first_round_of_long_polls_does_not_stop_the_ramp() {
    let backend = Backend::new(|call| (if call.request > 0 { HOUR } else { ms(10) }, true));
    let layer = auto(1).build().unwrap();
    let client = layer.layer(backend);
    let _long_polls = spawn_all(&client, 1..=3);
    sleep(ms(1)).await;
    saturate(&client, 10 * SECOND).await;
    assert_eq!(layer.handle().snapshot().limit, 1_000);
}

#[tokio::test(start_paused = true)]
async fn with_no_room_to_wait_a_long_poll_sheds_others_only_for_a_second() {
    let backend = Backend::new(|call| (if call.request == 0 { HOUR } else { ms(10) }, true));
    let client = auto(1).queue(0, SECOND).build().unwrap().layer(backend);
    let _long_poll = spawn_all(&client, [0]);
    sleep(ms(900)).await;
    assert!(send(&client, 1).await.is_err());
    sleep(ms(200)).await;
    assert!(send(&client, 1).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn waiters_still_time_out_if_an_algorithm_panics_in_its_timer() {
    #[derive(Clone)]
    struct Faulty;

    impl Algorithm for Faulty {
        fn on_start(&mut self, control: &mut Control) {
            control.set_timer(SECOND);
        }

        fn on_finish(&mut self, _: &Sample, _: &mut Control) {}

        fn on_timer(&mut self, _: &mut Control) {
            panic!("on purpose");
        }
    }

    let layer = auto(1).algorithm(Faulty).queue(5, 2 * SECOND).build().unwrap();
    let answers = send_all(&layer.layer(Backend::taking(MINUTE)), 0..2).await;
    assert_eq!(reasons(&answers), [None, Some(RejectReason::TimedOut)]);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_hangs_gets_ever_fewer_new_requests() {
    let backend = Backend::taking(DAY);
    saturate(&auto(1).build().unwrap().layer(backend.clone()), HOUR).await;
    assert_eq!(backend.count(), 12);
}

type Event = (&'static str, Duration, Option<Sample>);

#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Vec<Event>>>);

impl Algorithm for Spy {
    fn on_start(&mut self, control: &mut Control) {
        control.set_timer(SECOND);
    }

    fn on_first_data(&mut self, sample: &Sample, control: &mut Control) {
        self.0.lock().unwrap().push(("first data", control.now(), Some(*sample)));
    }

    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        self.0.lock().unwrap().push(("finish", control.now(), Some(*sample)));
    }

    fn on_timer(&mut self, control: &mut Control) {
        self.0.lock().unwrap().push(("timer", control.now(), None));
        control.set_limit(2, Reason::NoAnswer);
    }
}

#[tokio::test(start_paused = true)]
async fn an_algorithm_sees_the_first_data_at_once_and_later_how_long_the_slot_was_held() {
    let until_end = BodyHold::until_end;
    for (hold, first_data, held) in [
        (until_end(), ms(110), ms(3_110)),
        (until_end().max_hold(SECOND), ms(110), ms(1_010)),
        (until_end().max_hold(ms(50)), ms(60), ms(60)),
    ] {
        let spy = Spy::default();
        let builder = AdaptiveConcurrencyLimitLayer::builder().algorithm(spy.clone());
        let client = builder.http().hold(hold).build().unwrap().layer(service_fn(chunks));
        client.oneshot(vec![ms(100), SECOND, 2 * SECOND]).await.unwrap().collect().await.unwrap();

        let events = spy.0.lock().unwrap();
        let times: Vec<_> = events.iter().map(|&(name, at, _)| (name, at)).collect();
        assert_eq!(times, [("first data", first_data), ("finish", ms(3_110))]);
        let last = events[1].2.unwrap();
        assert_eq!(
            (last.rtt, last.first_data, last.held, last.in_flight),
            (ms(10), Some(first_data), held, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_algorithms_timer_fires_once_and_only_while_requests_wait() {
    let (spy, backend) = (Spy::default(), Backend::taking(MINUTE));
    let layer = AdaptiveConcurrencyLimitLayer::builder().algorithm(spy.clone()).build().unwrap();
    let client = layer.layer(backend.clone());
    let _first = spawn_all(&client, [0]);
    sleep(5 * SECOND).await;
    let _others = spawn_all(&client, 1..3);
    sleep(10 * SECOND).await;
    let fired: Vec<_> = spy.0.lock().unwrap().iter().map(|&(_, at, _)| at).collect();
    assert_eq!((fired, backend.millis()), (vec![5 * SECOND, 6 * SECOND], vec![0, 5_000]));
}
