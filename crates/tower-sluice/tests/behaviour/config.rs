//! Settings from TOML, YAML and JSON.

use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tower::Layer;
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, DefaultClassifier, LeakyBucketLayer, WarmupRoutingLayer,
    config::{
        AdaptiveConcurrencyLimitConfig, LeakyBucketConfig, VectorRequestConfig, WarmupRoutingConfig,
    },
    leaky_bucket::Rate,
    warmup::{Advance, Controller, Ending, Gains, Health, Plan, Stage, Windows},
};

use crate::support::*;

/// Reads the same settings, given as TOML, from all three formats.
fn read_each<T: DeserializeOwned>(text: &str) -> [Result<T, String>; 3] {
    let value: serde_json::Value = toml::from_str(text).unwrap();
    [
        toml::from_str(text).map_err(|error: toml::de::Error| error.message().to_owned()),
        serde_yaml_ng::from_str(&serde_yaml_ng::to_string(&value).unwrap())
            .map_err(|error| error.to_string()),
        serde_json::from_str(&value.to_string()).map_err(|error| error.to_string()),
    ]
}

#[track_caller]
fn read<T: DeserializeOwned + PartialEq + std::fmt::Debug>(text: &str) -> T {
    let [toml, yaml, json] = read_each(text);
    assert!(toml == yaml && yaml == json, "{toml:?} {yaml:?} {json:?}");
    toml.unwrap()
}

