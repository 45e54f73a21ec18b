//! Drives real axum servers on loopback through a hyper client, first bare and then through the
//! layers, and prints what the servers counted.
//!
//! `cargo run --release --example demo`. Add `-- --all-metrics` for all that the exporter has.

mod callers;
mod servers;

use std::time::Duration;

use http::Request;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::Instant;
use tower::{BoxError, Layer, ServiceExt};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, WarmupRoutingLayer,
    warmup::{Plan, Stage},
};

use self::{
    callers::{Body, CALLERS, HttpClient, client, drive},
    servers::{Behaviour, Server},
};

const SECOND: Duration = Duration::from_secs(1);
const RUN: Duration = Duration::from_secs(3);

/// The series that show best what each layer did.
const TELLING_SERIES: [&str; 12] = [
    r#"adaptive_concurrency_current_limit{name="small"}"#,
    r#"adaptive_concurrency_observed_rtt{name="small",quantile="0.5"}"#,
    r#"adaptive_concurrency_wait_seconds{name="small",quantile="0.5"}"#,
    r#"adaptive_concurrency_current_limit{name="swinging"}"#,
    r#"adaptive_concurrency_observed_rtt{name="swinging",quantile="0.5"}"#,
    r#"adaptive_concurrency_wait_seconds{name="swinging",quantile="0.5"}"#,
    r#"leaky_bucket_released_total{name="strict"}"#,
    r#"leaky_bucket_wait_seconds{name="strict",quantile="0.5"}"#,
    r#"leaky_bucket_pauses_total{name="strict"}"#,
    r#"warmup_stage{name="new-backend"}"#,
    r#"warmup_requests_total{name="new-backend",backend="dedicated"}"#,
    r#"warmup_requests_total{name="new-backend",backend="shared"}"#,
];

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let shows_all_metrics = match Vec::from_iter(std::env::args().skip(1)).as_slice() {
        [] => false,
        [flag] if flag == "--all-metrics" => true,
        _ => return Err("usage: demo [--all-metrics]".into()),
    };
    let exporter = PrometheusBuilder::new().install_recorder()?;
    let mut table = Vec::new();

    let small = Behaviour::Workers { workers: 4, service_time: Duration::from_millis(20) };
    let limit = AdaptiveConcurrencyLimitLayer::builder().name("small").http().build()?;
    table.push(run("4 workers, 20 ms", "bare", small, client()).await?);
    table.push(run("4 workers, 20 ms", "adaptive limit", small, limit.layer(client())).await?);

    let swinging = Behaviour::Swinging { middle: Duration::from_millis(10), period: RUN / 2 };
    let limit = AdaptiveConcurrencyLimitLayer::builder().name("swinging").http().build()?;
    table.push(run("swings, 5 to 20 ms", "bare", swinging, client()).await?);
    table.push(run("swings, 5 to 20 ms", "adaptive limit", swinging, limit.layer(client())).await?);

    let strict = Behaviour::RateLimit {
        per_second: 200.0,
        burst: 10.0,
        service_time: Duration::from_millis(5),
    };
    let bucket = LeakyBucketLayer::builder().name("strict").rate(195, SECOND).http().build()?;
    table.push(run("429 above 200/s", "bare", strict, client()).await?);
    table.push(run("429 above 200/s", "leaky bucket", strict, bucket.layer(client())).await?);

    let stages = warm_up().await?;

    if shows_all_metrics {
        println!(
            "\nOur metrics, from the Prometheus exporter:\n\n{}",
            exporter.render().trim_end()
        );
    } else {
        println!(
            "\nSome of our metrics, from the Prometheus exporter (--all-metrics shows all):\n"
        );
        print_telling_series(&exporter.render())?;
    }

    println!("\nWhat the servers counted, with {CALLERS} callers:\n");
    println!(
        "{:<18} {:<15} {:>10} {:>9} {:>9} {:>9}",
        "server", "client", "goodput/s", "p50 ms", "p99 ms", "refused"
    );
    println!("{}", table.join("\n"));
    println!("\n{:<12} {:>6} {:>10} {:>8}", "warm-up", "cap", "dedicated", "shared");
    println!("{}", stages.join("\n"));
    Ok(())
}

