//! Metrics as the Prometheus exporter renders them, and logs.

use tokio::time::sleep;
use tower::Layer;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, concurrency::Aimd, warmup::Stage};

use crate::{
    bucket::bucket,
    concurrency::fixed,
    support::*,
    warmup_routing::{Rig, eager, plan},
};

#[tokio::test(start_paused = true)]
async fn the_adaptive_limit_reports_to_a_recorder_that_is_installed_after_build() {
    let builder = AdaptiveConcurrencyLimitLayer::builder().algorithm(Aimd::default());
    let layer = builder.name("api").label("zone", "a").build().unwrap();
    layer.handle().set_bounds(1, 100).unwrap();
    let recorder = recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let value = |name| {
        metric(&recorder, &format!("adaptive_concurrency_{name}{{name=\"api\",zone=\"a\"}}"))
    };

    let tasks = spawn_all(&layer.layer(Backend::new(|call| (SECOND, call.request < 3))), 0..4);
    sleep(ms(1)).await;
    assert_eq!(
        [value("current_limit"), value("current_in_flight"), value("queue_depth")],
        [1.0, 1.0, 3.0]
    );
    answers(tasks).await;
    for (name, expected) in [
        ("current_limit", 3.0),
        ("current_in_flight", 0.0),
        ("queue_depth", 0.0),
        ("observed_rtt_count", 3.0),
        ("observed_rtt_sum", 3.0),
        ("in_flight_count", 8.0),
        ("averaged_rtt_sum", 2.0),
        ("past_rtt_mean_sum", 2.0),
        ("limit_sum", 2.0 + 3.0),
        ("reached_limit_sum", 2.0),
        ("back_pressure_count", 2.0),
        ("wait_seconds_sum", 1.0 + 2.0 + 2.0),
    ] {
        assert_eq!(value(name), expected, "{name}");
    }
    let growth = r#"adaptive_concurrency_limit_changes_total{name="api",zone="a",reason="growth"}"#;
    assert_eq!(metric(&recorder, growth), 2.0);
    assert!(recorder.handle().render().contains("# HELP adaptive_concurrency_limit "));
}

#[tokio::test(start_paused = true)]
async fn the_bucket_reports_depth_waits_releases_and_refusals() {
    let layer = bucket(10).capacity(3).build().unwrap();
    let recorder = recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let value = |name| metric(&recorder, &format!("leaky_bucket_{name}{{name=\"default\"}}"));

    let tasks = spawn_all(&layer.layer(Backend::instant()), 0..5);
    sleep(ms(1)).await;
    assert_eq!(value("queue_depth"), 2.0);
    answers(tasks).await;
    assert_eq!([value("queue_depth"), value("released_total")], [0.0, 3.0]);
    assert!((value("wait_seconds_sum") - 0.3).abs() < 1e-9);
    assert_eq!(
        metric(&recorder, r#"leaky_bucket_rejected_total{name="default",reason="queue_full"}"#),
        2.0
    );
}

#[tokio::test(start_paused = true)]
async fn the_router_reports_stage_cap_sent_probability_and_backends() {
    let rig = Rig::new(eager().plan(plan([Stage::per_hour(1), Stage::per_hour(5)]).start_at(1)));
    rig.handle.snapshot();
    let recorder = recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    rig.offer(8).await;
    for (series, expected) in [
        (r#"warmup_stage{name="default"}"#, 1.0),
        (r#"warmup_probability{name="default"}"#, 1.0),
        (r#"warmup_cap{name="default",window="3600s"}"#, 5.0),
        (r#"warmup_sent{name="default",window="3600s"}"#, 5.0),
        (r#"warmup_requests_total{name="default",backend="dedicated"}"#, 5.0),
        (r#"warmup_requests_total{name="default",backend="shared"}"#, 3.0),
    ] {
        assert_eq!(metric(&recorder, series), expected, "{series}");
    }
}

#[tokio::test(start_paused = true)]
async fn held_back_requests_are_warned_of_every_five_seconds() {
    let logs = Logs::capture();
    let client = fixed(1).build().unwrap().layer(Backend::taking(ms(10)));
    trickle(&client, 0, ms(10), 10 * SECOND).await;
    assert_eq!(logs.lines_with("held back").len(), 0);
    saturate(&client, 12 * SECOND).await;
    assert_eq!(logs.lines_with("held back").len(), 3);
}
