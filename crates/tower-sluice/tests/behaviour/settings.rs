//! Building: the API's shape, and settings at and past their limits.

use std::{fmt::Debug, time::Duration};

use tower::{BoxError, Layer, ServiceBuilder};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, InvalidSetting, LeakyBucketLayer, WarmupRoutingLayer,
    concurrency::Aimd,
    warmup::{Controller, Gains, Health, Plan, Stage},
};

use crate::{bucket::bucket, concurrency::fixed, support::*};

#[tokio::test(start_paused = true)]
async fn the_three_layers_stack_and_are_clone_send_sync_and_debug() -> Result<(), BoxError> {
    fn is_well_behaved(_: &(impl Clone + Send + Sync + Debug)) {}

    let limit: AdaptiveConcurrencyLimitLayer = AdaptiveConcurrencyLimitLayer::builder()
        .name("ingest")
        .initial_concurrency(1)
        .max_concurrency_limit(200)
        .algorithm(Aimd::default())
        .build()?;
    let bucket: LeakyBucketLayer = LeakyBucketLayer::builder()
        .rate(5, Duration::from_secs(1))
        .capacity(20)
        .max_wait(Duration::from_secs(4))
        .build()?;
    let warmup = WarmupRoutingLayer::builder()
        .plan(Plan::new([Stage::per_hour(350), Stage::per_day(9_000).and_per_hour(500)])?)
        .dedicated(Backend::instant())
        .build()?;
    is_well_behaved(&(limit.clone(), bucket.clone(), warmup.clone()));

    let client =
        ServiceBuilder::new().layer(warmup).layer(bucket).layer(limit).service(Backend::instant());
    is_well_behaved(&client);
    assert_eq!(send_all(&client, 0..10).await.iter().flatten().count(), 10);
    Ok(())
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    let limit = AdaptiveConcurrencyLimitLayer::builder;
    let aimd = |aimd: Aimd| limit().algorithm(aimd).build().err();
    let rate = |quota, period| LeakyBucketLayer::builder().rate(quota, period).build().err();
    let warmup = || WarmupRoutingLayer::builder().dedicated(());
    let stage = || Stage::per_hour(10);
    let nan_gains = Gains::new(f64::NAN, 0.0, 0.0, 0.0);
    let cases: Vec<(&str, Option<InvalidSetting>)> = vec![
        ("initial_concurrency", limit().initial_concurrency(0).build().err()),
        (
            "initial_concurrency",
            limit().initial_concurrency(11).max_concurrency_limit(10).build().err(),
        ),
        ("min_concurrency", limit().min_concurrency(0).build().err()),
        ("min_concurrency", limit().min_concurrency(usize::MAX).build().err()),
        ("max_concurrency_limit", limit().max_concurrency_limit(0).build().err()),
        ("max_concurrency_limit", limit().max_concurrency_limit(usize::MAX).build().err()),
        ("concurrency", fixed(0).build().err()),
        ("grace", limit().grace(Duration::ZERO).build().err()),
        ("grace", bucket(1).grace(Duration::MAX).build().err()),
        ("name", limit().name("").build().err()),
        ("label", limit().label("reason", "mine").build().err()),
        ("label", limit().label("sluice_zone", "mine").build().err()),
        ("decrease_ratio", aimd(Aimd::default().decrease_ratio(1.0))),
        ("decrease_ratio", aimd(Aimd::default().decrease_ratio(f64::NAN))),
        ("ewma_alpha", aimd(Aimd::default().ewma_alpha(0.0))),
        ("rtt_deviation_scale", aimd(Aimd::default().rtt_deviation_scale(-1.0))),
        ("rtt_deviation_scale", aimd(Aimd::default().rtt_deviation_scale(f64::INFINITY))),
        ("rate", LeakyBucketLayer::builder().build().err()),
        ("rate", rate(0, SECOND)),
        ("rate", rate(1, Duration::ZERO)),
        ("rate", rate(1, Duration::MAX)),
        ("rate", rate(1_000_000_000_000, SECOND)),
        ("capacity", bucket(1).capacity(0).build().err()),
        ("capacity", bucket(1).capacity(5).backpressure().build().err()),
        ("dedicated", WarmupRoutingLayer::builder().build().err()),
        ("allowance", bucket(1).allowance(Duration::MAX).build().err()),
        ("max_keys", bucket(1).max_keys(0).build().err()),
        ("stages", Plan::new([]).err()),
        ("stages", Plan::new(std::iter::repeat(stage())).err()),
        ("stages", Plan::exponential(stage(), 1.0, usize::MAX).err()),
        ("stages[1].limit", Plan::new([stage(), Stage::per_day(0)]).err()),
        ("stages[0].window", Plan::new([Stage::per(1, Duration::ZERO)]).err()),
        ("stages[0].window", Plan::new([Stage::per(1, Duration::MAX)]).err()),
        ("stages[0].window", Plan::new([stage().and_per_hour(5)]).err()),
        ("stages[1].limit", Plan::exponential(stage(), 1e300, 3).err()),
        ("factor", Plan::exponential(stage(), f64::NAN, 3).err()),
        ("start_at", warmup().plan(Plan::default().start_at(14)).build().err()),
        ("max_catch_up", warmup().controller(Controller::paced(f64::INFINITY)).build().err()),
        ("gains", warmup().controller(Controller::classic(nan_gains, SECOND)).build().err()),
        (
            "tick",
            warmup().controller(Controller::classic(Gains::CLASSIC, Duration::ZERO)).build().err(),
        ),
        ("rest", warmup().health(Health::default().rest(Duration::MAX)).build().err()),
        (
            "max_failure_share",
            warmup().health(Health::default().max_failure_share(f64::NAN)).build().err(),
        ),
    ];
    for (index, (setting, error)) in cases.into_iter().enumerate() {
        assert_eq!(error.as_ref().map(InvalidSetting::setting), Some(setting), "case {index}");
    }
    assert_eq!(
        aimd(Aimd::default().decrease_ratio(1.5)).unwrap().to_string(),
        "`decrease_ratio` is 1.5, but must be between 0 and 1, exclusive"
    );
}

