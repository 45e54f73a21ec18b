//! Reading each provider's quota headers.

use std::{convert::Infallible, time::Duration};

use http::Response;
use proptest::{collection::vec, prelude::*, sample::select};
use tokio::time::{Instant, sleep};
use tower_sluice::{
    Classify, Outcome, Quota, Unit,
    http::{HttpClassifier, QuotaHeaders},
};

use crate::{bucket::bucket, http_classifier::response, support::*};

/// 1,700,000,000 s after the epoch.
const DATE: (&str, &str) = ("date", "Tue, 14 Nov 2023 22:13:20 GMT");

fn quotas(lines: &str) -> Vec<Quota> {
    let headers: Vec<_> =
        lines.lines().map(|it| it.trim().split_once(": ").unwrap()).chain([DATE]).collect();
    let response = response(200, &headers);
    QuotaHeaders::<HttpClassifier>::default().quotas(&response).into_iter().collect()
}

fn window(limit: u64, remaining: u64, reset: Duration) -> Quota {
    Quota::window(Unit::Requests, Some(limit), remaining, reset)
}

#[test]
fn windows_are_read_in_every_form() {
    for (prefix, reset) in [
        ("ratelimit-", "reset: 30"),
        ("ratelimit-", "reset: 1700000030"),
        ("x-ratelimit-", "reset: 1700000030"),
        ("x-ratelimit-", "reset: 1700000030000"),
        ("x-ratelimit-", "reset: 1700000099.5\nx-ratelimit-reset-after: 30.0"),
        ("x-rate-limit-", "reset: 1700000030"),
    ] {
        let lines = format!("{prefix}limit: 100, 100;w=60\n{prefix}remaining: 50\n{prefix}{reset}");
        assert_eq!(quotas(&lines), [window(100, 50, 30 * SECOND)], "{lines}");
    }
    let ietf = r#"ratelimit-policy: "burst";q=100;w=60, "daily";q=1000;w=86400
        ratelimit-policy: "bytes";q=9;qu="content-bytes";w=10
        ratelimit: "daily";r=900;pk=:YQ==:, "bytes";r=1;t=1, "burst";r=50;t=30, "other";r=5;t=2"#;
    let other = Quota::window(Unit::Requests, None, 5, 2 * SECOND);
    assert_eq!(quotas(ietf), [window(1_000, 900, DAY), window(100, 50, 30 * SECOND), other]);
    let overruled = quotas("ratelimit: \"a\";r=0;t=50\nretry-after: 5");
    assert_eq!(overruled[0].reset, 5 * SECOND);
}

#[test]
fn refilling_quotas_are_read_with_their_units() {
    for (name, unit, reset, expected) in [
        ("x-ratelimit-{}-requests", Unit::Requests, "12ms", ms(12)),
        ("x-ratelimit-{}-tokens", Unit::Cost, "6m0s", 6 * MINUTE),
        ("x-ratelimit-{}-tokens", Unit::Cost, "1m2.5s", ms(62_500)),
        ("anthropic-ratelimit-requests-{}", Unit::Requests, "2023-11-14T22:13:50Z", 30 * SECOND),
        ("anthropic-ratelimit-tokens-{}", Unit::Cost, "2023-11-14T22:13:20Z", Duration::ZERO),
        ("anthropic-ratelimit-input-tokens-{}", Unit::Input, "2023-11-14T22:13:21.5Z", ms(1_500)),
        ("anthropic-ratelimit-output-tokens-{}", Unit::Output, "2023-11-14T22:14:20+00:00", MINUTE),
    ] {
        let lines = [("limit", "60"), ("remaining", "59"), ("reset", reset)]
            .map(|(part, value)| format!("{}: {value}", name.replace("{}", part)));
        assert_eq!(
            quotas(&lines.join("\n")),
            [Quota::refilling(unit, 60, 59, expected)],
            "{lines:?}"
        );
    }
    let shopify = Quota::refilling(Unit::Requests, 40, 8, 16 * SECOND);
    assert_eq!(quotas("x-shopify-shop-api-call-limit: 32/40"), [shopify]);
}

