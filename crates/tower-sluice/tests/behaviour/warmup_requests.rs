//! What the router reads from requests, and tells the caller: costs, keys, choice and hooks.

use std::sync::{Arc, Mutex};

use tokio::time::sleep;
use tower::{BoxError, Layer};
use tower_sluice::warmup::{self, Advance, Stage};

use crate::{
    support::*,
    warmup_plan::daily,
    warmup_routing::{eager, plan},
};

#[tokio::test(start_paused = true)]
async fn a_request_that_costs_more_than_remains_goes_to_shared_uncharged() {
    let (dedicated, shared) = (Backend::instant(), Backend::instant());
    let builder = eager().plan(plan([Stage::per_hour(300)])).cost(|recipients: &u64| *recipients);
    let layer = builder.dedicated(dedicated.clone()).build().unwrap();
    send_all(&layer.layer(shared.clone()), [200, 150, u64::MAX, 100, 1]).await;
    assert_eq!((dedicated.requests(), shared.requests()), (vec![200, 100], vec![150, u64::MAX, 1]));
}

#[tokio::test(start_paused = true)]
async fn a_predicate_keeps_requests_on_shared_and_a_hook_tells_where_each_went() {
    let served = Arc::new(Mutex::new(Vec::new()));
    let log = served.clone();
    let hook = move |backend, result: &mut Result<u64, BoxError>| {
        log.lock().unwrap().push((backend, result.is_ok()))
    };
    let builder = eager().keep_shared(|request: &u64| *request == 0).on_result(hook);
    let layer = builder.dedicated(Backend::new(|call| (ms(0), call.request == 1))).build().unwrap();
    send_all(&layer.layer(Backend::instant()), [0, 1, 2]).await;
    layer.handle().finish();
    send_all(&layer.layer(Backend::instant()), [0]).await;
    let (shared, dedicated) = (warmup::Backend::Shared, warmup::Backend::Dedicated);
    assert_eq!(
        *served.lock().unwrap(),
        [(shared, true), (dedicated, true), (dedicated, false), (shared, true)]
    );
}

#[tokio::test(start_paused = true)]
async fn each_key_has_its_own_progress_and_health() {
    let dedicated = Backend::new(|call| (ms(0), call.request != 2));
    let layer =
        eager().plan(daily()).key(|key: &u64| *key).dedicated(dedicated.clone()).build().unwrap();
    let client = layer.layer(Backend::instant());
    send_all(&client, [[0; 30].as_slice(), &[1; 3], &[2; 30]].concat()).await;
    sleep(DAY).await;
    let sent = |key| dedicated.requests().iter().filter(|&&it| it == key).count();
    let stage = |key| layer.handle().for_key(key).unwrap().snapshot().stage;
    assert_eq!([0, 1, 2].map(|key| (sent(key), stage(key))), [(10, 1), (3, 0), (5, 0)]);
}

#[tokio::test(start_paused = true)]
async fn pausing_the_layer_holds_every_key() {
    let dedicated = Backend::instant();
    let builder = eager().plan(daily().advance(Advance::Calendar)).key(|key: &u64| *key);
    let layer = builder.dedicated(dedicated.clone()).build().unwrap();
    let client = layer.layer(Backend::instant());
    send_all(&client, [0]).await;
    layer.handle().pause();
    send_all(&client, [1]).await;
    sleep(3 * DAY).await;
    layer.handle().resume();
    send_all(&client, [[0; 50], [1; 50]].concat()).await;
    assert_eq!(dedicated.count(), 1 + 10 + 10);
}

#[tokio::test(start_paused = true)]
async fn keys_are_bounded_and_eviction_grants_no_fresh_budget_and_loses_no_stage() {
    let dedicated = Backend::instant();
    let builder = eager().plan(daily()).key(|key: &u64| *key).max_keys(4).key_idle_timeout(MINUTE);
    let layer = builder.dedicated(dedicated.clone()).build().unwrap();
    let client = layer.layer(Backend::instant());
    send_all(&client, [0; 10]).await;
    sleep(HOUR).await;
    send_all(&client, (1..1_000).chain([0; 10])).await;
    assert_eq!((dedicated.count(), layer.handle().key_count()), (10 + 3, 4));

    sleep(2 * DAY).await;
    send_all(&client, 1_000..2_000).await;
    assert_eq!(dedicated.count(), 13 + 3);
    assert_eq!(layer.handle().for_key(0).unwrap().snapshot().stage, 1);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}