#[tokio::test(start_paused = true)]
async fn extreme_settings_that_are_accepted_still_limit() {
    let year = 365 * DAY;
    let backend = Backend::instant();
    let yearly =
        LeakyBucketLayer::builder().rate(1, year).capacity(usize::MAX).max_wait(Duration::MAX);
    send_all(&yearly.build().unwrap().layer(backend.clone()), 0..3).await;
    assert_eq!(backend.times(), [Duration::ZERO, year, 2 * year]);

    let fastest =
        bucket(1_000_000_000).capacity(usize::MAX).build().unwrap().layer(Backend::instant());
    assert_eq!(send_all(&fastest, 0..100).await.iter().flatten().count(), 100);

    let backend = Backend::taking(SECOND);
    let patient = fixed(1).queue(usize::MAX, Duration::MAX).build().unwrap();
    send_all(&patient.layer(backend.clone()), 0..3).await;
    assert_eq!(backend.millis(), [0, 1_000, 2_000]);

    let dedicated = Backend::instant();
    let plan = Plan::new([Stage::per(1, ms(1))]).unwrap().min_stage_length(Duration::MAX);
    let plan = plan.step_back_when_idle(Duration::MAX, usize::MAX);
    let warmup =
        WarmupRoutingLayer::builder().plan(plan).dedicated(dedicated.clone()).build().unwrap();
    for _ in 0..3 {
        send_all(&warmup.layer(Backend::instant()), 0..10).await;
        tokio::time::sleep(year).await;
    }
    assert_eq!((dedicated.count(), warmup.handle().snapshot().stage), (3, 0));
}

#[test]
fn a_setting_that_is_lost_is_warned_of_at_build() {
    use tower_sluice::{Outcome, leaky_bucket::Rate};

    use crate::{bucket::bucket, concurrency::fixed, support::Logs, warmup_routing::eager};

    let (own, other) =
        (|_: &Result<(), ()>| Outcome::Success, |_: &Result<(), ()>| Outcome::Ignore);
    let logs = Logs::capture();
    let warnings = |text| logs.lines_with(text).len();
    bucket(1).and_rate(Rate::new(1, HOUR)).classifier(own).max_pause(HOUR).build().unwrap();
    assert_eq!(warnings("WARN"), 0);

    LeakyBucketLayer::builder().and_rate(Rate::new(1, HOUR)).rate(1, SECOND).build().unwrap();
    bucket(1).max_pause(HOUR).build().unwrap();
    assert_eq!([warnings("`rate` has replaced"), warnings("`max_pause` is set")], [1, 1]);

    bucket(1).classifier(own).classifier(other).build().unwrap();
    fixed(1).classifier(own).classifier(other).build().unwrap();
    eager().classifier(own).classifier(other).dedicated(()).build().unwrap();
    assert_eq!(warnings("a classifier was replaced"), 3);
    #[cfg(feature = "grpc")]
    {
        fixed(1).grpc().classifier(own).build().unwrap();
        assert_eq!(warnings("a classifier was replaced"), 3);
        fixed(1).classifier(own).grpc().build().unwrap();
        assert_eq!(warnings("a classifier was replaced"), 4);
    }
}
