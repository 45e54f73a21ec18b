//! Keeps the metrics page, the dashboard and the alerts true to what a recorder sees.

use std::{collections::BTreeSet, fs, process::Command, time::Duration};

use futures_util::FutureExt;
use metrics_util::debugging::DebuggingRecorder;
use serde_json::{Value, json};
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, WarmupRoutingLayer, concurrency::Fixed,
    warmup::Stage,
};
use tower_sluice_redis::Fleet;

const PREFIXES: [&str; 4] = ["adaptive_concurrency_", "leaky_bucket_", "warmup_", "sluice_redis_"];

/// The name, type, unit and labels of each row of the page's tables.
fn documented() -> BTreeSet<Vec<String>> {
    let page = fs::read_to_string("docs/metrics.md").unwrap().replace('`', "");
    let rows = page
        .lines()
        .map(|line| line.split('|').skip(1).take(4).map(|cell| cell.trim().to_owned()).collect());
    rows.filter(|row: &Vec<_>| row.first().is_some_and(|name| is_metric(name))).collect()
}

fn is_metric(word: &str) -> bool {
    PREFIXES.iter().any(|prefix| word.starts_with(prefix))
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_slice(&fs::read("monitoring/grafana.json").unwrap()).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|panel| panel["targets"].as_array());
    targets.flatten().map(|target| target["expr"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn the_metrics_page_lists_exactly_what_a_recorder_sees() -> Result<(), BoxError> {
    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    let backend = service_fn(async |()| Ok::<_, BoxError>(()));
    let client = ServiceBuilder::new()
        .layer(LeakyBucketLayer::builder().rate(1, Duration::from_secs(1)).build()?)
        .layer(AdaptiveConcurrencyLimitLayer::builder().build()?)
        .layer(WarmupRoutingLayer::builder().dedicated(backend).build()?)
        .service(backend);
    client.oneshot(()).await?;

    let keyed = WarmupRoutingLayer::builder().key(|(): &()| "a").overall_cap(Stage::per_day(9));
    keyed.dedicated(backend).build()?.layer(backend).oneshot(()).await?;

    // The metrics of exemptions, dry runs and classes appear when they are first needed.
    let hour = Duration::from_secs(3_600);
    let bucket = LeakyBucketLayer::builder().rate(1, hour).capacity(2).observe_only();
    let bucket = bucket.exempt(|it: &bool| *it).build()?;
    let limit = AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(1)).queue(1, hour);
    let limit = limit.observe_only().exempt(|it: &bool| *it).build()?;
    let client = bucket.clone().and(limit.clone()).layer(backend.map_request(drop::<bool>));
    client.clone().oneshot(true).await?;
    client.oneshot(false).await?;
    bucket.handle().set_observe_only(false);
    limit.handle().set_observe_only(false);
    let _held = (bucket.acquire().tenant("a").await?, limit.acquire().tenant("a").await?);
    assert!(bucket.acquire().tenant("a").into_future().now_or_never().is_none());
    assert!(limit.acquire().tenant("a").into_future().now_or_never().is_none());

    // A port of ours that refuses connections is enough to make a fleet's bucket report.
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let fleet = Fleet::builder(format!("redis://{}", socket.local_addr()?)).build()?;
    let source = fleet.bucket("api").fallback(1, Duration::from_secs(1));
    let bucket = LeakyBucketLayer::builder().rate(1, Duration::from_secs(1)).slot_source(source);
    ServiceBuilder::new().layer(bucket.build()?).service(backend).oneshot(()).await?;

    let seen = recorder.snapshotter().snapshot().into_vec().into_iter().map(
        |(key, unit, description, _)| {
            let labels: Vec<_> = key.key().labels().map(|label| label.key()).collect();
            assert!(description.is_some(), "{key:?}");
            let own = labels
                .strip_prefix(&["name"])
                .filter(|_| !key.key().name().starts_with("sluice_redis_"));
            let kind = format!("{:?}", key.kind()).to_lowercase();
            vec![
                key.key().name().into(),
                kind,
                unit.unwrap().as_str().into(),
                own.unwrap_or(&labels).join(", "),
            ]
        },
    );
    assert_eq!(seen.collect::<BTreeSet<_>>(), documented());
    Ok(())
}

#[test]
fn the_dashboard_the_alerts_and_the_troubleshooting_page_use_only_those_names() {
    let mut known = BTreeSet::new();
    for row in documented() {
        let suffixes = if row[1] == "histogram" { &["", "_sum", "_count"][..] } else { &[""] };
        known.extend(suffixes.iter().map(|suffix| format!("{}{suffix}", row[0])));
    }
    for path in ["monitoring/grafana.json", "monitoring/alerts.yml", "docs/troubleshooting.md"] {
        let text = fs::read_to_string(path).unwrap();
        let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        let used: BTreeSet<_> = words.filter(|word| is_metric(word)).map(String::from).collect();
        assert!(used.len() >= 5 && used.is_subset(&known), "{path}: {:?}", used.difference(&known));
    }
}

#[test]
#[ignore = "needs promtool; tests/run installs it"]
fn promtool_accepts_the_alerts_and_the_dashboards_queries() {
    let rule = |query: String| json!({ "record": "panel", "expr": query.replace("$__rate_interval", "5m") });
    let rules: Vec<_> = dashboard_queries().into_iter().map(rule).collect();
    let queries = tempfile::NamedTempFile::new().unwrap();
    fs::write(&queries, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string())
        .unwrap();

    let mut promtool = Command::new("promtool");
    let output = promtool
        .args(["check", "rules", "--lint=none", "monitoring/alerts.yml"])
        .arg(queries.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}
