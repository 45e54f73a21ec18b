//! What users need around the layers: values for their own tests, text forms and type names.

use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};
use tower::{BoxError, Layer, service_fn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Outcome, RejectReason, Rejected,
    WarmupRoutingLayer,
    concurrency::{Algorithm, Control, Reason, Round, Sample, TestControl},
    leaky_bucket::Rate,
    warmup::Member,
};

use crate::support::{DAY, HOUR, MINUTE, SECOND, ms};

/// Halves the limit once for all the requests that were started under it.
#[derive(Default)]
struct Halve {
    cut_at: u64,
}

impl Algorithm for Halve {
    fn on_finish(&mut self, sample: &Sample, control: &mut Control) {
        if sample.outcome == Some(Outcome::OVERLOAD) && sample.sequence >= self.cut_at {
            control.set_limit(control.limit() / 2, Reason::Overload);
            self.cut_at = control.started();
        }
    }
}

#[test]
fn an_algorithm_is_tested_with_no_layer_and_no_runtime() {
    let (mut halve, mut control) = (Halve::default(), TestControl::new(16, 5..=100).unwrap());
    let mut sample = Sample::new(ms(20), Some(Outcome::OVERLOAD));
    control.set_started(10);
    halve.on_finish(&sample, &mut control);
    halve.on_finish(&sample, &mut control);
    assert_eq!((control.limit(), control.reason()), (8, Reason::Overload));

    sample.sequence = 10;
    halve.on_finish(&sample, &mut control);
    assert_eq!(control.limit(), 5);
}

#[test]
fn a_test_control_shows_what_was_set() {
    let mut control = TestControl::new(500, 1..=100).unwrap();
    assert_eq!((control.limit(), control.take_timer()), (100, None));
    control.set_in_flight(3);
    control.set_waiting(4);
    control.pause(3 * SECOND, Reason::RetryAfter);
    control.set_timer(5 * SECOND);
    control.skip(7);
    control.end_round(Round::default());
    control.advance(SECOND);
    assert_eq!((control.in_flight(), control.waiting(), control.skipped()), (3, 4, 7));
    assert_eq!((control.now(), control.paused_for()), (SECOND, 2 * SECOND));
    assert_eq!([control.take_timer(), control.take_timer()], [Some(4 * SECOND), None]);
    assert!(control.take_round().is_some() && control.take_round().is_none());

    control.advance(Duration::MAX);
    control.pause(Duration::MAX, Reason::RetryAfter);
    assert!(TestControl::new(1, 0..=4).is_err());
}

#[tokio::test(start_paused = true)]
async fn a_made_up_refusal_equals_a_real_one() {
    let bucket = LeakyBucketLayer::builder().rate(1, SECOND).build().unwrap();
    bucket.acquire().now().unwrap();
    let made_up = Rejected::new(RejectReason::WaitTooLong, Some(SECOND)).by_rate_limit(true);
    assert_eq!(bucket.acquire().now().unwrap_err(), made_up);
    assert_eq!(Rejected::find(&*BoxError::from(made_up.clone())), Some(&made_up));
    assert!(!Rejected::new(RejectReason::QueueFull, None).is_rate_limit());
}

