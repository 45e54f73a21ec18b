//! A server's own limit, its clients' addresses, and what its refusals tell them.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response};
use proptest::prelude::*;
use tokio::{
    sync::Semaphore,
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Rejected,
    concurrency::{Builder, Fixed, Handle},
    http::{ClientAddress, RejectionResponseLayer},
    leaky_bucket::Rate,
};

use crate::support::*;

/// What a handler does: it takes so long, on one of the workers if there are any, and answers so.
#[derive(Clone, Copy)]
struct Route(Duration, u16);

trait Server:
    Service<Route, Response = Response<()>, Error = Infallible, Future: Send> + Clone + Send + 'static
{
}

impl<S> Server for S where
    S: Service<Route, Response = Response<()>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static
{
}

fn limit() -> Builder {
    AdaptiveConcurrencyLimitLayer::builder().wall_time(std::time::UNIX_EPOCH + DAY)
}

fn server(workers: usize, timeout: Duration) -> (impl Server, Handle) {
    let workers = Arc::new(Semaphore::new(workers));
    let handler = move |Route(time, status)| {
        let workers = workers.clone();
        async move {
            let _worker = workers.acquire().await?;
            sleep(time).await;
            Ok::<_, BoxError>(
                Response::builder().status(status).header("retry-after", 30).body(())?,
            )
        }
    };
    let limit = limit().http_server().build().unwrap();
    let layers = ServiceBuilder::new().layer(RejectionResponseLayer::new()).layer(limit.clone());
    (layers.timeout(timeout).service(service_fn(handler)), limit.handle())
}

fn call(server: &impl Server, route: Route) -> JoinHandle<(u16, Duration)> {
    let (response, start) = (server.clone().oneshot(route), Instant::now());
    tokio::spawn(async move { (response.await.unwrap().status().as_u16(), start.elapsed()) })
}

/// Calls `route` at random times. Returns the share that got its status, and their times, sorted.
async fn load(
    server: &impl Server,
    route: Route,
    per_second: f64,
    span: Duration,
) -> (f64, Vec<Duration>) {
    let (mut time, end, mut calls) = (Instant::now(), Instant::now() + span, Vec::new());
    let mut rng = fastrand::Rng::with_seed(route.1.into());
    while time < end {
        sleep_until(time).await;
        calls.push(call(server, route));
        time += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / per_second);
    }
    let answers = futures_util::future::try_join_all(calls).await.unwrap();
    let mut times: Vec<_> = answers.iter().filter(|it| it.0 == route.1).map(|it| it.1).collect();
    times.sort();
    (times.len() as f64 / answers.len() as f64, times)
}

const MANY: usize = 100_000;
const GOOD: Route = Route(ms(100), 200);

