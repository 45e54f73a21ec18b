//! The limiters as middleware for `reqwest-middleware`, beside `reqwest-retry`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, response::Redirect, routing};
use futures_util::future::join_all;
use http::StatusCode;
use reqwest::Request;
use reqwest_middleware::ClientBuilder;
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use tower_sluice::{LeakyBucketLayer, Outcome, RejectReason, Rejected, http::BodyHold};

use crate::support::{HOUR, Meter, Outcomes, fixed, refusing_port, serve};

fn client() -> ClientBuilder {
    ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap())
}

fn retry() -> RetryTransientMiddleware<ExponentialBackoff> {
    let pause = Duration::from_millis(1);
    let policy = ExponentialBackoff::builder().retry_bounds(pause, pause).build_with_max_retries(5);
    RetryTransientMiddleware::new_with_policy(policy)
}

#[tokio::test(flavor = "multi_thread")]
async fn one_with_limits_every_send_and_shares_the_limit_with_permits() {
    let meter = Meter::default();
    let url = format!("http://{}", serve(Router::new().route("/", meter.route())).await);
    let limit = fixed(3).http().build().unwrap();
    let (client, _permit) = (client().with(limit.clone()).build(), limit.acquire().await.unwrap());
    let responses = join_all((0..40).map(|_| tokio::spawn(client.get(&url).send()))).await;
    assert!(responses.into_iter().all(|it| it.unwrap().unwrap().status().is_success()));
    assert!(meter.total() == 40 && meter.peak() <= 2);
}

#[tokio::test]
async fn each_attempt_of_a_retry_is_judged_and_errors_are_looked_into() {
    let attempts = Arc::new(AtomicUsize::new(0));
    let flaky = async move || match attempts.fetch_add(1, SeqCst) {
        0 | 1 => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::OK,
    };
    let flaky = routing::get(move || {
        let flaky = flaky.clone();
        async move { flaky().await }
    });
    let endless = routing::get(async || Redirect::temporary("/loop"));
    let server = serve(Router::new().route("/", flaky).route("/loop", endless)).await;
    let (outcomes, (_socket, refusing)) = (Outcomes::default(), refusing_port());
    let client = client().with(retry()).with(outcomes.builder().http().build().unwrap()).build();

    client.get(format!("http://{server}")).send().await.unwrap();
    assert_eq!(outcomes.take(), [Outcome::OVERLOAD, Outcome::OVERLOAD, Outcome::Success].map(Some));
    client.get(format!("http://{server}/loop")).send().await.unwrap_err();
    assert_eq!(outcomes.take(), [Some(Outcome::Ignore)]);
    client.get(format!("http://{refusing}")).send().await.unwrap_err();
    assert_eq!(outcomes.take(), [Some(Outcome::OVERLOAD); 6]);
}

#[tokio::test]
async fn a_stack_reads_keys_and_holds_bodies_and_its_refusal_is_found_and_not_retried() {
    let server = serve(Router::new().route("/{tenant}", routing::get("body"))).await;
    let tenant = |request: &Request| request.url().path().to_owned();
    let per_tenant = LeakyBucketLayer::builder().rate(1, HOUR).capacity(1).key(tenant).http();
    let limit = fixed(5).http().hold(BodyHold::until_end()).build().unwrap();
    let stack = per_tenant.build().unwrap().and(limit.clone());
    for (client, path) in [(client(), "a"), (client().with(retry()), "b")] {
        let (client, url) = (client.with(stack.clone()).build(), format!("http://{server}/{path}"));
        let response = client.get(&url).send().await.unwrap();
        assert_eq!(limit.handle().snapshot().in_flight, 1);
        assert_eq!(response.text().await.unwrap(), "body");
        assert_eq!(limit.handle().snapshot().in_flight, 0);

        let error = client.get(&url).send().await.unwrap_err();
        assert_eq!(Rejected::find(&error).unwrap().reason(), RejectReason::QueueFull);
        assert!(!error.to_string().contains("retries"), "{error}");
    }
}

#[tokio::test]
async fn a_status_that_is_wrapped_in_a_middleware_error_counts_as_with_plain_reqwest() {
    let server =
        serve(Router::new().route("/busy", routing::get(StatusCode::SERVICE_UNAVAILABLE))).await;
    let outcomes = Outcomes::default();
    let (limit, client) = (outcomes.builder().http().build().unwrap(), client().build());
    for path in ["missing", "busy"] {
        let call = async {
            let response = client.get(format!("http://{server}/{path}")).send().await?;
            Ok::<_, reqwest_middleware::Error>(response.error_for_status()?)
        };
        limit.acquire().run(call).await.unwrap().unwrap_err();
    }
    assert_eq!(outcomes.take(), [Outcome::Ignore, Outcome::OVERLOAD].map(Some));
}