#[test]
fn odd_values_are_ignored() {
    for (limit, remaining, reset) in [
        ("-1", "-1", "0"),
        ("10", "11", "5"),
        ("0", "0", "5"),
        ("10", "many", "5"),
        ("10", "5", "1600000000"),
        ("10", "5", "999999999"),
        ("10", "5", "18446744073709551615s 1000000000ns"),
        ("10", "5", "5\nage: 3"),
    ] {
        let lines = format!(
            "x-ratelimit-limit: {limit}\nx-ratelimit-remaining: {remaining}\nx-ratelimit-reset: {reset}"
        );
        assert_eq!(quotas(&lines), [], "{lines}");
    }
    for line in [
        "ratelimit: \"a\";r=-1;t=5",
        "ratelimit: \"a;r=1;t=5",
        "x-shopify-shop-api-call-limit: 41/40",
    ] {
        assert_eq!(quotas(line), [], "{line}");
    }
}

#[test]
fn a_refusal_has_its_delay_from_any_header_that_gives_one() {
    let none_left = ("x-ratelimit-remaining", "0");
    for (status, headers, delay) in [
        (403, &[("retry-after", "30")][..], Some(30 * SECOND)),
        (403, &[none_left, ("x-ratelimit-reset", "1700000045"), DATE], Some(45 * SECOND)),
        (403, &[none_left], Some(MINUTE)),
        (403, &[("x-ratelimit-remaining", "7"), ("x-ratelimit-reset", "9")], None),
        (403, &[], None),
        (429, &[none_left, ("x-ratelimit-reset", "9")], Some(9 * SECOND)),
        (429, &[("retry-after-ms", "1500"), ("retry-after", "2")], Some(ms(1_500))),
        (503, &[("x-ms-retry-after-ms", "20")], Some(ms(20))),
        (429, &[("retry-after", "40, 2")], Some(40 * SECOND)),
        (429, &[("retry-after", "2"), ("retry-after", "40")], Some(40 * SECOND)),
    ] {
        let expected =
            delay.map_or(Outcome::Ignore, |it| Outcome::Overload { retry_after: Some(it) });
        assert_eq!(
            HttpClassifier::default().classify(&response(status, headers)),
            expected,
            "{headers:?}"
        );
    }
}

fn any_header() -> impl Strategy<Value = (String, String)> {
    let families = vec![
        "ratelimit-{}",
        "x-ratelimit-{}",
        "x-ratelimit-{}-tokens",
        "anthropic-ratelimit-output-tokens-{}",
    ];
    let others =
        vec!["ratelimit", "ratelimit-policy", "x-shopify-shop-api-call-limit", "retry-after-ms"];
    let name = prop_oneof![
        5 => (select(families), select(vec!["limit", "remaining", "reset"])).prop_map(|(it, part)| it.replace("{}", part)),
        1 => select(others).prop_map(String::from),
    ];
    let value = prop_oneof![
        6 => "[0-9]{1,3}",
        2 => "-?[0-9]{0,24}(\\.[0-9]{0,12})?(ns|ms|s|m|h|y|/[0-9]{1,22})?",
        1 => "\"a\"(;[rtqw]=-?[0-9]{1,16}){0,4}",
        1 => "[0-9]{4}-[01][0-9]-[0-3][0-9]T[0-2][0-9]:[0-6]0:[0-6]0Z",
        1 => "[ -~]{0,40}",
    ];
    (name, value)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whatever_the_headers_say_a_request_leaves_each_max_pause(
        script in vec((vec(any_header(), 0..40), select(vec![200, 403, 429]), 0..3_000_u64, 0..2_000_u64), 1..12),
    ) {
        on_paused_time(async {
            let builder = bucket(1_000_000).burst(500).max_pause(5 * SECOND).backpressure();
            let layer = builder.http().follow_quota_headers().build().unwrap();
            for (headers, status, cost, takes) in script {
                let with = |builder: http::response::Builder, (name, value)| builder.header(name, value);
                let response = headers.into_iter().fold(Response::builder(), with).status(status).body(());
                let (asked, cost) = (Instant::now(), tower_sluice::Cost::new(cost, cost / 2));
                let answer = async {
                    assert!(asked.elapsed() <= ms(5_010), "{:?}", asked.elapsed());
                    sleep(ms(takes)).await;
                    Ok::<_, Infallible>(response.unwrap())
                };
                layer.acquire().costs(cost).run(answer).await.unwrap().unwrap();
            }
        });
    }
}