#[tokio::test(start_paused = true)]
async fn nothing_that_a_handler_answers_pauses_or_cuts_the_limit() {
    let (server, handle) = server(MANY, HOUR);
    for status in [429, 503, 500].repeat(40) {
        assert_eq!(call(&server, Route(ms(1), status)).await.unwrap(), (status, ms(1)));
    }
    let snapshot = handle.snapshot();
    assert!(snapshot.limit >= 128 && snapshot.paused_for + snapshot.spacing == Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_fresh_server_serves_slow_requests_side_by_side() {
    let (server, _) = server(MANY, HOUR);
    let calls: Vec<_> = (0..128).map(|_| call(&server, Route(3 * SECOND, 200))).collect();
    let answers = futures_util::future::try_join_all(calls).await.unwrap();
    assert_eq!(answers, [(200, 3 * SECOND); 128]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_healthy_server_is_not_starved_from_a_cold_start() {
    for (time, per_second) in [(ms(200), 2_000.0), (3 * SECOND, 100.0)] {
        let (share, _) =
            load(&server(MANY, HOUR).0, Route(time, 200), per_second, 20 * SECOND).await;
        assert!(share > 0.99, "{share} of the requests that take {time:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_fails_or_hangs_leaves_the_others_unaffected() {
    for (broken, per_second) in [
        (Route(ms(1), 500), 300.0),
        (Route(SECOND, 500), 100.0),
        (Route(HOUR, 200), 10.0),
        (Route(HOUR, 200), 50.0),
    ] {
        let (server, _) = server(MANY, 2 * SECOND);
        let span = 2 * MINUTE;
        let (_, (share, times)) =
            tokio::join!(load(&server, broken, per_second, span), load(&server, GOOD, 200.0, span));
        let p90 = times[times.len() * 9 / 10];
        assert!(share == 1.0 && p90 == GOOD.0, "{:?} at {per_second}: {share}, {p90:?}", broken.0);
    }
}

#[tokio::test(start_paused = true)]
async fn at_twice_its_capacity_a_server_keeps_its_goodput_and_a_bounded_p99() {
    for (workers, timeout) in [(8, HOUR), (40, HOUR), (8, SECOND)] {
        let (server, _) = server(workers, timeout);
        // The first minute has the cold start, in which the limit is far too high.
        for bound in [5 * SECOND, 2 * SECOND] {
            let (share, times) = load(&server, GOOD, 20.0 * workers as f64, MINUTE).await;
            let p99 = times[times.len() * 99 / 100];
            assert!(share >= 0.45 && p99 < bound, "{workers}, {timeout:?}: {share}, {p99:?}");
        }
    }
}

#[test]
fn the_users_own_settings_hold_before_or_after_the_servers_defaults() {
    let limit_of =
        |builder: Builder| builder.http_server().build().unwrap().handle().snapshot().limit;
    assert_eq!(limit_of(limit().max_concurrency_limit(10)), 10);
    assert_eq!(limit_of(limit().initial_concurrency(4)), 4);
    assert_eq!(limit_of(limit().min_concurrency(500)), 500);
    assert_eq!(limit_of(limit().algorithm(Fixed::new(3))), 3);
    let layer = limit().http_server().algorithm(Fixed::new(1)).queue(0, HOUR).build().unwrap();
    assert_eq!(layer.handle().snapshot().limit, 1);
}

fn client_of(address: &ClientAddress, peer: &str, header: &str, lines: &[&[u8]]) -> String {
    let mut request = Request::builder().extension(SocketAddr::new(peer.parse().unwrap(), 1));
    for line in lines {
        request = request.header(header, HeaderValue::from_bytes(line).unwrap());
    }
    address.of(&request.body(()).unwrap()).to_string()
}

fn trusting(header: &str) -> ClientAddress {
    ClientAddress::new().trust_proxies(header, ["10.0.0.0/8", " fd00::1 "]).unwrap()
}

#[test]
fn a_client_is_its_peer_and_an_ipv6_one_is_its_network() {
    for (peer, expected) in [
        ("192.0.2.7", "192.0.2.7"),
        ("::ffff:192.0.2.7", "192.0.2.7"),
        ("2001:db8:0:1:aaaa::1", "2001:db8:0:1::/64"),
        ("2001:db8:0:1:bbbb::2", "2001:db8:0:1::/64"),
    ] {
        for address in [ClientAddress::new(), trusting("x-forwarded-for")] {
            assert_eq!(client_of(&address, peer, "x-forwarded-for", &[b"1.1.1.1"]), expected);
        }
    }
    assert_eq!(ClientAddress::new().of(&Request::new(())).to_string(), "unknown");
    let error = ClientAddress::new().trust_proxies("forwarded", ["proxy.internal"]).unwrap_err();
    assert!(error.to_string().contains("proxy.internal"));
}

#[test]
fn a_header_is_believed_as_far_as_trusted_proxies_wrote_it() {
    let cases: &[(&str, &[&[u8]], &str)] = &[
        ("X-Forwarded-For", &[b"1.1.1.1, 192.0.2.7, 10.9.9.9"], "192.0.2.7"),
        ("X-Forwarded-For", &[b"1.1.1.1", b"192.0.2.7:4711,,", b"fd00::1"], "192.0.2.7"),
        ("X-Forwarded-For", &[b"1.1.1.1, unknown, 10.9.9.9"], "10.9.9.9"),
        ("X-Forwarded-For", &[], "10.0.0.1"),
        ("x-real-ip", &[b"2001:db8::7"], "2001:db8::/64"),
        ("forwarded", &[b"for=1.1.1.1, proto=https;For=192.0.2.7"], "192.0.2.7"),
        ("forwarded", &[br#"for="[2001:db8::7]:4711";by=10.0.0.1"#], "2001:db8::/64"),
        ("forwarded", &[br#"for=192.0.2.7;host="a,for=1.1.1.1;b=""#], "192.0.2.7"),
        ("forwarded", &[br#"for=192.0.2.7;host="a,for=1.1.1.1;b=\"""#], "10.0.0.1"),
        ("forwarded", &[b"for=1.1.1.1, for=_hidden"], "10.0.0.1"),
    ];
    for (header, lines, expected) in cases {
        assert_eq!(client_of(&trusting(header), "::ffff:10.0.0.1", header, lines), *expected);
    }
    assert_eq!(
        client_of(&trusting("forwarded"), "10.0.0.1", "x-real-ip", &[b"1.1.1.1"]),
        "10.0.0.1"
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn random_forgeries_before_the_proxys_entry_gain_nothing(
        forged in prop::collection::vec(
            prop::sample::select(vec![&b"\""[..], b"\\", b",", b";", b"for=", b"1.1.1.1", b"10.0.0.2", b"\xff", b" "]),
            0..12,
        ),
    ) {
        for (header, appended) in [("forwarded", &b", for=192.0.2.7"[..]), ("x-forwarded-for", b", 192.0.2.7")] {
            let line = [&forged.concat(), appended].concat();
            prop_assert_eq!(client_of(&trusting(header), "10.0.0.1", header, &[&line]), "192.0.2.7");
        }
    }
}

async fn hello(_: &'static str) -> Result<Response<String>, BoxError> {
    Ok(Response::new("hello".into()))
}

#[tokio::test(start_paused = true)]
async fn rate_limit_headers_count_down_to_a_refusal_with_the_users_body() {
    let bucket =
        LeakyBucketLayer::builder().name("api").rate(3, MINUTE).key(|it: &&'static str| *it);
    let bucket = bucket.exempt(|it: &&'static str| *it == "health").build().unwrap();
    let refusals =
        RejectionResponseLayer::new().rate_limit_headers(&bucket).body(|it: &Rejected| {
            Response::builder()
                .header("x-why", it.reason().as_str())
                .body("sorry".to_owned())
                .unwrap()
        });
    let server =
        ServiceBuilder::new().layer(refusals).layer(bucket.clone()).service(service_fn(hello));
    let ask = async |key| server.clone().oneshot(key).await.unwrap();

    let first = ask("a").await;
    assert_eq!(first.headers()["ratelimit-policy"], r#""api";q=3;w=60"#);
    assert_eq!(
        (first.body().as_str(), first.headers()["ratelimit"].to_str().unwrap()),
        ("hello", r#""api";r=2;t=20"#)
    );
    (0..2).for_each(|_| _ = tokio::spawn(server.clone().oneshot("a")));
    sleep(5 * SECOND).await;
    let refused = ask("a").await;
    assert_eq!((refused.status().as_u16(), refused.body().as_str()), (429, "sorry"));
    let headers = ["ratelimit", "retry-after", "x-why"].map(|name| &refused.headers()[name]);
    assert_eq!(headers, [r#""api";r=0;t=15"#, "15", "queue_full"]);

    assert_eq!(ask("b").await.headers()["ratelimit"], r#""api";r=2;t=20"#);
    assert!(ask("health").await.headers().is_empty());
    bucket.handle().set_observe_only(true);
    assert!(ask("a").await.headers().is_empty());
}

#[tokio::test(start_paused = true)]
async fn rate_limit_headers_take_any_name_and_the_slowest_rate_in_whole_seconds() {
    let bucket =
        LeakyBucketLayer::builder().name("a\"\\\r\né").rate(1_000, SECOND).max_wait(ms(100));
    let bucket = bucket.and_rate(Rate::new(5, ms(100))).capacity(99).build().unwrap();
    let layers =
        ServiceBuilder::new().layer(RejectionResponseLayer::new().rate_limit_headers(&bucket));
    let response = layers.layer(bucket).service(service_fn(hello)).oneshot("").await.unwrap();
    assert_eq!(response.headers()["ratelimit-policy"], r#""a\"\\???";q=50;w=1"#);
    assert_eq!(response.headers()["ratelimit"], r#""a\"\\???";r=5;t=1"#);
}

#[tokio::test(start_paused = true)]
async fn a_route_that_starts_to_hang_for_long_does_not_use_up_the_limit() {
    for (per_second, least) in [(10.0, 1.0), (30.0, 0.99), (60.0, 0.99)] {
        let (server, _) = server(MANY, 30 * SECOND);
        let hang = async {
            sleep(20 * SECOND).await;
            load(&server, Route(HOUR, 201), per_second, 100 * SECOND).await
        };
        let (_, (share, _)) =
            tokio::join!(hang, load(&server, Route(ms(20), 200), 300.0, 2 * MINUTE));
        assert!(share >= least, "{share} beside {per_second} a second");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_on_which_everything_hangs_takes_no_more_than_a_few() {
    let (server, handle) = server(MANY, HOUR);
    load(&server, GOOD, 200.0, 20 * SECOND).await;
    let hung = load(&server, Route(HOUR, 200), 200.0, MINUTE);
    tokio::time::timeout(MINUTE, hung).await.unwrap_err();
    assert!(handle.snapshot().in_flight < 300, "{:?}", handle.snapshot());
}

#[tokio::test(start_paused = true)]
async fn a_route_with_a_short_timeout_of_its_own_is_not_taken_for_overload() {
    for own_timeout in [ms(50), ms(250)] {
        let (server, _) = server(MANY, HOUR);
        let give_up = async {
            for _ in 0..6_000 {
                tokio::spawn(tokio::time::timeout(
                    own_timeout,
                    server.clone().oneshot(Route(HOUR, 200)),
                ));
                sleep(ms(10)).await;
            }
        };
        let ((), (share, _)) =
            tokio::join!(give_up, load(&server, Route(ms(200), 200), 400.0, MINUTE));
        assert_eq!(share, 1.0, "{own_timeout:?}");
    }
}
