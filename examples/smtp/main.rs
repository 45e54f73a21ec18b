//! Warms up two new mail relays over real SMTP, with a plan for each mailbox provider, and an admin
//! route that shows and pauses.

mod relay;

use std::{collections::BTreeMap, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, routing};
use lettre::{
    AsyncSmtpTransport, AsyncTransport, Tokio1Executor,
    address::Envelope,
    transport::smtp::{self, response::Response},
};
use tokio::net::TcpListener;
use tower::{BoxError, Layer, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_sluice::{
    Outcome, WarmupRoutingLayer,
    warmup::{Handle, Member, MemberName, Plan, Snapshot, Stage, store::FileStore},
};

pub(crate) use self::relay::Relay;

/// One message. Its recipients should all be at one provider.
pub(crate) struct Mail {
    pub envelope: Envelope,
    pub text: Vec<u8>,
}

pub(crate) struct Receipt {
    pub reply: Response,
    /// The new relay that took it, or `None` for the shared one.
    pub member: Option<MemberName>,
}

pub(crate) type Mailer<E = BoxError> = BoxCloneSyncService<Mail, Receipt, E>;

fn connect(relay: SocketAddr) -> Mailer<smtp::Error> {
    // For a relay on another machine, use `AsyncSmtpTransport::relay`, which has TLS.
    let transport = AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(relay.ip().to_string());
    let transport = Arc::new(transport.port(relay.port()).build::<Tokio1Executor>());
    Mailer::new(service_fn(move |mail: Mail| {
        let transport = transport.clone();
        async move {
            let reply = transport.send_raw(&mail.envelope, &mail.text).await?;
            Ok(Receipt { reply, member: None })
        }
    }))
}

/// Reputation is kept by provider, not by domain. The many small domains share one warm-up.
fn provider(mail: &Mail) -> &'static str {
    let domain = mail.envelope.to().first().map_or("", |address| address.domain());
    match domain.to_ascii_lowercase().as_str() {
        "gmail.com" | "googlemail.com" => "google",
        "outlook.com" | "hotmail.com" | "live.com" => "microsoft",
        "yahoo.com" | "aol.com" => "yahoo",
        _ => "other",
    }
}

fn classify(result: &Result<Receipt, smtp::Error>) -> Outcome {
    match result.as_ref().map_err(|error| error.status().map(u16::from)) {
        Ok(_) => Outcome::Success,
        // The mailbox doesn't exist or is full, which says nothing about the relay.
        Err(Some(550..=553)) => Outcome::Ignore,
        // A deferral such as 421 or 451, a block such as 554, or no connection.
        Err(_) => Outcome::OVERLOAD,
    }
}

pub(crate) async fn mailer(
    shared: SocketAddr,
    new: &[(&str, SocketAddr)],
    plan: Plan,
    overall_cap: Stage,
    state: &Path,
) -> Result<(Mailer, Handle), BoxError> {
    let warmup = WarmupRoutingLayer::builder()
        .name("mail")
        .plan(plan)
        .store(FileStore::open(state)?)
        .cost(|mail: &Mail| mail.envelope.to().len() as u64)
        .key(provider)
        .overall_cap(overall_cap)
        .classifier(classify)
        .on_member(|member, result: &mut Result<Receipt, BoxError>| {
            result.iter_mut().for_each(|receipt| receipt.member = Some(member.clone()));
        })
        .pool(new.iter().map(|&(name, relay)| Member::new(name, connect(relay))))
        .build()?;
    warmup.handle().sync().await?;
    Ok((Mailer::new(warmup.layer(connect(shared))), warmup.handle()))
}

/// It asks for no credentials, so serve it only on loopback or behind your own.
pub(crate) fn admin(handle: Handle) -> Router {
    Router::new()
        .route("/warmup", routing::get(show))
        .route("/warmup/pause", routing::post(async |State(it): State<Handle>| it.pause()))
        .route("/warmup/resume", routing::post(async |State(it): State<Handle>| it.resume()))
        .with_state(handle)
}

/// Each relay's state at each provider.
async fn show(
    State(handle): State<Handle>,
) -> axum::response::Result<Json<BTreeMap<String, Snapshot>>> {
    let failed = |error| (axum::http::StatusCode::SERVICE_UNAVAILABLE, format!("{error}"));
    let mut warmups = BTreeMap::new();
    for name in handle.members() {
        let Some(member) = handle.member(&name) else { continue };
        for key in member.keys().await.map_err(failed)? {
            let snapshot = member.peek(&key).await.map_err(failed)?;
            warmups.extend(snapshot.map(|snapshot| (format!("{name} to {key}"), snapshot)));
        }
    }
    Ok(Json(warmups))
}

pub(crate) fn mail_to(domain: &str, recipients: usize) -> Result<Mail, BoxError> {
    let to = (0..recipients).map(|number| format!("reader{number}@{domain}").parse());
    let envelope = Envelope::new(Some("news@example.com".parse()?), to.collect::<Result<_, _>>()?)?;
    Ok(Mail { envelope, text: b"Subject: News\r\n\r\nHello.\r\n".into() })
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (shared, first) = (Relay::start(None).await?, Relay::start(None).await?);
    let second = Relay::start(Some("outlook.com")).await?;
    let directory = tempfile::tempdir()?;
    // Real plans count in hours and days, like `Plan::sparkpost()`.
    let window = Duration::from_secs(1);
    let plan = Plan::exponential(Stage::per(20, window), 1.5, 10)?.min_stage_length(window);
    let new = [("ip-1", first.address), ("ip-2", second.address)];
    let state = directory.path().join("warmup.state");
    let (mailer, handle) =
        mailer(shared.address, &new, plan, Stage::per(100, window), &state).await?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/warmup", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, admin(handle.clone())).into_future());

    let mut tally = BTreeMap::<String, usize>::new();
    let mut ticks = tokio::time::interval(Duration::from_millis(4));
    for number in 0..1_000 {
        ticks.tick().await;
        let mail = mail_to(["gmail.com", "outlook.com"][number % 2], 1 + number % 3)?;
        let outcome = match mailer.clone().oneshot(mail).await {
            Ok(Receipt { reply, member }) => {
                format!("{} from {}", reply.code(), member.as_deref().unwrap_or("shared"))
            }
            // The router sends each mail once. A real sender would queue this one again.
            Err(error) => error.to_string(),
        };
        *tally.entry(outcome).or_default() += 1;
    }
    tally.iter().for_each(|(outcome, mails)| println!("{mails:4} mails: {outcome}"));

    let client = reqwest::Client::builder().no_proxy().build()?;
    for pause in [false, true] {
        if pause {
            println!("POST /warmup/pause");
            client.post(format!("{url}/pause")).send().await?.error_for_status()?;
        }
        println!("GET /warmup");
        let body = client.get(&url).send().await?.bytes().await?;
        for (name, it) in serde_json::from_slice::<BTreeMap<String, serde_json::Value>>(&body)? {
            println!("  {name}: stage {}, {}", it["stage"], it["status"]);
        }
    }
    Ok(handle.shutdown().await?)
}
