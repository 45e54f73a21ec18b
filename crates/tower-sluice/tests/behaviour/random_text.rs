//! What we parse, fed with valid, nearly valid and arbitrary text.

use std::{
    fs,
    time::{Duration, UNIX_EPOCH},
};

use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};
use tokio::time::{Instant, advance};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{
    Classify, LeakyBucketLayer, Outcome, RejectReason, Rejected,
    config::LeakyBucketConfig,
    grpc::{GrpcClassifier, GrpcRequest},
    http::HttpClassifier,
    leaky_bucket::Rate,
    warmup::{Plan, Signal, store::FileStore},
};

use crate::{
    support::*,
    warmup_routing::{Rig, eager},
};

const STATE: &str = include_str!("../fixtures/warmup-v1.state");

const GRPC_UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', ms(1)),
    ('S', SECOND),
    ('M', MINUTE),
    ('H', HOUR),
];

fn header_value() -> impl Strategy<Value = HeaderValue> {
    let bytes = prop_oneof![
        "[-+ .0-9eE]{0,30}[numSMH]?".prop_map(String::into_bytes),
        "(Sun|Mon), [0-9]{2} (Feb|Nov) [0-9]{4} [0-9]{2}:[0-9]{2}:[0-9]{2} GMT"
            .prop_map(String::into_bytes),
        vec(prop_oneof![0x20..0x7f_u8, 0x80..=0xff_u8], 0..40),
    ];
    bytes.prop_map(|bytes| HeaderValue::from_bytes(&bytes).unwrap())
}

fn headers<const N: usize>(pairs: [(&'static str, HeaderValue); N]) -> HeaderMap {
    pairs.into_iter().map(|(name, value)| (HeaderName::from_static(name), value)).collect()
}

fn after(delay: Duration) -> Outcome {
    Outcome::Overload { retry_after: Some(delay) }
}

fn judge_429(headers: &HeaderMap) -> Outcome {
    HttpClassifier::default().classify_response(StatusCode::TOO_MANY_REQUESTS, headers)
}

fn judge_grpc(status: HeaderValue, pushback: HeaderValue) -> Outcome {
    let mut response = Response::new(());
    *response.headers_mut() =
        headers([("grpc-status", status), ("grpc-retry-pushback-ms", pushback)]);
    GrpcClassifier::default().classify(&Ok::<_, BoxError>(response))
}

/// The `grpc-timeout` that the backend sees after a wait of a second.
async fn forwarded_timeout(timeout: HeaderValue) -> Result<HeaderValue, RejectReason> {
    let echo = service_fn(async |request: GrpcRequest| {
        Ok::<_, BoxError>(Response::new(request.headers().get("grpc-timeout").cloned()))
    });
    let client = LeakyBucketLayer::builder().rate(1, SECOND).grpc().build().unwrap().layer(echo);
    client.clone().oneshot(Request::default()).await.unwrap();
    let request = Request::builder().header("grpc-timeout", timeout).body(Default::default());
    let answer = client.oneshot(request.unwrap()).await;
    answer.map(|it| it.into_body().unwrap()).map_err(|it| Rejected::find(&*it).unwrap().reason())
}

fn grpc_timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) = value.as_bytes().split_last()?;
    let is_valid = (1..=8).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    let (_, length) = GRPC_UNITS.iter().find(|it| is_valid && it.0 == char::from(*unit))?;
    Some(*length * str::from_utf8(digits).unwrap().parse().unwrap())
}

fn rate(text: &str) -> Result<Rate, String> {
    let config = serde_json::from_value::<LeakyBucketConfig>(json!({ "rate": text }));
    config.map(|config| config.rate.unwrap()).map_err(|error| error.to_string())
}

fn numbers_in(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(numbers_in).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(numbers_in).collect(),
        Value::Number(_) | Value::Null => vec![value],
        _ => Vec::new(),
    }
}

/// Opens a state file. One that is refused must be named, and left as it is.
fn open(bytes: &[u8], directory: &tempfile::TempDir) -> Option<FileStore> {
    let path = directory.path().join("ip.state");
    fs::write(&path, bytes).unwrap();
    let refused = |error: &_| {
        assert!(format!("{error}").contains("ip.state"), "{error}");
        assert_eq!(fs::read(&path).unwrap(), bytes);
    };
    FileStore::open(&path).inspect_err(refused).ok()
}