fn print_telling_series(rendered: &str) -> Result<(), BoxError> {
    for series in TELLING_SERIES {
        let value = rendered.lines().find_map(|line| line.strip_prefix(series));
        let value: f64 = value.ok_or_else(|| format!("{series} is missing"))?.trim().parse()?;
        println!("{series:<68} {:>8}", (value * 1e4).round() / 1e4);
    }
    Ok(())
}

/// One row of the table.
async fn run(
    name: &str,
    stack: &str,
    behaviour: Behaviour,
    client: impl HttpClient,
) -> Result<String, BoxError> {
    eprintln!("{name}: {stack} ...");
    let server = Server::start(behaviour).await?;
    drive(client, &server.uri, Duration::ZERO, Instant::now() + RUN).await?;
    let counts = server.counts();
    let goodput = counts.served.len() as f64 / RUN.as_secs_f64();
    let [p50, p99] = [0.5, 0.99].map(|share| counts.latency(share).as_secs_f64() * 1e3);
    Ok(format!(
        "{name:<18} {stack:<15} {goodput:>10.0} {p50:>9.1} {p99:>9.1} {:>9}",
        counts.refused
    ))
}

/// Sends to a new backend, first directly and then by a plan. One row for each stage.
async fn warm_up() -> Result<Vec<String>, BoxError> {
    const WINDOW: Duration = Duration::from_secs(2);
    const THINK_TIME: Duration = Duration::from_millis(50);
    let fast = Behaviour::Workers { workers: CALLERS, service_time: Duration::from_millis(1) };
    let row = |stage: &str, cap: &str, dedicated, shared| {
        format!("{stage:<12} {cap:>6} {dedicated:>10} {shared:>8}")
    };

    eprintln!("a new backend: bare ...");
    let cold = Server::start(fast).await?;
    drive(client(), &cold.uri, THINK_TIME, Instant::now() + WINDOW).await?;
    let mut rows = vec![row("bare", "-", cold.counts().served.len(), 0)];

    eprintln!("a new backend: warm-up routing ...");
    let (shared, dedicated) = (Server::start(fast).await?, Server::start(fast).await?);
    let plan = Plan::exponential(Stage::per(100, WINDOW), 2.0, 4)?.min_stage_length(WINDOW);
    let dedicated_uri = dedicated.uri.clone();
    let to_dedicated = client().map_request(move |mut request: Request<Body>| {
        *request.uri_mut() = dedicated_uri.clone();
        request
    });
    let builder = WarmupRoutingLayer::builder().name("new-backend").plan(plan).http();
    let warmup = builder.dedicated(to_dedicated).build()?;

    let start = Instant::now();
    let traffic = drive(warmup.layer(client()), &shared.uri, THINK_TIME, start + 5 * WINDOW);
    let watch = async {
        let mut snapshots = Vec::new();
        for window in 0..5 {
            tokio::time::sleep_until(start + WINDOW * window + WINDOW / 2).await;
            snapshots.push(warmup.handle().snapshot());
        }
        Ok(snapshots)
    };
    let ((), snapshots) = tokio::try_join!(traffic, watch)?;
    for (window, snapshot) in (0..).zip(snapshots) {
        let span = start + WINDOW * window..start + WINDOW * (window + 1);
        let (stage, cap) = match snapshot.windows.first() {
            Some(window) => (format!("stage {}", snapshot.stage), window.cap.limit.to_string()),
            None => ("finished".into(), "-".into()),
        };
        rows.push(row(
            &stage,
            &cap,
            dedicated.counts().arrived_in(&span),
            shared.counts().arrived_in(&span),
        ));
    }
    Ok(rows)
}
