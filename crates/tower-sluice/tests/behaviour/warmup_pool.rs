//! Pools of dedicated backends.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
};

use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt};
use tower_sluice::warmup::{
    self, Advance, Health, Member, MemberName, Plan, Signal, Stage, Status,
};

use crate::{
    support::*,
    warmup_plan::daily,
    warmup_rollout::{rollout, switchable},
    warmup_routing::{eager, plan},
};

fn backends(count: usize) -> Vec<Backend> {
    (0..count).map(|_| Backend::instant()).collect()
}

fn members(backends: &[Backend]) -> Vec<Member<Backend>> {
    let member = |(index, it): (usize, &Backend)| Member::new(index.to_string(), it.clone());
    backends.iter().enumerate().map(member).collect()
}

fn counts(backends: &[Backend]) -> Vec<usize> {
    backends.iter().map(Backend::count).collect()
}

#[tokio::test(start_paused = true)]
async fn each_member_fills_its_own_cap_and_the_caller_learns_which_one_served() {
    let (backends, shared) = (backends(2), Backend::instant());
    let served = Arc::new(Mutex::new(BTreeMap::<String, usize>::new()));
    let tally = served.clone();
    let layer = eager()
        .plan(daily())
        .on_member(move |member, _: &mut Result<u64, BoxError>| {
            *tally.lock().unwrap().entry(member.to_string()).or_default() += 1;
        })
        .pool([
            Member::new("a", backends[0].clone()),
            Member::new("b", backends[1].clone()).plan(plan([Stage::per_day(70)])),
        ])
        .build()
        .unwrap();
    send_all(&layer.layer(shared.clone()), 0..100).await;
    assert_eq!((counts(&backends), shared.count()), (vec![10, 70], 20));
    assert_eq!(*served.lock().unwrap(), BTreeMap::from([("a".into(), 10), ("b".into(), 70)]));
    let window = layer.handle().snapshot().windows[0];
    assert_eq!((window.sent, window.cap.limit), (80, 80));
}

