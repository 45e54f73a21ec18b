//! What HTTP responses and errors count as.

use std::{
    convert::Infallible,
    io::{self, ErrorKind},
    time::{Duration, SystemTime},
};

use http::Response;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, Classify, Outcome, concurrency::Aimd, http::HttpClassifier,
};

use crate::support::*;

pub fn response(status: u16, headers: &[(&str, &str)]) -> Result<Response<()>, Infallible> {
    let builder =
        headers.iter().fold(Response::builder(), |it, (name, value)| it.header(*name, *value));
    Ok(builder.status(status).body(()).unwrap())
}

#[test]
fn statuses() {
    for (outcome, statuses) in [
        (Outcome::Success, &[101, 200, 204, 302, 304][..]),
        (Outcome::OVERLOAD, &[408, 429, 500, 502, 503, 504, 599]),
        (Outcome::Ignore, &[400, 401, 404, 413, 499, 501]),
    ] {
        for &status in statuses {
            assert_eq!(
                HttpClassifier::default().classify(&response(status, &[])),
                outcome,
                "{status}"
            );
        }
    }
}

#[test]
fn errors() {
    let classify =
        |error: BoxError| HttpClassifier::default().classify(&Err::<Response<()>, _>(error));
    let kind = |kind: ErrorKind| io::Error::from(kind);
    for overload in [
        kind(ErrorKind::ConnectionRefused).into(),
        kind(ErrorKind::TimedOut).into(),
        io::Error::other(kind(ErrorKind::ConnectionReset)).into(),
        tower::timeout::error::Elapsed::new().into(),
    ] {
        assert_eq!(classify(overload), Outcome::OVERLOAD);
    }
    assert_eq!(classify(kind(ErrorKind::InvalidData).into()), Outcome::Ignore);
    assert_eq!(classify("bad certificate".into()), Outcome::Ignore);
    assert_eq!(
        HttpClassifier::default().classify(&Err::<Response<()>, _>("opaque")),
        Outcome::OVERLOAD
    );
}

#[test]
fn retry_after_is_seconds_or_a_date_and_garbage_is_ignored() {
    let delay = |headers: &[(&str, &str)]| match HttpClassifier::default()
        .classify(&response(429, headers))
    {
        Outcome::Overload { retry_after } => retry_after,
        other => panic!("{other:?}"),
    };
    let date = ("date", "Sun, 06 Nov 1994 08:49:37 GMT");
    for (value, expected) in [
        ("120", Some(2 * MINUTE)),
        (" 1.5 ", Some(ms(1_500))),
        ("999999999999999999999999", Some(Duration::MAX)),
        ("Sun, 06 Nov 1994 08:50:07 GMT", Some(30 * SECOND)),
        ("Sat, 05 Nov 1994 08:49:37 GMT", Some(Duration::ZERO)),
        ("soon", None),
        ("-5", None),
        ("1.2.3", None),
        ("", None),
    ] {
        assert_eq!(delay(&[("retry-after", value), date]), expected, "{value:?}");
    }
    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + DAY);
    assert!((DAY - HOUR..=DAY).contains(&delay(&[("retry-after", &tomorrow)]).unwrap()));
}

#[tokio::test(start_paused = true)]
async fn a_fast_429_is_overload_and_the_default_classifier_warns_once_that_it_cannot_tell() {
    let logs = Logs::capture();
    let backend = service_fn(|()| async { response(429, &[]) });
    let builder =
        AdaptiveConcurrencyLimitLayer::builder().algorithm(Aimd::default()).initial_concurrency(10);
    let (right, wrong) = (builder.clone().http().build().unwrap(), builder.build().unwrap());
    for _ in 0..20 {
        right.layer(backend).oneshot(()).await.unwrap();
        wrong.layer(backend).oneshot(()).await.unwrap();
    }
    assert_eq!((right.handle().snapshot().limit, wrong.handle().snapshot().limit), (1, 10));
    assert_eq!(logs.lines_with("add `.http()`").len(), 1);
}