#[tokio::test(start_paused = true)]
async fn debug_output_has_the_name_and_no_key() {
    let backend = service_fn(|_: String| async { Ok::<_, BoxError>(()) });
    let bucket = LeakyBucketLayer::builder().name("mail").rate(1, SECOND).key(String::clone);
    let limit = AdaptiveConcurrencyLimitLayer::builder().name("mail");
    let warmup = WarmupRoutingLayer::builder().name("mail").key(String::clone);
    let bucket = bucket.tenant_weight("secret", 2.0);
    let mut texts = vec![format!("{bucket:?}"), format!("{limit:?}"), format!("{warmup:?}")];

    let (bucket, limit) = (bucket.build().unwrap(), limit.build().unwrap());
    let warmup = warmup.pool([Member::new("ip-1", backend)]).build().unwrap();
    bucket.handle().set_rates_for("secret", [Rate::new(2, SECOND)]).unwrap();
    let of_key = warmup.handle().member("ip-1").unwrap().for_key("secret").unwrap();
    assert_eq!(
        format!("{of_key:?}"),
        r#"Handle { name: "mail", member: Some("ip-1"), is_for_key: true, .. }"#
    );
    texts.extend([
        format!("{bucket:?}"),
        format!("{:?}", bucket.handle()),
        format!("{:?}", bucket.layer(())),
        format!("{limit:?}"),
        format!("{:?}", limit.handle()),
        format!("{:?}", limit.layer(())),
        format!("{warmup:?}"),
        format!("{:?}", warmup.layer(())),
        format!("{:?}", bucket.and(limit).layer(())),
    ]);
    for text in texts {
        assert!(text.contains(r#"name: "mail""#) && !text.contains("secret"), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_handle_is_printed_under_its_limiters_lock() {
    use std::sync::{Arc, OnceLock};

    #[derive(Clone, Default)]
    struct Prints(Arc<OnceLock<tower_sluice::concurrency::Handle>>);

    impl Algorithm for Prints {
        fn on_finish(&mut self, _: &Sample, control: &mut Control) {
            assert!(format!("{:?}", self.0).contains("default"));
            control.set_limit(7, Reason::Growth);
        }
    }

    let prints = Prints::default();
    let limit = AdaptiveConcurrencyLimitLayer::builder().algorithm(prints.clone()).build().unwrap();
    prints.0.set(limit.handle()).unwrap();
    limit.acquire().await.unwrap().finish(Outcome::Success);
    assert_eq!(limit.handle().snapshot().limit, 7);
}

#[test]
fn a_rate_is_printed_in_its_longest_whole_unit() {
    for (rate, text) in [
        (Rate::new(100, SECOND), "100/s"),
        (Rate::new(1, ms(250)), "1/250ms"),
        (Rate::new(3, 90 * SECOND).with_burst(1), "3/90s burst 1"),
        (Rate::requests(500, MINUTE), "500 requests/min"),
        (Rate::input(9, 2 * HOUR), "9 input/2h"),
        (Rate::output(8_000, DAY).with_burst(20), "8000 output/d burst 20"),
    ] {
        assert_eq!(rate.to_string(), text);
        assert_eq!(text.parse(), Ok(rate));
    }
    assert_eq!(format!("{:>6}", Rate::new(1, SECOND)), "   1/s");
    assert_eq!(Rate::new(0, Duration::ZERO).to_string(), "0/0d");
}

#[test]
fn a_rate_is_read_as_people_write_it() {
    for (text, rate) in [
        (" 5 per Minute ", Rate::new(5, MINUTE)),
        ("0.5/s", Rate::new(5, 10 * SECOND)),
        ("1_000 tokens / 1h 30m", Rate::new(1_000, 90 * MINUTE)),
        ("1e3 input tokens/hour, burst: 20", Rate::input(1_000, HOUR).with_burst(20)),
    ] {
        assert_eq!(text.parse(), Ok(rate), "{text}");
    }
    let overflowing = "1/18446744073709551615s 1000ms";
    for text in ["", "5", "5/", "0/s", "-1/s", "5/0s", "2/ns", "5 cats/s", "5/s burst", overflowing]
    {
        assert_eq!(text.parse::<Rate>().unwrap_err().setting(), "rate", "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_valid_rate_survives_printing(
        new in prop::sample::select(&[Rate::new, Rate::requests, Rate::input, Rate::output][..]),
        (quota, quota_shift) in (any::<u64>(), 2..64_u32),
        (periods, period_shift) in (any::<u64>(), 2..64_u32),
        unit in prop::sample::select(vec![1_u64, 1_000, 1_000_000_000, 3_600_000_000_000]),
        burst in prop::option::of(1..1_000_u64),
    ) {
        let period = Duration::from_nanos((periods >> period_shift).saturating_mul(unit));
        let rate = new(quota >> quota_shift, period);
        let rate = burst.map_or(rate, |burst| rate.with_burst(burst));
        prop_assert_eq!(rate.to_string().parse().ok(), rate.validate().ok().map(|()| rate));
    }
}

#[cfg(feature = "http")]
#[test]
fn the_http_aliases_name_what_the_builders_make() -> Result<(), BoxError> {
    use tower_sluice::{Inspect, Queue, http::*};

    let limit = AdaptiveConcurrencyLimitLayer::builder;
    let layer: HttpConcurrencyLimitLayer = limit().http().build()?;
    let _: HttpConcurrencyLimit<()> = layer.layer(());
    let _: HttpConcurrencyLimitLayer<Queue, BodyHold> =
        limit().http().queue(1, SECOND).hold(BodyHold::until_end()).build()?;
    let _: HttpServerLimitLayer = limit().http_server().build()?;
    let _: HttpServerLimitLayer<Inspect<u8>> = limit().http_server().exempt(|_| true).build()?;
    let layer: HttpLeakyBucketLayer = LeakyBucketLayer::builder().rate(1, SECOND).http().build()?;
    let _: HttpLeakyBucket<()> = layer.layer(());
    let layer: HttpWarmupRoutingLayer<u8> =
        WarmupRoutingLayer::builder().dedicated(0).http().build()?;
    let _: HttpWarmupRouting<(), u8> = layer.layer(());
    Ok(())
}

#[cfg(feature = "grpc")]
#[test]
fn the_grpc_aliases_name_what_the_builders_make() -> Result<(), BoxError> {
    use tower_sluice::grpc::*;

    let limit = AdaptiveConcurrencyLimitLayer::builder;
    let layer: GrpcConcurrencyLimitLayer = limit().grpc().build()?;
    let _: GrpcConcurrencyLimit<()> = layer.layer(());
    let _: GrpcServerLimitLayer = limit().grpc_server().build()?;
    let layer: GrpcLeakyBucketLayer = LeakyBucketLayer::builder().rate(1, SECOND).grpc().build()?;
    let _: GrpcLeakyBucket<()> = layer.layer(());
    let layer: GrpcWarmupRoutingLayer<u8> =
        WarmupRoutingLayer::builder().dedicated(0).grpc().build()?;
    let _: GrpcWarmupRouting<(), u8> = layer.layer(());
    Ok(())
}