/// Runs every warm-up of the file that `body` came from.
async fn run_stored(store: FileStore, body: &Value) {
    for warmup in body["warmups"].as_array().unwrap() {
        let builder = eager().name(warmup["name"].as_str().unwrap()).store(store.clone());
        let rig = Rig::new(builder.plan(Plan::default()).wall_time(UNIX_EPOCH + 20_000 * DAY));
        let handle =
            warmup["key"].as_str().map_or(Some(rig.handle.clone()), |key| rig.handle.for_key(key));
        let handle = handle.unwrap();
        handle.sync().await.unwrap();
        for span in [SECOND, 40 * DAY] {
            rig.offer(2).await;
            handle.report(Signal::Bounce, 5);
            advance(span).await;
            assert!(handle.snapshot().stage <= handle.snapshot().stage_count);
        }
        assert_eq!(rig.dedicated.count() + rig.shared.count(), 4);
        handle.shutdown().await.unwrap();
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn retry_after_reads_any_seconds_and_any_date(seconds: u32, now in 0..1u64 << 32, then in 0..1u64 << 32) {
        let outcome = judge_429(&headers([("retry-after", seconds.into())]));
        assert_eq!(outcome, after(SECOND * seconds));
        let date = |at| httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(at)).parse().unwrap();
        let outcome = judge_429(&headers([("date", date(now)), ("retry-after", date(then))]));
        assert_eq!(outcome, after(Duration::from_secs(then.saturating_sub(now))));
    }

    #[test]
    fn no_retry_after_pauses_a_bucket_beyond_its_cap(value in header_value(), date in header_value()) {
        let refuse = service_fn(async |()| {
            let response = Response::builder().status(429).header("retry-after", &value);
            response.header("date", &date).body(()).map_err(BoxError::from)
        });
        let waited = on_paused_time(async {
            let bucket = LeakyBucketLayer::builder().rate(1, SECOND).http().backpressure();
            let (client, start) = (bucket.build().unwrap().layer(refuse), Instant::now());
            client.clone().oneshot(()).await.unwrap();
            client.oneshot(()).await.unwrap();
            start.elapsed()
        });
        assert!((SECOND..=MINUTE).contains(&waited), "{waited:?}");
    }

    #[test]
    fn only_status_0_is_a_grpc_success_and_pushback_is_milliseconds(
        status in header_value(),
        pushback in header_value(),
        millis: u64,
    ) {
        assert_eq!(judge_grpc(status.clone(), pushback.clone()) == Outcome::Success, status == "0");
        assert!(matches!(judge_grpc(8.into(), pushback), Outcome::Overload { .. }));
        assert_eq!(judge_grpc(14.into(), millis.into()), after(ms(millis)));
    }

    #[test]
    fn a_grpc_timeout_loses_the_wait_and_garbage_passes_untouched(
        value in prop_oneof![header_value(), "[0-9]{1,9}[numSMH]".prop_map(|it| it.parse().unwrap())],
    ) {
        let forwarded = on_paused_time(forwarded_timeout(value.clone()));
        match grpc_timeout(&value) {
            None => assert_eq!(forwarded, Ok(value)),
            Some(timeout) if timeout <= SECOND => assert!(forwarded.is_err()),
            Some(timeout) => {
                let left = grpc_timeout(&forwarded.unwrap()).unwrap();
                assert!((timeout - SECOND - timeout / 100_000..=timeout - SECOND).contains(&left));
            }
        }
    }

    #[test]
    fn a_rate_reads_as_it_was_written(
        quota in 1..1_000_000u64,
        count in 1..1_000u32,
        (unit, length) in select(vec![("ms", ms(1)), ("s", SECOND), (" Minutes", MINUTE), ("h", HOUR)]),
        separator in select(&["/", " / ", " per ", " PER "][..]),
    ) {
        assert_eq!(rate(&format!(" {quota}{separator}{count}{unit}")), Ok(Rate::new(quota, length * count)));
    }

    #[test]
    fn any_other_rate_is_usable_or_an_error_that_names_the_key(
        text in prop_oneof![".{0,20}", "[-0-9._e]{1,22}(/| per )[0-9.]{0,22}(ns|ms|s|y|é)?"],
    ) {
        match rate(&text) {
            Ok(rate) => drop(LeakyBucketLayer::builder().and_rate(rate).build().unwrap()),
            Err(error) => assert!(error.contains("`rate`"), "{error}"),
        }
    }

    #[test]
    fn a_state_file_with_any_damaged_byte_or_cut_short_is_refused(at in 0..STATE.len() - 1, byte: u8) {
        let (directory, mut bytes) = (tempfile::tempdir().unwrap(), STATE.as_bytes().to_vec());
        assert!(open(&bytes[..at], &directory).is_none());
        bytes[at] = byte;
        assert_eq!(open(&bytes, &directory).is_some(), bytes == STATE.as_bytes());
    }

    #[test]
    fn a_state_file_with_a_right_checksum_and_wild_numbers_is_refused_or_works(
        changes in vec((any::<usize>(), select(&[0, 1, 1 << 32, 1 << 55, 1 << 63, u64::MAX - 1, u64::MAX][..])), 1..3),
    ) {
        let (header, body) = STATE.split_once('\n').unwrap();
        let [mut header, original] = [header, body].map(|it| it.parse::<Value>().unwrap());
        let mut body = original.clone();
        let mut numbers = numbers_in(&mut body);
        for (pick, number) in changes {
            let index = pick % numbers.len();
            *numbers[index] = number.into();
        }
        header["crc32"] = crc32fast::hash(body.to_string().as_bytes()).into();
        let directory = tempfile::tempdir().unwrap();
        if let Some(store) = open(format!("{header}\n{body}\n").as_bytes(), &directory) {
            on_paused_time(run_stored(store, &original));
        }
    }
}
