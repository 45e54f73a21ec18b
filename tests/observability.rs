//! Keeps the metrics page, the dashboard and the alerts true to what a recorder sees.

#[path = "../examples/demo/callers.rs"]
mod callers;
#[path = "observability/prometheus.rs"]
mod prometheus;
#[path = "../examples/demo/servers.rs"]
#[allow(dead_code, reason = "the demo uses the rest")]
mod servers;
#[path = "observability/traffic.rs"]
mod traffic;

use std::{collections::BTreeSet, fs, process::Command, time::Duration};

use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_exporter_prometheus_018::PrometheusBuilder as PrometheusBuilder024;
use metrics_util::{MetricKindMask, debugging::DebuggingRecorder};
use serde_json::{Value, json};
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, WarmupRoutingLayer, concurrency::Fixed,
    warmup::Stage,
};
use tower_sluice_redis::Fleet;

use self::prometheus::Prometheus;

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

fn dashboard() -> Value {
    serde_json::from_slice(&fs::read("monitoring/grafana.json").unwrap()).unwrap()
}

/// Each panel's queries as Grafana would send them, with their legends.
fn dashboard_queries() -> Vec<(String, String)> {
    let dashboard = dashboard();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|panel| panel["targets"].as_array()).flatten();
    let read = |target: &Value| {
        let query = target["expr"].as_str().unwrap();
        let query = query.replace("$__rate_interval", "1m").replace("$name", ".*");
        (query, target["legendFormat"].as_str().unwrap().to_owned())
    };
    targets.map(read).collect()
}

/// Makes the layers register every metric that they have.
async fn register_every_metric() -> Result<(), BoxError> {
    let backend = service_fn(async |()| Ok::<_, BoxError>(()));
    let client = ServiceBuilder::new()
        .layer(LeakyBucketLayer::builder().rate(1, Duration::from_secs(1)).build()?)
        .layer(AdaptiveConcurrencyLimitLayer::builder().build()?)
        .layer(WarmupRoutingLayer::builder().dedicated(backend).build()?)
        .service(backend);
    client.oneshot(()).await?;

    let keyed = WarmupRoutingLayer::builder().key(|(): &()| "a").overall_cap(Stage::per_day(9));
    keyed.dedicated(backend).build()?.layer(backend).oneshot(()).await?;

    // The metrics of exemptions, `observe_only` and classes appear when they are first needed.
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
    Ok(())
}

#[tokio::test]
async fn the_metrics_page_lists_exactly_what_a_recorder_sees() -> Result<(), BoxError> {
    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    register_every_metric().await?;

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

/// An exporter's lines, less the quantiles, which depend on the version of its sketch.
fn exported_lines(rendered: &str) -> BTreeSet<&str> {
    rendered.lines().filter(|line| !line.contains("quantile=")).collect()
}

fn exported_names(rendered: &str) -> BTreeSet<String> {
    let name = |line: &str| Some(line.strip_prefix("# TYPE ")?.split_once(' ')?.0.to_owned());
    rendered.lines().filter_map(name).collect()
}

fn documented_names() -> BTreeSet<String> {
    documented().into_iter().map(|row| row[0].clone()).collect()
}

#[tokio::test]
async fn an_exporter_on_metrics_024_sees_every_metric_by_itself() -> Result<(), BoxError> {
    let recorder = PrometheusBuilder024::new().build_recorder();
    let _local = metrics_024::set_default_local_recorder(&recorder);
    register_every_metric().await?;

    let rendered = recorder.handle().render();
    assert_eq!(exported_names(&rendered), documented_names());
    assert!(rendered.contains("adaptive_concurrency_exempt_total{name=\"default\"} 1\n"));
    Ok(())
}

#[tokio::test]
async fn exporters_on_both_versions_see_the_same_labels_units_and_values() -> Result<(), BoxError> {
    // The recommended naming makes the units visible.
    let new = PrometheusBuilder::new().with_recommended_naming(true).build_recorder();
    let old = PrometheusBuilder024::new().with_recommended_naming(true).build_recorder();
    let _local =
        (metrics::set_default_local_recorder(&new), metrics_024::set_default_local_recorder(&old));
    register_every_metric().await?;

    let (new, old) = (new.handle().render(), old.handle().render());
    assert_eq!(exported_lines(&old), exported_lines(&new));

    // The metrics page says that the recommended naming changes these, and no others.
    assert_eq!(
        Vec::from_iter(exported_names(&new).difference(&documented_names())),
        [
            "adaptive_concurrency_averaged_rtt_seconds",
            "adaptive_concurrency_observed_rtt_seconds",
            "adaptive_concurrency_past_rtt_mean_seconds",
            "leaky_bucket_quota_left_ratio",
        ]
    );
    Ok(())
}

/// If this fails, the exporter has changed, and the metrics page can drop its warning.
#[tokio::test]
async fn a_series_that_the_exporter_drops_as_idle_does_not_return() -> Result<(), BoxError> {
    let timeout = Duration::from_millis(1);
    let recorder =
        PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(timeout)).build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let is_exported = || recorder.handle().render().contains("adaptive_concurrency_released_total");
    let limit = AdaptiveConcurrencyLimitLayer::builder().build()?;

    drop(limit.acquire().await?);
    assert!(is_exported());
    tokio::time::sleep(20 * timeout).await;
    assert!(!is_exported());
    drop(limit.acquire().await?);
    assert!(!is_exported());
    Ok(())
}

