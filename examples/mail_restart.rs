//! Sends mail through a warm-up, restarts, and carries on where it was.

use std::{path::Path, time::Duration};

use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Plan, Signal, Stage, store::FileStore},
};

struct Mail {
    provider: &'static str,
    recipients: u64,
    is_password_reset: bool,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    for run in ["first run", "after a restart"] {
        println!("{run}");
        send_mail(&directory.path().join("warmup.state")).await?;
    }
    Ok(())
}

async fn send_mail(state: &Path) -> Result<(), BoxError> {
    let relay = |_ip: &'static str| service_fn(async |_: Mail| Ok::<_, BoxError>(()));
    // Real plans count in hours and days, like `Plan::sparkpost()`.
    let window = Duration::from_secs(1);
    let warmup = WarmupRoutingLayer::builder()
        .name("new-ip")
        .plan(Plan::exponential(Stage::per(50, window), 1.5, 10)?.min_stage_length(window))
        .store(FileStore::open(state)?)
        .cost(|mail: &Mail| mail.recipients)
        .key(|mail: &Mail| mail.provider)
        .keep_shared(|mail: &Mail| mail.is_password_reset)
        .dedicated(relay("new"))
        .build()?;
    let handle = warmup.handle();
    handle.sync().await?;
    let mailer = ServiceBuilder::new().layer(warmup).service(relay("shared"));

    let mut ticks = tokio::time::interval(Duration::from_millis(2));
    for number in 0..1_250 {
        ticks.tick().await;
        let provider = if number % 50 == 0 { "small.example" } else { "big.example" };
        let mail =
            Mail { provider, recipients: 1 + number % 3, is_password_reset: number % 7 == 0 };
        mailer.clone().oneshot(mail).await?;
    }

    for provider in ["big.example", "small.example"] {
        let warmup = handle.for_key(provider).ok_or("no room for the key")?;
        warmup.report(Signal::Bounce, 1); // as a bounce webhook would
        let snapshot = warmup.snapshot();
        let (stage, window, status) = (snapshot.stage, snapshot.windows[0], snapshot.status);
        println!(
            "  {provider}: stage {stage}, {} of {} recipients, {status:?}",
            window.sent, window.cap.limit
        );
    }
    Ok(handle.shutdown().await?)
}
