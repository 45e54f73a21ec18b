//! The layers over reqwest's client.

use std::{net::SocketAddr, time::Duration};

use axum::{Router, extract::Path, routing};
use futures_util::future::join_all;
use http::StatusCode;
use reqwest::{Client, Method, Request};
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_sluice::{LeakyBucketLayer, Outcome, RejectReason, Rejected, http::BodyHold};

use crate::support::{HOUR, Meter, Outcomes, fixed, raw_server, refusing_port, serve};

fn client() -> Client {
    Client::builder().no_proxy().build().unwrap()
}

fn get(address: SocketAddr, path: &str) -> Request {
    Request::new(Method::GET, format!("http://{address}{path}").parse().unwrap())
}

async fn statuses() -> SocketAddr {
    let status = async |Path(code): Path<u16>| {
        (StatusCode::from_u16(code).unwrap(), [("retry-after", "31536000")], "body")
    };
    serve(
        Router::new()
            .route("/{code}", routing::get(status))
            .route("/hang", routing::get(std::future::pending::<()>)),
    )
    .await
}

#[tokio::test]
async fn its_responses_and_errors_are_classified() {
    let (server, outcomes, (_socket, refusing)) =
        (statuses().await, Outcomes::default(), refusing_port());
    let limited = outcomes.builder().http().build().unwrap().layer(client());
    let mut impatient = get(server, "/hang");
    *impatient.timeout_mut() = Some(Duration::from_millis(20));
    for (what, request, expected) in [
        ("200", get(server, "/200"), Outcome::Success),
        ("404", get(server, "/404"), Outcome::Ignore),
        ("429", get(server, "/429"), Outcome::Overload { retry_after: Some(8_760 * HOUR) }),
        ("timeout", impatient, Outcome::OVERLOAD),
        ("refused", get(refusing, "/"), Outcome::OVERLOAD),
        ("closed", get(raw_server(b"", false).await, "/"), Outcome::OVERLOAD),
        ("not HTTP", get(raw_server(b"SSH-2.0\r\n\r\n", false).await, "/"), Outcome::Ignore),
    ] {
        let _: Result<_, reqwest::Error> = limited.clone().oneshot(request).await;
        assert_eq!(outcomes.take(), [Some(expected)], "{what}");
    }
}

#[tokio::test]
async fn a_held_response_keeps_its_slot_its_url_and_its_length() {
    let (server, layer) =
        (statuses().await, fixed(1).http().hold(BodyHold::until_end()).build().unwrap());
    let response = layer.layer(client()).oneshot(get(server, "/200")).await.unwrap();
    assert_eq!((response.url().path(), response.content_length()), ("/200", Some(4)));
    assert_eq!(layer.handle().snapshot().in_flight, 1);
    assert_eq!(response.text().await.unwrap(), "body");
    assert_eq!(layer.handle().snapshot().in_flight, 0);
}

#[tokio::test]
async fn a_retry_after_of_a_year_pauses_that_hosts_bucket_for_the_cap() {
    let (angry, calm) = (statuses().await, statuses().await);
    let bucket =
        LeakyBucketLayer::builder().rate(100, Duration::from_secs(1)).http().max_pause(HOUR);
    let bucket =
        bucket.key(|request: &Request| request.url().authority().to_owned()).build().unwrap();
    let limited = bucket.layer(client());
    limited.clone().oneshot(get(angry, "/503")).await.unwrap();
    assert!((HOUR / 2..=HOUR).contains(&bucket.handle().snapshot_for(angry).unwrap().paused_for));

    let error = limited.clone().oneshot(get(angry, "/200")).await.unwrap_err();
    assert_eq!(Rejected::find(&*error).unwrap().reason(), RejectReason::WaitTooLong);
    limited.oneshot(get(calm, "/200")).await.unwrap();
}

#[tokio::test]
async fn a_vector_block_limits_a_real_client() {
    let meter = Meter::default();
    let server = serve(Router::new().route("/", meter.route())).await;
    let config: tower_sluice::config::VectorRequestConfig =
        toml::from_str("concurrency = 2\nrate_limit_num = 2000").unwrap();
    let layer = config.build("sink", tower_sluice::http::HttpClassifier::default()).unwrap();
    let limited = ServiceBuilder::new().layer(layer).service(client());
    let responses = join_all((0..40).map(|_| limited.clone().oneshot(get(server, "/")))).await;
    assert!(responses.iter().all(Result::is_ok) && meter.total() == 40 && meter.peak() <= 2);
}