#[tokio::test(start_paused = true)]
async fn on_member_adds_to_on_result_and_the_other_order_is_an_error() {
    let on_result = |_: warmup::Backend, result: &mut Result<u64, BoxError>| *result = Ok(4);
    let on_member = |_: &MemberName, result: &mut Result<u64, BoxError>| {
        *result.as_mut().unwrap() *= 10;
    };
    let builder = || eager().plan(daily()).pool(members(&backends(1)));
    let layer = builder().on_result(on_result).on_member(on_member).build().unwrap();
    assert_eq!(layer.layer(Backend::instant()).oneshot(0).await.unwrap(), 40);

    let error = builder().on_member(on_member).on_result(on_result).build().unwrap_err();
    assert!(error.to_string().contains("on_member"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_large_member_among_many_small_ones_fills_its_cap_and_scarce_traffic_is_split_evenly() {
    for (gap, large, small) in [(ms(200), 9_800..=10_000, 19..=20), (ms(7_200), 9..=11, 9..=11)] {
        let backends = backends(50);
        let mut members = members(&backends);
        members[7] = members[7].clone().plan(plan([Stage::per_hour(10_000)]));
        let layer = rollout(plan([Stage::per_hour(20)])).pool(members).build().unwrap();
        trickle(&layer.layer(Backend::instant()), 0, gap, HOUR).await;
        let mut counts = counts(&backends);
        assert!(large.contains(&counts[7]), "{counts:?}");
        counts.remove(7);
        assert!(counts.iter().all(|count| small.contains(count)), "{counts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_warm_member_in_a_thousand_takes_all_the_overflow_until_it_is_paused() {
    let (backends, shared) = (backends(1_000), Backend::instant());
    let layer = eager().plan(daily()).pool(members(&backends)).build().unwrap();
    let (client, warm) = (layer.layer(shared.clone()), layer.handle().member("500").unwrap());
    warm.finish();
    send_all(&client, 0..12_000).await;
    assert_eq!((backends[500].count(), backends[0].count(), shared.count()), (2_010, 10, 0));
    warm.pause();
    send_all(&client, 0..100).await;
    assert_eq!((backends[500].count(), shared.count()), (2_010, 100));
}

#[tokio::test(start_paused = true)]
async fn a_member_that_fails_or_is_not_ready_holds_up_no_other() {
    let ((failing, fails), shared) = (switchable(), Backend::instant());
    let backends = [failing, Backend::instant(), Backend::instant(), Backend::instant()];
    let layer = eager().plan(daily()).pool(members(&backends)).build().unwrap();
    fails.store(true, SeqCst);
    backends[1].set_ready(false);
    backends[2].set_broken(true);
    for request in 0..100 {
        let _ = send(&layer.layer(shared.clone()), request).await;
    }
    assert_eq!((counts(&backends), shared.count()), (vec![5, 0, 0, 10], 85));
    let status = |name| layer.handle().member(name).unwrap().snapshot().status;
    assert_eq!(
        [status("0"), layer.handle().snapshot().status],
        [Status::Unhealthy, Status::Unhealthy]
    );
    assert_eq!(status("1"), Status::NeedsVolume);
}

#[tokio::test(start_paused = true)]
async fn members_come_and_go_while_requests_are_in_flight() {
    let (slow, late, shared) = (Backend::taking(SECOND), Backend::instant(), Backend::instant());
    let layer = eager().plan(daily()).pool([]).build().unwrap();
    let client = layer.layer(shared.clone());
    send_all(&client, [0]).await;
    layer.add_member(Member::new("slow", slow.clone())).unwrap();
    let in_flight = spawn_all(&client, 1..4);
    sleep(ms(1)).await;
    assert!(
        layer.remove_member("slow").await.unwrap() && !layer.remove_member("slow").await.unwrap()
    );
    layer.add_member(Member::new("late", late.clone())).unwrap();
    send_all(&client, 4..6).await;
    assert!(answers(in_flight).await.iter().all(Result::is_ok));
    assert_eq!([shared, slow, late].map(|it| it.requests()), [vec![0], vec![1, 2, 3], vec![4, 5]]);
    assert_eq!(layer.handle().members().join(","), "late");
}

#[tokio::test(start_paused = true)]
async fn a_member_that_cannot_be_added_says_why() {
    let layer = eager().pool([Member::new("a", ())]).build().unwrap();
    let refusal = |name: &str| layer.add_member(Member::new(name, ())).unwrap_err().to_string();
    assert!(refusal("a").contains("not in the pool yet"));
    assert!(refusal("").contains("0 bytes") && refusal(&"x".repeat(10_000)).len() < 200);
    layer.handle().shutdown().await.unwrap();
    assert!(refusal("b").contains("shut down"));
    let single = eager().dedicated(()).build().unwrap();
    assert!(single.add_member(Member::new("a", ())).unwrap_err().to_string().contains("a pool"));
}

#[tokio::test(start_paused = true)]
async fn a_share_is_of_all_requests() {
    let backends = backends(3);
    let layer = rollout(plan([Stage::percent(10.0)])).pool(members(&backends)).build().unwrap();
    send_all(&layer.layer(Backend::instant()), 0..10_000).await;
    assert!(
        counts(&backends).iter().all(|it| (900..1_100).contains(it)),
        "{:?}",
        counts(&backends)
    );
}

#[tokio::test(start_paused = true)]
async fn a_sticky_user_keeps_one_member_and_a_new_member_takes_only_its_share() {
    let backends = backends(5);
    let builder = rollout(plan([Stage::percent(5.0)])).sticky_by(|user: &u64| *user);
    let layer = builder.pool(members(&backends[..4])).build().unwrap();
    layer.handle().finish();
    let client = layer.layer(Backend::instant());
    let homes = async || {
        let before = counts(&backends);
        send_all(&client, 0..4_000).await;
        let users = |index: usize| backends[index].requests().split_off(before[index]);
        let homes =
            (0..5).flat_map(|index| users(index).into_iter().map(move |user| (user, index)));
        homes.collect::<BTreeMap<_, _>>()
    };
    let first = homes().await;
    assert_eq!((first.len(), &first), (4_000, &homes().await));

    layer.add_member(Member::new("new", backends[4].clone())).unwrap();
    let second = homes().await;
    let changed: Vec<_> = second.iter().filter(|(user, home)| first[user] != **home).collect();
    assert!((140..260).contains(&changed.len()), "{}", changed.len());
    assert!(changed.iter().all(|(_, home)| **home == 4));
}

#[tokio::test(start_paused = true)]
async fn with_keys_a_member_is_warm_for_each_key_by_itself() {
    let (backends, shared) = (backends(2), Backend::instant());
    let builder = eager().plan(daily()).key(|key: &u64| *key);
    let layer = builder.pool(members(&backends)).build().unwrap();
    layer.handle().member("0").unwrap().for_key(1).unwrap().finish();
    send_all(&layer.layer(shared.clone()), [1, 2].repeat(50)).await;
    assert_eq!((counts(&backends), shared.requests()), (vec![40 + 10, 10 + 10], vec![2; 30]));

    layer.handle().report(Signal::Bounce, 7);
    let status =
        |member, key| layer.handle().member(member)?.for_key(key).map(|it| it.snapshot().status);
    assert_ne!(status("1", 2), Some(Status::Unhealthy));
    layer.handle().report(Signal::Bounce, 70);
    assert_eq!(status("1", 2), Some(Status::Unhealthy));
}

#[tokio::test(start_paused = true)]
async fn pausing_the_pool_holds_every_member_and_resuming_it_leaves_their_own_pauses() {
    let backends = backends(3);
    let builder = eager().plan(daily().advance(Advance::Calendar));
    let layer = builder.pool(members(&backends[..2])).build().unwrap();
    let (handle, client) = (layer.handle(), layer.layer(Backend::instant()));
    handle.member("0").unwrap().pause();
    handle.pause();
    layer.add_member(Member::new("added", backends[2].clone())).unwrap();
    sleep(3 * DAY).await;
    send_all(&client, 0..100).await;
    assert_eq!(handle.member("1").unwrap().snapshot().status, Status::Paused);
    handle.resume();
    send_all(&client, 0..100).await;
    assert_eq!(counts(&backends), [0, 10, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_new_plan_for_the_pool_leaves_members_with_their_own() {
    let own = Member::new("own", ()).plan(Plan::one_hour());
    let layer = eager().plan(daily()).pool([Member::new("plain", ()), own]).build().unwrap();
    layer.handle().replace_plan(plan([Stage::per_day(3)])).unwrap();
    layer.add_member(Member::new("later", ())).unwrap();
    let stages = |name| layer.handle().member(name).unwrap().snapshot().stage_count;
    assert_eq!(["plain", "own", "later"].map(stages), [1, 6, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_doubt_fades_once_a_warm_member_leaves_nothing_to_compare_with() {
    let (doubted, fails) = switchable();
    let builder =
        rollout(Plan::one_hour().start_at(3)).health(Health::default().judge_against_shared());
    let layer = builder.pool(members(&[Backend::instant(), doubted.clone()])).build().unwrap();
    let (client, handle) = (layer.layer(Backend::instant()), layer.handle().member("1").unwrap());
    while handle.snapshot().status != Status::WorseThanShared {
        fails.store(doubted.count() % 30 == 29, SeqCst);
        trickle(&client, 0, ms(100), ms(100)).await;
    }
    fails.store(false, SeqCst);
    layer.handle().member("0").unwrap().finish();
    trickle(&client, 0, ms(100), HOUR).await;
    assert_eq!(handle.snapshot().status, Status::Finished);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_cap_is_exceeded_and_no_request_lost_while_threads_change_the_pool() {
    let (backends, shared) = (backends(200), Backend::instant());
    let builder = eager().plan(daily()).key(|it: &u64| it % 3).overall_cap(Stage::per_day(25));
    let layer = builder.pool([]).build().unwrap();
    let requests = spawn_all(&layer.layer(shared.clone()), 0..20_000);
    for (index, member) in members(&backends).into_iter().enumerate() {
        layer.add_member(member).unwrap();
        layer.remove_member(&index.wrapping_sub(5).to_string()).await.unwrap();
        layer.handle().snapshot();
    }
    assert!(answers(requests).await.iter().all(Result::is_ok));
    send_all(&layer.layer(shared.clone()), 0..1_000).await;
    let counts = counts(&backends);
    assert_eq!(
        (counts.iter().max(), counts.iter().sum::<usize>() + shared.count()),
        (Some(&25), 21_000)
    );
}
