//! In a stack, what holds up some requests leaves the others, the bounds and the shares alone.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower::Layer;

use crate::{bucket::bucket, concurrency::fixed, support::*};

fn tens(request: &u64) -> u64 {
    request / 10
}

fn ones(request: &u64) -> u64 {
    request % 10
}

async fn time_of(client: &impl Client, request: u64) -> Duration {
    let start = Instant::now();
    send(client, request).await.unwrap();
    start.elapsed()
}

/// Offers 200 a second for 10 s, and returns how long the last of them take.
async fn overhang(client: &impl Client) -> Duration {
    let mut tasks = Vec::new();
    for _ in 0..2_000 {
        tasks.extend(spawn_all(client, [0]));
        sleep(ms(5)).await;
    }
    let start = Instant::now();
    answers(tasks).await;
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn a_first_limit_with_no_bounds_leaves_those_of_the_later_ones_in_force() {
    let limit = || fixed(10).queue(100, SECOND).build().unwrap();
    let backend = || Backend::taking(ms(100));
    let observing = bucket(1_000).observe_only().key(tens).build().unwrap();
    assert!(overhang(&observing.clone().and(limit()).layer(backend())).await <= ms(1_100));
    assert!(observing.handle().snapshot_for(0).unwrap().observed.unwrap().sent > 0);
    let backpressure = bucket(1_000).backpressure().build().unwrap();
    assert!(overhang(&backpressure.and(limit()).layer(backend())).await <= ms(1_100));
}

#[tokio::test(start_paused = true)]
async fn requests_that_came_while_a_rate_only_observed_go_when_it_is_enforced() {
    let rate = bucket(1).observe_only().build().unwrap();
    let client = rate.clone().and(fixed(1).build().unwrap()).layer(Backend::taking(ms(10)));
    let tasks = spawn_all(&client, 0..20);
    sleep(ms(5)).await;
    rate.handle().set_observe_only(false);
    assert!(answers(tasks).await.iter().all(Result::is_ok));
    assert_eq!([time_of(&client, 0).await, time_of(&client, 0).await], [ms(10), SECOND]);
}

#[tokio::test(start_paused = true)]
async fn a_user_who_is_throttled_holds_up_no_other_user_of_its_organization() {
    let (organization, user) = (bucket(100).key(tens).build(), bucket(1).key(ones).build());
    let backend = Backend::instant();
    let client = user.unwrap().and(organization.unwrap()).layer(backend.clone());
    let throttled = spawn_all(&client, [0; 9]);
    sleep(ms(50)).await;
    assert_eq!(time_of(&client, 1).await, Duration::ZERO);
    assert!(answers(throttled).await.iter().all(Result::is_ok));
    assert_eq!(backend.times().last(), Some(&(8 * SECOND)));
}

#[tokio::test(start_paused = true)]
async fn a_full_route_holds_up_no_other_route_of_the_same_client() {
    let per_route = fixed(2).queue(100, SECOND).key(ones).build().unwrap();
    let backend = Backend::new(|call| (if call.request == 0 { MINUTE } else { ms(1) }, true));
    let client = bucket(100).key(tens).build().unwrap().and(per_route).layer(backend);
    let _hung = spawn_all(&client, [0; 10]);
    sleep(ms(50)).await;
    assert_eq!(time_of(&client, 1).await, ms(1));
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_is_not_ready_holds_up_no_other_under_the_same_limits() {
    async fn check(stalled: impl Client, healthy: impl Client) {
        for _ in 0..30 {
            let _stuck = spawn_all(&stalled, [0]);
            sleep(ms(500)).await;
            assert_eq!(time_of(&healthy, 0).await, Duration::ZERO);
        }
    }
    let (stalled, limit) = (Backend::instant(), || fixed(50).build().unwrap());
    stalled.set_ready(false);
    let stack = bucket(100).build().unwrap().and(limit());
    check(stack.layer(stalled.clone()), stack.layer(Backend::instant())).await;
    let keyed = bucket(100).key(tens).build().unwrap();
    check(keyed.clone().and(limit()).layer(stalled), keyed.and(limit()).layer(Backend::instant()))
        .await;
}

#[tokio::test(start_paused = true)]
async fn shares_go_by_the_cost_of_the_limit_that_names_tenants() {
    let requests = bucket(1_000).build().unwrap();
    let tokens =
        bucket(1_000).cost(|&cost: &u64| cost).fair_by(|&cost: &u64| cost).build().unwrap();
    let backend = Backend::instant();
    let client = tokens.and(requests).layer(backend.clone());
    let _tasks = (spawn_all(&client, [10; 1_000]), spawn_all(&client, [100; 100]));
    sleep(8 * SECOND).await;
    let sent = |cost| backend.requests().iter().filter(|&&it| it == cost).sum::<u64>();
    assert!(sent(10).abs_diff(sent(100)) <= 200, "{} and {}", sent(10), sent(100));
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_runs_out_at_a_later_limit_costs_its_tenant_nothing() {
    let limit = fixed(5).queue(100, SECOND).fair_by(ones).tenant_weight(1, 10.0).build().unwrap();
    let backend = Backend::new(|call| (ms(50 + call.request / 10), true));
    let client = bucket(100).max_wait(SECOND).build().unwrap().and(limit).layer(backend.clone());
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..20_000 {
        spawn_all(&client, [10 * rng.u64(..100) + rng.u64(..2)]);
        sleep(ms(rng.u64(1..10))).await;
    }
    let light = backend.requests().iter().filter(|it| ones(it) == 0).count();
    let share = 11.0 * light as f64 / backend.count() as f64;
    assert!((0.95..1.05).contains(&share), "{share}");
}
