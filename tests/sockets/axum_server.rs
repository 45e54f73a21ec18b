//! The layers in front of axum's handlers.

use std::{sync::Arc, time::Duration};

use axum::{Router, extract::Request, routing};
use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tower::{BoxError, timeout::TimeoutLayer, util::MapResultLayer};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer,
    http::{BodyHold, ClientAddress, RejectionResponseLayer},
};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn two_routes_and_fifty_connections_share_one_limit() {
    let meter = Meter::default();
    let routes = Router::new().route("/a", meter.route()).route("/b", meter.route());
    let server = serve(routes.layer(fixed(3).http().build().unwrap())).await;
    let calls = (0..50).map(|index| client().request(get(server, ["/a", "/b"][index % 2])));
    assert!(join_all(calls).await.into_iter().all(|response| response.unwrap().status() == 200));
    assert_eq!(meter.total(), 50);
    assert!(meter.peak() <= 3);
}

async fn answer(server: std::net::SocketAddr, path: &str) -> (u16, Option<u64>) {
    let response = client().request(get(server, path)).await.unwrap();
    let retry_after =
        response.headers().get("retry-after").map(|it| it.to_str().unwrap().parse().unwrap());
    (response.status().as_u16(), retry_after)
}

#[tokio::test]
async fn a_buckets_refusal_is_429_with_retry_after_for_that_tenant_only() {
    let bucket = LeakyBucketLayer::builder().rate(1, HOUR).capacity(1);
    let bucket = bucket.key(|request: &Request| request.uri().path().to_owned()).build().unwrap();
    let routes = Router::new().route("/{tenant}", routing::get("hello"));
    let server = serve(routes.layer((RejectionResponseLayer::new(), bucket))).await;

    assert_eq!(answer(server, "/a").await, (200, None));
    let (status, retry_after) = answer(server, "/a").await;
    assert!(status == 429 && (1..=3_600).contains(&retry_after.unwrap()));
    assert_eq!(answer(server, "/b").await, (200, None));
}

#[tokio::test]
async fn a_limits_refusal_is_503_while_a_body_streams() {
    let endless = async || {
        axum::body::Body::from_stream(futures_util::stream::pending::<Result<String, BoxError>>())
    };
    let limit = fixed(1).queue(0, HOUR).http().hold(BodyHold::until_end()).build().unwrap();
    let server = serve(
        Router::new()
            .route("/", routing::get(endless))
            .layer((RejectionResponseLayer::new(), limit)),
    )
    .await;
    let streaming = client().request(get(server, "/")).await.unwrap();
    assert_eq!((streaming.status().as_u16(), answer(server, "/").await), (200, (503, Some(1))));
}

#[tokio::test]
async fn a_timeout_is_503_and_any_other_error_500() {
    let timeout = (RejectionResponseLayer::new(), TimeoutLayer::new(Duration::from_millis(10)));
    let broken = (
        RejectionResponseLayer::new(),
        MapResultLayer::new(|_| Err::<axum::response::Response, BoxError>("no".into())),
    );
    let routes = Router::new()
        .route("/slow", routing::get(std::future::pending::<()>).layer(timeout))
        .route("/broken", routing::get("hello").layer(broken));
    let server = serve(routes).await;
    assert_eq!(
        [answer(server, "/slow").await, answer(server, "/broken").await],
        [(503, None), (500, None)]
    );
}

#[tokio::test]
async fn a_forwarded_header_counts_only_from_a_trusted_proxy() {
    for (proxy, expected) in [("192.0.2.1", [200, 429, 429]), ("127.0.0.1", [200, 200, 429])] {
        let address = ClientAddress::new().trust_proxies("x-forwarded-for", [proxy]).unwrap();
        let bucket = LeakyBucketLayer::builder().rate(1, HOUR).capacity(1);
        let bucket = bucket.key(move |request: &Request| address.of(request)).build().unwrap();
        let routes = Router::new().route("/", routing::get("hello"));
        let server = serve(routes.layer((RejectionResponseLayer::new(), bucket))).await;
        let mut statuses = Vec::new();
        for forwarded in ["198.51.100.1", "198.51.100.2", "203.0.113.9, 198.51.100.1"] {
            let mut request = get(server, "/");
            request.headers_mut().insert("x-forwarded-for", forwarded.parse().unwrap());
            statuses.push(client().request(request).await.unwrap().status().as_u16());
        }
        assert_eq!(statuses, expected, "trusting {proxy}");
    }
}

const WORKERS: usize = 2;
const TICKS: usize = 150;

/// Offers twice what a server of a few workers can do. Returns how many requests it has served by
/// the end, and how many are still unanswered: the queue that the next one would wait behind.
///
/// Work and arrivals go by one ticker, so a slow machine slows both alike.
async fn offer_twice_the_capacity(protect: impl FnOnce(Router) -> Router) -> (usize, usize) {
    let work = Arc::new(Semaphore::new(0));
    let workers = work.clone();
    let handler = async move || workers.acquire().await.unwrap().forget();
    let server = serve(protect(Router::new().route("/", routing::get(handler)))).await;
    let (client, mut calls) = (client(), tokio::task::JoinSet::new());
    for _ in 0..TICKS {
        (0..2 * WORKERS).for_each(|_| _ = calls.spawn(client.request(get(server, "/"))));
        tokio::time::sleep(Duration::from_millis(50)).await;
        // Time that a worker has spent idle is lost.
        work.add_permits(WORKERS - work.available_permits());
    }
    let answers = std::iter::from_fn(|| calls.try_join_next());
    let served = answers.filter(|it| it.as_ref().unwrap().as_ref().unwrap().status() == 200);
    (served.count(), calls.len())
}

#[tokio::test]
async fn at_twice_its_capacity_a_server_keeps_its_goodput_and_its_queue_stops_growing() {
    let (capacity, bare_queue) = offer_twice_the_capacity(|routes| routes).await;
    // The default start is so high that it would take most of this short run to fill it.
    let limit = AdaptiveConcurrencyLimitLayer::builder().http_server().initial_concurrency(16);
    let limit = limit.build().unwrap();
    let protect = |routes: Router| routes.layer((RejectionResponseLayer::new(), limit));
    let (served, queue) = offer_twice_the_capacity(protect).await;
    println!("{capacity} {bare_queue} {served} {queue}");
    assert!(bare_queue >= WORKERS * TICKS);
    assert!(served * 10 >= capacity * 9, "{served} of {capacity}");
    assert!(queue < bare_queue * 3 / 4, "{queue} beside {bare_queue}");
}
