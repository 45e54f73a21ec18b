//! Quotas in config files, and applying a config to a running layer.

use tower::Layer;
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer,
    config::{AdaptiveConcurrencyLimitConfig, LeakyBucketConfig},
    leaky_bucket::Rate,
};

use crate::{bucket::bucket, support::*};

fn rates(text: &str) -> LeakyBucketConfig {
    toml::from_str(text).unwrap()
}

fn limits(text: &str) -> AdaptiveConcurrencyLimitConfig {
    toml::from_str(text).unwrap()
}

#[test]
fn a_rate_is_written_with_its_unit_and_its_burst() {
    for (text, rate) in [
        ("100/s burst 20", Rate::new(100, SECOND).with_burst(20)),
        ("100 per second, Burst: 20", Rate::new(100, SECOND).with_burst(20)),
        ("500 requests/min", Rate::requests(500, MINUTE)),
        ("40_000 tokens per minute", Rate::new(40_000, MINUTE)),
        ("8000 output tokens/min burst=1024", Rate::output(8_000, MINUTE).with_burst(1_024)),
        ("9  input / h", Rate::input(9, HOUR)),
    ] {
        assert_eq!(rates(&format!("rate = '{text}'")).rate, Some(rate));
    }
    for text in ["100/s burst", "100/s burst 0", "5 000/h", "5 apples/h"] {
        let error =
            toml::from_str::<LeakyBucketConfig>(&format!("key_rates.a = '{text}'")).unwrap_err();
        assert!(error.to_string().contains("100/s burst 20"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_config_gives_keys_their_rates_and_a_later_one_replaces_the_table() {
    let text = "rate = '1/s'\nburst = 2\nstrict_windows = true\nmax_debt = '5s'\n\
                [key_rates]\n'API.example' = ['9/s burst 3', '50/min burst 9']\nb = '1/min'";
    let layer = LeakyBucketLayer::builder().config(&rates(text)).unwrap().build().unwrap();
    let at_once = |key| (0..9).filter(|_| layer.acquire().key(key).now().is_ok()).count();
    assert_eq!(["API.example", "api.example", "b"].map(at_once), [3, 1, 1]);

    let (handle, snapshot) = (layer.handle(), layer.handle().snapshot());
    assert_eq!((snapshot.burst, snapshot.strict_windows, snapshot.max_debt), (2, true, 5 * SECOND));
    let of = |key| handle.snapshot_for(key).unwrap().rates;
    handle.apply(&rates("rate = '2/s'")).unwrap();
    assert_eq!(of("b"), [Rate::new(1, MINUTE)]);
    handle.apply(&rates("key_rates = { 'api.example' = '7/s' }")).unwrap();
    assert_eq!([of("b"), of("api.example")], [[Rate::new(2, SECOND)], [Rate::new(7, SECOND)]]);
}

#[tokio::test(start_paused = true)]
async fn a_config_is_applied_whole_or_not_at_all() {
    let handle = bucket(1).name("api").label("zone", "a").build().unwrap().handle();
    let good =
        "rate = '30000/min'\nrequest_rate = '500/min'\nobserve_only = true\ntenant_weights.a = 2\n";
    let before = handle.snapshot();
    for (bad, setting) in [
        ("capacity = 0", "capacity"),
        ("burst = 0", "burst"),
        ("key_rates.a = []", "rate"),
        ("tenant_weights.b = -1", "tenant_weights"),
        ("name = 'other'", "name"),
        ("labels.zone = 'b'", "labels"),
        ("max_keys = 5", "max_keys"),
        ("allowance = '1ms'", "allowance"),
    ] {
        assert_eq!(handle.apply(&rates(&format!("{good}{bad}"))).unwrap_err().setting(), setting);
        assert_eq!((handle.snapshot(), handle.tenant_weight("a")), (before.clone(), 1.0));
    }
    handle.apply(&rates(&format!("{good}name = 'api'\nlabels.zone = 'a'"))).unwrap();
    assert_eq!(handle.snapshot().rates, [Rate::new(30_000, MINUTE), Rate::requests(500, MINUTE)]);
    assert!(handle.snapshot().observed.is_some() && handle.tenant_weight("a") == 2.0);
}

#[tokio::test(start_paused = true)]
async fn a_limit_takes_a_new_algorithm_and_keeps_what_it_has_learned_from_the_same_one() {
    let config =
        limits("algorithm = 'auto'\ninitial_concurrency = 2\nkey_bounds = { a = '3 to 9', b = 4 }");
    let layer = AdaptiveConcurrencyLimitLayer::builder().config(&config).unwrap().build().unwrap();
    let (handle, client) = (layer.handle(), layer.layer(Backend::taking(ms(10))));
    ["a", "b"].iter().for_each(|key| drop(layer.acquire().key(key).now()));
    assert_eq!(["a", "b"].map(|key| handle.snapshot_for(key).unwrap().bounds), [3..=9, 4..=4]);

    let tasks = spawn_all(&client, 0..300);
    tokio::time::sleep(ms(55)).await;
    let learned = handle.snapshot();
    handle.apply(&config).unwrap();
    assert!(learned.limit > 2 && handle.snapshot() == learned);
    for fixed in [50, 1] {
        handle.apply(&limits(&format!("concurrency = {fixed}"))).unwrap();
        assert_eq!(handle.snapshot().limit, fixed);
    }
    assert!(handle.apply(&limits("concurrency = 3\nmax_wait = '1s'")).is_err());
    assert!(answers(tasks).await.iter().all(Result::is_ok));
    assert_eq!((handle.snapshot().limit, handle.snapshot().in_flight), (1, 0));
}