#[test]
fn the_dashboard_shows_every_metric_that_no_other_one_repeats() {
    let queries = dashboard_queries();
    let is_shown = |name: &String| {
        let uses =
            [format!("{name}{{"), format!("{name}_sum{{"), format!("({name})"), format!("{name}[")];
        queries.iter().any(|(query, _)| uses.iter().any(|it| query.contains(it)))
    };
    assert_eq!(
        Vec::from_iter(documented_names().into_iter().filter(|name| !is_shown(name))),
        [
            "adaptive_concurrency_averaged_rtt",
            "adaptive_concurrency_in_flight",
            "adaptive_concurrency_limit",
        ]
    );
}

#[test]
fn the_dashboard_the_alerts_and_the_troubleshooting_page_use_only_those_names() {
    let mut known = BTreeSet::new();
    for row in documented() {
        let suffixes = if row[1] == "histogram" { &["", "_sum", "_count"][..] } else { &[""] };
        let recommended_unit = match row[2].as_str() {
            "seconds" if !row[0].ends_with("_seconds") => "_seconds",
            "percent" => "_ratio",
            _ => "",
        };
        for unit in ["", recommended_unit] {
            known.extend(suffixes.iter().map(|suffix| format!("{}{unit}{suffix}", row[0])));
        }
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
    let rule = |(query, _legend)| json!({ "record": "panel", "expr": query });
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

/// The traffic leaves these at zero. Every other query must rise above it.
const STAYS_AT_ZERO: [&str; 3] = [
    "adaptive_concurrency_spacing_seconds",
    "adaptive_concurrency_observe_only_wait_seconds",
    "sluice_redis_bucket_up",
];

/// Each is true, and so returns data, once the traffic has been scraped.
const COUNTS: [&str; 7] = [
    r#"sum(warmup_requests_total{name="pool"}) == 100"#,
    r#"count(warmup_stage{name="pool", sluice_member=~"ip-1|ip-2"}) == 2"#,
    r#"sum(warmup_requests_total{name="keyed"}) == 100"#,
    r#"warmup_overall_cap{name="keyed"} == 9"#,
    r#"warmup_overall_sent == on (name, sluice_member) warmup_requests_total{backend="dedicated"}"#,
    r#"count(leaky_bucket_class_released_total{name="crowded"} > 0) == 2"#,
    r#"count(warmup_rolled_back == 1) == 1"#,
];

/// Whether `series` would draw a line, with every label that its `legend` names.
fn draws_a_line(query: &str, legend: &str, series: &[Value]) -> bool {
    let may_be_zero = STAYS_AT_ZERO.iter().any(|name| query.contains(name));
    let mut values = series.iter().filter_map(|it| it["value"][1].as_str()?.parse::<f64>().ok());
    let mut labels = legend.split("{{").filter_map(|rest| Some(rest.split_once("}}")?.0));
    values.any(|value| value.is_finite() && (value > 0.0 || may_be_zero))
        && labels.all(|label| series.iter().any(|it| it["metric"][label].is_string()))
}

/// Waits until each query has had data and each alert has been active, and fails with the rest.
async fn expect_data(prometheus: &Prometheus) -> Result<(), BoxError> {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(25);
    let mut queries = dashboard_queries();
    queries.extend(COUNTS.map(|query| (query.to_owned(), String::new())));
    let rules = fs::read_to_string("monitoring/alerts.yml")?;
    let mut alerts: BTreeSet<_> =
        rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!alerts.is_empty());

    while !queries.is_empty() || !alerts.is_empty() {
        if tokio::time::Instant::now() > deadline {
            let log = prometheus.log();
            panic!("no data for {queries:#?}\nnever active: {alerts:?}\n{log}");
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
        if !prometheus.has_scraped().await {
            continue;
        }
        for (query, legend) in std::mem::take(&mut queries) {
            if !draws_a_line(&query, &legend, &prometheus.query(&query).await?) {
                queries.push((query, legend));
            }
        }
        for alert in prometheus.get("alerts", &[]).await?["alerts"].as_array().unwrap() {
            let summary = alert["annotations"]["summary"].as_str().unwrap();
            assert!(summary.contains(alert["labels"]["name"].as_str().unwrap()), "{alert}");
            alerts.remove(alert["labels"]["alertname"].as_str().unwrap());
        }
    }

    let variable = dashboard()["templating"]["list"][1]["query"].as_str().unwrap().to_owned();
    let selector = variable.strip_prefix("label_values(").unwrap().strip_suffix(", name)").unwrap();
    let names = prometheus.get("label/name/values", &[("match[]", selector)]).await?;
    for name in ["small", "strict", "new-backend"] {
        assert!(names.as_array().unwrap().contains(&name.into()), "{names}");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs prometheus; tests/run installs it"]
async fn every_panel_and_alert_has_data_in_a_real_prometheus() -> Result<(), BoxError> {
    // The runtime has one thread, so its tasks all report to these. They differ in all that the
    // queries must not depend on: the version, the naming, and summaries or buckets.
    let plain = PrometheusBuilder::new().build_recorder();
    let renamed = PrometheusBuilder024::new().with_recommended_naming(true);
    let renamed = renamed.set_buckets(&[0.01, 0.1, 1.0])?.build_recorder();
    let _local = (
        metrics::set_default_local_recorder(&plain),
        metrics_024::set_default_local_recorder(&renamed),
    );
    let handles = (plain.handle(), renamed.handle());
    let first = Prometheus::scraping(move || handles.0.render()).await?;
    let second = Prometheus::scraping(move || handles.1.render()).await?;

    let checks = futures_util::future::try_join(expect_data(&first), expect_data(&second));
    tokio::select! {
        checked = checks => checked.map(drop),
        ended = traffic::run() => panic!("the traffic ended: {ended:?}"),
    }
}
