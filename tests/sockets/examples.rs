//! The examples that users copy, with a second tenant, a failing route and a cold start.

#![expect(clippy::duplicate_mod, reason = "each example has its own `mod support`")]

#[path = "../../examples/axum_server.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod axum_server;
#[path = "../../examples/gateway.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod gateway;
#[path = "../../examples/llm_client.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod llm_client;
#[path = "../../examples/smtp/main.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod smtp;

use std::{net::SocketAddr, sync::Arc};

use axum::{
    Router,
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
    routing,
};
use futures_util::future::join_all;
use tokio::{sync::Barrier, task::JoinSet};
use tower::ServiceExt;
use tower_sluice::warmup::{Plan, Stage, Status};

use crate::support::*;

async fn status(server: SocketAddr, path: &str, tenant: &str) -> u16 {
    let mut request = get(server, path);
    request.headers_mut().insert("x-tenant", tenant.parse().unwrap());
    client().request(request).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn no_route_of_the_server_holds_up_another() {
    // Neither of two requests is answered until both are inside.
    let both = Arc::new(Barrier::new(2));
    let routes = Router::new()
        .route("/slow", routing::get(async move || _ = both.wait().await))
        .route("/login", routing::get((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "30")])))
        .route("/buggy", routing::get(StatusCode::INTERNAL_SERVER_ERROR));
    let server = serve(axum_server::protect(routes).unwrap()).await;
    let two_slow = async || join_all([(); 2].map(|()| status(server, "/slow", ""))).await;

    assert_eq!(two_slow().await, [200, 200]);
    assert_eq!(status(server, "/login", "").await, 429);
    assert_eq!(two_slow().await, [200, 200]);
    for _ in 0..12 {
        assert_eq!(status(server, "/buggy", "").await, 500);
    }
    assert_eq!(two_slow().await, [200, 200]);
}

#[tokio::test]
async fn the_gateway_serves_a_quiet_tenant_and_an_interactive_call_beside_a_flood() {
    let upstream = Router::new()
        .route("/batch", routing::get("done"))
        .route("/chat", routing::get(StatusCode::INTERNAL_SERVER_ERROR));
    let upstream = format!("http://{}", serve(upstream).await).parse().unwrap();
    let server = serve(gateway::gateway(upstream, 5).unwrap()).await;

    let mut flood = JoinSet::new();
    for tenant in ["a", "b"].repeat(50) {
        flood.spawn(status(server, "/batch", tenant));
    }
    // A refusal shows that the queue is full.
    while flood.join_next().await.unwrap().unwrap() != 429 {}
    let others = [("/batch", "quiet"), ("/chat", "a"), ("/health", "a"), ("/other", "a")];
    let others = join_all(others.map(|(path, tenant)| status(server, path, tenant))).await;
    assert_eq!(others, [200, 500, 200, 404]);
}

#[tokio::test]
async fn in_the_llm_client_a_key_that_is_paused_or_failing_holds_up_no_other() {
    let (meter, (seen, mut arrivals)) = (Meter::default(), tokio::sync::mpsc::unbounded_channel());
    let counted = meter.clone();
    let api = async move |headers: HeaderMap| match headers["authorization"].to_str().unwrap() {
        "Bearer paused" => {
            seen.send(()).unwrap();
            (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "59")]).into_response()
        }
        "Bearer empty" => {
            let quota = [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "59")];
            (quota, counted.work().await, "{}").into_response()
        }
        "Bearer failing" => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        _ => r#"{"usage": {"total_tokens": 10}}"#.into_response(),
    };
    let url = format!("http://{}", serve(Router::new().route("/", routing::post(api))).await);
    let llm =
        llm_client::Llm::new(url, reqwest::Client::builder().no_proxy().build().unwrap()).unwrap();
    let spawn = |key: &'static str| {
        let llm = llm.clone();
        tokio::spawn(async move { llm.complete(key, "Hello").await })
    };

    let paused = spawn("paused");
    arrivals.recv().await;
    llm.complete("empty", "Hello").await.unwrap();
    let out_of_quota = spawn("empty");
    llm.complete("failing", "Hello").await.unwrap_err();
    assert!(
        join_all([(); 15].map(|()| llm.complete("good", "Hello"))).await.iter().all(Result::is_ok)
    );
    assert!(!paused.is_finished() && !out_of_quota.is_finished() && meter.total() == 1);
}

#[tokio::test]
async fn in_the_smtp_sender_a_provider_that_defers_rests_only_itself_and_the_admin_route_pauses() {
    let shared = smtp::Relay::start(None).await.unwrap();
    let new = [("new", smtp::Relay::start(Some("outlook.com")).await.unwrap().address)];
    let (plan, directory) =
        (Plan::new([Stage::percent(100.0)]).unwrap(), tempfile::tempdir().unwrap());
    let (cap, state) = (Stage::per_day(1_000_000_000), directory.path().join("state"));
    let (mailer, handle) = smtp::mailer(shared.address, &new, plan, cap, &state).await.unwrap();
    // Whether the new relay took it, or the error. A cold start sends some to shared.
    let send = async |domain| {
        let receipt = mailer.clone().oneshot(smtp::mail_to(domain, 2).unwrap()).await;
        receipt.map(|it| it.member.is_some()).map_err(|error| error.to_string())
    };
    let status = async |key| handle.peek(key).await.unwrap().map(|it| it.status);

    while status("microsoft").await != Some(Status::Unhealthy) {
        assert!(send("outlook.com").await.map_or_else(|error| error.contains("451"), |new| !new));
    }
    assert_eq!(send("outlook.com").await, Ok(false));
    while !send("GMail.com").await.unwrap() {}
    while !send("small.example").await.unwrap() {}
    for _ in 0..30 {
        assert!(send("typo.invalid").await.unwrap_err().contains("550"));
    }
    assert_ne!(status("other").await, Some(Status::Unhealthy));

    let url = format!("http://{}/warmup", serve(smtp::admin(handle.clone())).await);
    let admin = reqwest::Client::builder().no_proxy().build().unwrap();
    admin.post(format!("{url}/pause")).send().await.unwrap().error_for_status().unwrap();
    let shown = admin.get(url).send().await.unwrap().bytes().await.unwrap();
    let shown: serde_json::Value = serde_json::from_slice(&shown).unwrap();
    assert_eq!(
        (&shown["new to google"]["status"], send("gmail.com").await),
        (&"paused".into(), Ok(false))
    );
}