#[track_caller]
fn assert_refused<T: DeserializeOwned + std::fmt::Debug>(text: &str, parts: &[&str]) {
    for message in read_each::<T>(text).map(Result::unwrap_err) {
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn values_are_read_as_people_type_them() {
    for (text, quota, period) in [
        ("100/s", 100, SECOND),
        (" 100 / S ", 100, SECOND),
        ("1_000/min", 1_000, MINUTE),
        ("5 per Minute", 5, MINUTE),
        ("1/250ms", 1, ms(250)),
        ("0.5/s", 5, 10 * SECOND),
        ("1e3/hour", 1_000, HOUR),
        ("3/day", 3, DAY),
    ] {
        assert_eq!(
            read::<LeakyBucketConfig>(&format!("rate = '{text}'")).rate,
            Some(Rate::new(quota, period))
        );
    }
    for (text, expected) in
        [("'250ms'", ms(250)), ("' 1.5 S'", ms(1_500)), ("'1h 30m'", 90 * MINUTE), ("0", ms(0))]
    {
        assert_eq!(
            read::<LeakyBucketConfig>(&format!("Max-Wait = {text}")).max_wait,
            Some(expected)
        );
    }
    for text in ["20", "'20'", "' 20 '", "20.0"] {
        assert_eq!(read::<LeakyBucketConfig>(&format!("capacity = {text}")).capacity, Some(20));
    }
    assert_eq!(
        serde_yaml_ng::from_str::<LeakyBucketConfig>("capacity:\n").unwrap(),
        LeakyBucketConfig::default()
    );
}

#[test]
fn an_unknown_key_or_a_bad_value_is_an_error_that_names_it() {
    assert_refused::<LeakyBucketConfig>("capcity = 5", &["capcity", "`capacity`"]);
    assert_refused::<LeakyBucketConfig>("max_wait = 5", &["`max_wait`", "with a unit"]);
    assert_refused::<LeakyBucketConfig>(
        "max_wait = '1s'\nMAX_WAIT = '2s'",
        &["`max_wait` is set twice"],
    );
    for bad in ["-1", "2.5", "'1,000'", "[1]", "true"] {
        assert_refused::<LeakyBucketConfig>(
            &format!("capacity = {bad}"),
            &["`capacity`", "whole number"],
        );
    }
    for bad in ["100", "'0/s'", "'-1/s'", "'1e12/s'", "'5/0s'", "'nan/s'", "'10/parsec'"] {
        assert_refused::<LeakyBucketConfig>(&format!("rate = {bad}"), &["`rate`", "100/s"]);
    }
    assert_refused::<AdaptiveConcurrencyLimitConfig>(
        "algorithm = 'bbr'",
        &["`algorithm`", "auto, aimd or fixed"],
    );
    assert_refused::<WarmupRoutingConfig>("[health]\nrst = '1s'", &["rst", "`rest`"]);
    assert_refused::<Plan>("stages = [{ per_hour = 0 }]", &["stages[0].limit"]);
    assert_refused::<Plan>("preset = 'mailtrap'\nstages = ['5/h']", &["only one of"]);
    assert_refused::<Plan>("preset = 'mailtrap'\nstart_at = 21", &["start_at", "0 to 20"]);
    assert_refused::<VectorRequestConfig>("concurrency = 0", &["`concurrency`", "adaptive, none"]);
    assert_refused::<VectorRequestConfig>("timeout = 5", &["timeout", "`timeout_secs`"]);
    assert_refused::<VectorRequestConfig>(
        "adaptive_concurrency.alpha = 1",
        &["alpha", "`ewma_alpha`"],
    );
}

#[test]
fn a_duration_too_long_to_hold_is_an_error() {
    for text in [
        "18446744073709551615s 1000000000ns",
        "18446744073709551615s500ms500ms",
        "0.5s 18446744073709551615.5s",
        "307445734561825860m 15s 1000ms",
    ] {
        assert_refused::<LeakyBucketConfig>(&format!("max_wait = '{text}'"), &["`max_wait`"]);
        assert_refused::<LeakyBucketConfig>(&format!("rate = '1/{text}'"), &["`rate`"]);
        assert_refused::<VectorRequestConfig>(&format!("timeout_secs = '{text}'"), &["seconds"]);
    }
    for (text, expected) in [
        ("18446744073709551615s 999999999ns", Duration::MAX),
        ("1 min1.5s 500 ms", 62 * SECOND),
        ("500\u{b5}s500us", ms(1)),
    ] {
        let config: LeakyBucketConfig = read(&format!("max_wait = '{text}'"));
        assert_eq!(config.max_wait, Some(expected));
    }
}

/// `count` items with commas between them. Each `#` in `item` is its number, from 1.
fn repeated(item: &str, count: usize) -> String {
    let items: Vec<_> = (1..=count).map(|index| item.replace('#', &index.to_string())).collect();
    items.join(", ")
}

#[test]
fn lists_and_tables_load_up_to_their_limits_and_no_further() {
    #[track_caller]
    fn check<T: DeserializeOwned + PartialEq + std::fmt::Debug>(
        (key, max): (&str, usize),
        template: &str,
        item: &str,
    ) {
        read::<T>(&template.replace('@', &repeated(item, max)));
        let text = template.replace('@', &repeated(item, max + 1));
        assert_refused::<T>(&text, &[key, &format!("at most {max}")]);
    }
    check::<LeakyBucketConfig>(("`labels`", 100), "labels = { @ }", "a# = 'b'");
    check::<LeakyBucketConfig>(("`rates`", 32), "rates = [@]", "'5/#s'");
    check::<LeakyBucketConfig>(("`host`", 32), "key_rates.host = [@]", "'5/#s'");
    check::<Plan>(("`stages`", 10_000), "stages = [@]", "'#/h'");
    let exponential = "exponential = { first = { caps = [@] }, factor = 1, stages = 10 }";
    check::<Plan>(("`caps`", 32), exponential, "'5/#s'");

    let retries = repeated("retry_# = 1", 101).replace(',', "\n");
    assert_refused::<VectorRequestConfig>(&retries, &["at most 100"]);
    let keys = format!("key_rates = {{ {} }}", repeated("host# = '5/s'", 1_000));
    assert_eq!(read::<LeakyBucketConfig>(&keys).key_rates.unwrap().len(), 1_000);
}

#[test]
fn an_error_repeats_only_the_start_of_a_long_text() {
    for length in [1_000, 100_000] {
        let long = "\u{e9}".repeat(length);
        for template in ["max_wait = '@'", "'@' = 1", "tenant_weights.'@' = 'x'", "labels = '@'"] {
            // serde_yaml_ng starts its message with the path of keys, so it is left out.
            let [toml, _, json] = read_each::<LeakyBucketConfig>(&template.replace('@', &long));
            for message in [toml.unwrap_err(), json.unwrap_err()] {
                assert!(message.len() < 600 && message.contains("\u{e9}..."), "{template}");
            }
        }
    }
    let name = |bytes| format!("name = '{}'", "n".repeat(bytes));
    assert_eq!(read::<LeakyBucketConfig>(&name(4_096)).name.unwrap().len(), 4_096);
    assert_refused::<LeakyBucketConfig>(&name(4_097), &["`name`", "4097 bytes", "at most 4096"]);
}

#[test]
fn settings_that_contradict_each_other_or_the_mode_are_errors() {
    let limit = |text| {
        AdaptiveConcurrencyLimitLayer::builder()
            .config(&read(text))
            .and_then(|it| it.build())
            .unwrap_err()
    };
    assert_eq!(limit("algorithm = 'auto'\newma_alpha = 0.5").setting(), "ewma_alpha");
    assert_eq!(limit("algorithm = 'fixed'").setting(), "concurrency");
    assert_eq!(limit("capacity = 5").setting(), "capacity");
    assert_eq!(limit("decrease_ratio = 2").setting(), "decrease_ratio");
    let bucket =
        LeakyBucketLayer::builder().backpressure().config(&read("rate = '1/s'\ncapacity = 5"));
    assert_eq!(bucket.unwrap().build().unwrap_err().setting(), "capacity");
}

#[tokio::test(start_paused = true)]
async fn a_config_that_sets_one_field_leaves_the_others_at_their_defaults() {
    let builder = AdaptiveConcurrencyLimitLayer::builder();
    let layer = builder.config(&read("decrease_ratio = 0.5")).unwrap().build().unwrap();
    assert_eq!(layer.handle().snapshot().limit, 1);
    saturate(&layer.layer(Backend::taking(ms(10))), 3 * SECOND).await;
    assert_eq!(layer.handle().snapshot().limit, 200);

    let builder = LeakyBucketLayer::builder().rate(5, SECOND);
    let snapshot =
        builder.config(&read("capacity = 20")).unwrap().build().unwrap().handle().snapshot();
    assert_eq!((snapshot.rates, snapshot.max_wait), (vec![Rate::new(5, SECOND)], Some(4 * SECOND)));

    let config: WarmupRoutingConfig = read("health.rest = '1m'\nclassic.bias = 1");
    assert_eq!(config.health, Some(Health::default().rest(MINUTE)));
    assert_eq!(
        config.classic,
        Some(Controller::classic(Gains::new(0.42, 0.000_001, 1.2, 1.0), ms(50)))
    );
    let layer =
        WarmupRoutingLayer::builder().config(&config).unwrap().dedicated(()).build().unwrap();
    assert_eq!(layer.handle().snapshot().stage_count, 14);
}

#[test]
fn rollouts_load() {
    assert_eq!(read::<WarmupRoutingConfig>("plan = 'one-hour'").plan, Some(Plan::one_hour()));
    let config: WarmupRoutingConfig = read(
        "overall_cap = { per_day = 900 }
         plan = { stages = ['0.5%', '5 %', { percent = 25, per_hour = 70 }], min_successes = 7 }
         [health]
         judge_against_shared = true
         max_failure_ratio = 3
         max_latency_ratio = 1.5
         roll_back_after = 2
         watch_after_end = true",
    );
    let stages = [Stage::percent(0.5), Stage::percent(5.0), Stage::percent(25.0).and_per_hour(70)];
    assert_eq!(config.plan, Some(Plan::new(stages).unwrap().min_successes(7)));
    let health = Health::default().judge_against_shared().max_failure_ratio(3.0);
    assert_eq!(
        config.health,
        Some(health.max_latency_ratio(1.5).roll_back_after(2).watch_after_end())
    );
    let builder = WarmupRoutingLayer::builder().config(&config).unwrap().key(|key: &u64| *key);
    assert_eq!(
        builder.dedicated(()).build().unwrap().handle().snapshot().overall[0].remaining,
        900
    );
    assert_refused::<Plan>("stages = ['150%']", &["stages[0].percent", "at most 100"]);
    assert_refused::<Plan>("stages = [5]", &["a percentage such as 5%"]);
}

#[test]
fn shares_may_be_percentages_and_ratios_infinite() {
    let plan = Plan::new([Stage::percent(2.5)]).unwrap();
    assert_eq!(read::<Plan>("stages = [{ percent = '2.5 %' }]"), plan);
    let health = Health::default().max_bounce_share(0.02).max_latency_ratio(f64::INFINITY);
    let config: WarmupRoutingConfig =
        read("health = { max_bounce_share = '2%', max_latency_ratio = 'Infinity' }");
    assert_eq!(config.health, Some(health));
    let toml = toml::from_str("health = { max_bounce_share = 0.02, max_latency_ratio = inf }");
    assert_eq!(toml, Ok(config.clone()));
    let yaml = "health: { max_bounce_share: 2%, max_latency_ratio: .inf }";
    assert_eq!(serde_yaml_ng::from_str::<WarmupRoutingConfig>(yaml).unwrap(), config);
}

#[test]
fn what_a_cap_cannot_honour_is_an_error() {
    for cap in ["350/h burst 20", "350 requests/h", "8000 output/min"] {
        for template in
            ["plan.stages = ['@']", "plan.stages = [{ caps = '@' }]", "overall_cap = '@'"]
        {
            let text = template.replace('@', cap);
            assert_refused::<WarmupRoutingConfig>(&text, &[cap, "no burst or unit"]);
        }
    }
    let config = read("overall_cap = { per_day = 900, min_length = '2d' }");
    let error = WarmupRoutingLayer::builder().config(&config).unwrap_err();
    assert_eq!(error.setting(), "overall_cap.min_length");
}

#[test]
fn plans_load() {
    assert_eq!(read::<WarmupRoutingConfig>("plan = 'SendGrid'").plan, Some(Plan::sendgrid()));
    assert_eq!(read::<Plan>("preset = 'sendgrid'\nstart_at = 3"), Plan::sendgrid().start_at(3));
    let exponential =
        "exponential = { first = { per_day = 1000, per_hour = 200 }, factor = 1.5, stages = 14 }";
    assert_eq!(read::<Plan>(exponential), Plan::default());

    let text = "stages = ['350/h', { per_day = '9_000', caps = ['5/s'], min_length = '2 days' }]\n\
                advance = 'Calendar'\nwindows = 'sliding'\nending = 'keep last cap'\nrevision = 3\n\
                min_stage_length = '12h'\nidle_spell = '7d'\nidle_step_back = 2";
    let plan = Plan::new([
        Stage::per_hour(350),
        Stage::per_day(9_000).and_per(5, SECOND).min_length(2 * DAY),
    ])
    .unwrap();
    let plan = plan
        .advance(Advance::Calendar)
        .windows(Windows::Sliding)
        .ending(Ending::KeepLastCap)
        .revision(3);
    assert_eq!(
        read::<Plan>(text),
        plan.min_stage_length(12 * HOUR).step_back_when_idle(7 * DAY, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_vector_request_block_gives_a_stack_that_drops_nothing() {
    let logs = Logs::capture();
    let config: VectorRequestConfig = read(
        "concurrency = '2'\nheaders = { a = 'b' }\nrate_limit_num = 20\nrate_limit_duration_secs = 2\n\
         retry_attempts = 9223372036854775807\nretry_jitter_mode = 'Full'\ntimeout_secs = 30",
    );
    assert_eq!(config.not_applied(), ["headers", "retry_attempts", "retry_jitter_mode"]);
    let backend = Backend::new(|call| (if call.request == 999 { HOUR } else { ms(150) }, true));
    let client = config.build("sink", DefaultClassifier::default()).unwrap().layer(backend.clone());
    assert_eq!(logs.lines_with("not applied").len(), 1);

    assert_eq!(send_all(&client, 0..500).await.iter().flatten().count(), 500);
    assert_eq!((backend.peak(), backend.times()[499]), (2, ms(49_900)));
    let start = Instant::now();
    send(&client, 999).await.unwrap_err();
    assert_eq!(start.elapsed(), Duration::from_secs(30));
}

#[tokio::test(start_paused = true)]
async fn a_vector_request_block_chooses_the_algorithm() {
    for (text, limit) in [
        ("", 200),
        ("concurrency = 'Adaptive'\nrate_limit_num = 9223372036854775807", 200),
        ("adaptive_concurrency.initial_concurrency = 300", 300),
        ("concurrency = 500", 500),
        ("in_flight_limit = 5", 5),
        ("in_flight_limit = 'adaptive'", 200),
        ("in_flight_limit = 5\nconcurrency = 7", 7),
        ("concurrency = 'none'", 1),
        ("adaptive_concurrency.max_concurrency_limit = 500", 500),
        ("adaptive_concurrency = { initial_concurrency = 190, ewma_alpha = '0.7' }", 200),
    ] {
        let layer =
            read::<VectorRequestConfig>(text).build("sink", DefaultClassifier::default()).unwrap();
        saturate(&layer.layer(Backend::taking(ms(10))), ms(300)).await;
        assert_eq!(
            (layer.limit_handle().snapshot().limit, layer.bucket_handle().is_some()),
            (limit, false),
            "{text}"
        );
    }
    assert!(read::<VectorRequestConfig>("in_flight_limit = 5").not_applied().is_empty());
    let both: VectorRequestConfig = read("in_flight_limit = 5\nconcurrency = 7");
    assert_eq!(both.not_applied(), ["in_flight_limit"]);
    let zero = read::<VectorRequestConfig>("rate_limit_num = 0")
        .build("sink", DefaultClassifier::default());
    assert_eq!(zero.unwrap_err().setting(), "rate_limit_num");
}

#[test]
fn both_limiters_take_weights_and_their_modes_from_a_file() {
    let text = "tenant_weights = { 'Acme-Corp' = 2.5, b = '0.5' }\nadaptive-lifo = true\nobserve_only = true";
    let bucket = LeakyBucketLayer::builder().rate(1, HOUR).config(&read(text)).unwrap();
    let limit =
        AdaptiveConcurrencyLimitLayer::builder().queue(1, HOUR).config(&read(text)).unwrap();
    let (bucket, limit) = (bucket.build().unwrap().handle(), limit.build().unwrap().handle());
    let tenants = ["Acme-Corp", "acme_corp", "b"];
    assert_eq!(tenants.map(|it| bucket.tenant_weight(it)), [2.5, 1.0, 0.5]);
    assert_eq!(tenants.map(|it| limit.tenant_weight(it)), [2.5, 1.0, 0.5]);
    assert!(bucket.snapshot().adaptive_lifo && bucket.snapshot().observed.is_some());
    assert!(limit.snapshot().adaptive_lifo && limit.snapshot().observed.is_some());

    assert_refused::<LeakyBucketConfig>("tenant_weights = { a = 'lots' }", &["lots"]);
    let zero = LeakyBucketLayer::builder().rate(1, HOUR).config(&read("tenant_weights.a = 0"));
    assert_eq!(zero.unwrap().build().unwrap_err().setting(), "tenant_weights");
}

#[test]
fn a_tenant_that_is_a_number_needs_no_quotes_in_yaml() {
    let config = serde_yaml_ng::from_str("tenant_weights:\n  42: 3\n").unwrap();
    let bucket = LeakyBucketLayer::builder().rate(1, HOUR).config(&config).unwrap();
    assert_eq!(bucket.build().unwrap().handle().tenant_weight(42), 3.0);
}
