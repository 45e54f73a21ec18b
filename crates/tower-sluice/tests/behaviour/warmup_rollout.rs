//! Rollouts: stages by share, sticky users, judging against shared, and the way back.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::time::sleep;
use tokio_test::{assert_pending, assert_ready_ok, task};
use tower::{Layer, ServiceExt};
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Builder, Ending, Health, Plan, Signal, Stage, Status},
};

use crate::{
    support::*,
    warmup_routing::{Rig, plan},
};

pub fn rollout(plan: Plan) -> Builder {
    WarmupRoutingLayer::builder().plan(plan).seed(1)
}

fn shares() -> Plan {
    plan([10.0, 25.0, 50.0].map(Stage::percent)).min_stage_length(MINUTE)
}

/// A backend that fails while the flag is set.
pub fn switchable() -> (Backend, Arc<AtomicBool>) {
    let fails = Arc::new(AtomicBool::new(false));
    let flag = fails.clone();
    (Backend::new(move |_| (ms(0), !flag.load(SeqCst))), fails)
}

fn against(health: Health, dedicated: Backend, shared: Backend) -> Rig {
    let builder = rollout(shares()).health(health.judge_against_shared());
    let layer = builder.dedicated(dedicated.clone()).build().unwrap();
    Rig { client: layer.layer(shared.clone()), handle: layer.handle(), dedicated, shared }
}

#[tokio::test(start_paused = true)]
async fn the_plan_for_an_hour_sends_each_share_for_ten_minutes() {
    let rig = Rig::new(rollout(Plan::one_hour()));
    trickle(&rig.client, 0, ms(20), 70 * MINUTE).await;
    let sent = rig.dedicated_per(10 * MINUTE);
    let expected = [1, 5, 10, 25, 50, 75, 100].map(|percent| 300 * percent);
    let is_near =
        |(sent, expected): (&usize, usize)| sent.abs_diff(expected) < 4 * expected.isqrt();
    assert!(sent.len() == 7 && sent.iter().zip(expected).all(is_near), "{sent:?}");
    assert_eq!(rig.handle.snapshot().status, Status::Finished);
}

#[tokio::test(start_paused = true)]
async fn a_share_needs_its_time_and_its_successes_and_a_pause_adds_to_neither() {
    let rig = Rig::new(rollout(plan([Stage::percent(100.0)]).min_stage_length(HOUR)));
    rig.offer(99).await;
    sleep(DAY).await;
    assert_eq!(rig.handle.snapshot().status, Status::NeedsSuccesses(1));
    rig.offer(1).await;
    sleep(ms(1)).await;
    assert_eq!(rig.stage(), 1);

    rig.handle.set_stage(0).unwrap();
    rig.offer(100).await;
    sleep(20 * MINUTE).await;
    rig.handle.pause();
    sleep(DAY).await;
    rig.handle.resume();
    assert_eq!(rig.handle.snapshot().status, Status::AdvancesIn(40 * MINUTE));
}

#[tokio::test(start_paused = true)]
async fn caps_hold_beside_a_share_also_when_the_stage_changes_in_the_middle_of_a_window() {
    let stages = [Stage::percent(50.0).and_per_hour(150), Stage::percent(80.0).and_per_hour(200)];
    let rig = Rig::new(rollout(plan(stages).min_stage_length(MINUTE).ending(Ending::KeepLastCap)));
    trickle(&rig.client, 0, ms(100), 2 * HOUR).await;
    assert_eq!(rig.dedicated_per(MINUTE)[..2], [150, 50]);
    assert_eq!(
        (rig.dedicated_per(HOUR), rig.handle.snapshot().percent),
        (vec![200, 200], Some(80.0))
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_plan_carries_on_at_no_higher_share() {
    let rig = Rig::new(rollout(shares().start_at(1)));
    rig.handle.replace_plan(plan([5.0, 15.0, 20.0, 30.0].map(Stage::percent))).unwrap();
    assert_eq!(rig.handle.snapshot().percent, Some(20.0));
}

#[test]
fn bad_rollout_settings_are_named() {
    for percent in [0.0, -1.0, 100.1, f64::NAN] {
        assert_eq!(
            Plan::new([Stage::percent(percent)]).unwrap_err().setting(),
            "stages[0].percent"
        );
    }
    let health = |health| rollout(shares()).health(health);
    for (builder, setting) in [
        (rollout(shares().min_successes(0)), "min_successes"),
        (health(Health::default().roll_back_after(0)), "roll_back_after"),
        (health(Health::default().max_failure_ratio(1.0)), "max_failure_ratio"),
        (health(Health::default().max_latency_ratio(f64::NAN)), "max_latency_ratio"),
        (rollout(shares()).overall_cap(Stage::per_day(5)), "overall_cap"),
    ] {
        assert_eq!(builder.dedicated(()).build().unwrap_err().setting(), setting);
    }
}

/// Which of the first `count` users are on dedicated at `stage`.
async fn moved(name: &str, seed: u64, stage: usize, count: u64) -> BTreeSet<u64> {
    let dedicated = Backend::instant();
    let builder = rollout(shares().start_at(stage)).name(name).seed(seed);
    let layer = builder.sticky_by(|user: &u64| *user).dedicated(dedicated.clone()).build().unwrap();
    send_all(&layer.layer(Backend::instant()), 0..count).await;
    dedicated.requests().into_iter().collect()
}

#[tokio::test(start_paused = true)]
async fn users_who_have_moved_stay_moved_and_another_rollout_picks_others() {
    let (tenth, quarter) = (moved("eu", 1, 0, 10_000).await, moved("eu", 2, 1, 10_000).await);
    assert!(tenth.is_subset(&quarter));
    assert!((900..1_100).contains(&tenth.len()) && (2_350..2_650).contains(&quarter.len()));
    let in_both = quarter.intersection(&moved("cache", 1, 1, 10_000).await).count();
    assert!((540..710).contains(&in_both), "{in_both}");
}

#[tokio::test(start_paused = true)]
async fn the_hash_is_the_documented_one_in_every_release() {
    assert_eq!(Vec::from_iter(moved("eu", 1, 0, 100).await), [3, 14, 42, 46, 48, 50, 60, 65]);
}

#[tokio::test(start_paused = true)]
async fn a_slower_backend_is_stepped_back_from_and_then_rolled_back() {
    let logs = Logs::capture();
    let dedicated =
        Backend::new(|call| (if call.at < 80 * SECOND { ms(10) } else { ms(15) }, true));
    let rig = against(Health::default().roll_back_after(3), dedicated, Backend::taking(ms(10)));
    let mut seen = Vec::new();
    for _ in 0..900 {
        trickle(&rig.client, 0, ms(10), SECOND).await;
        let snapshot = rig.handle.snapshot();
        seen.push((snapshot.stage, snapshot.status));
    }
    assert!(seen.contains(&(1, Status::WorseThanShared)) && seen.contains(&(0, Status::Unhealthy)));
    assert!(seen.iter().all(|(stage, _)| *stage <= 1));
    assert_eq!((seen.last(), rig.offer(100).await), (Some(&(0, Status::RolledBack)), 0));
    assert_eq!(logs.lines_with("rolled back").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_slower_backend_passes_if_that_is_tolerated() {
    let health = Health::default().max_latency_ratio(2.0);
    let rig = against(health, Backend::taking(ms(15)), Backend::taking(ms(10)));
    trickle(&rig.client, 0, ms(10), 4 * MINUTE).await;
    assert_eq!(rig.handle.snapshot().status, Status::Finished);
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_both_backends_is_no_setback_and_one_of_dedicated_is() {
    let down = |span: std::ops::Range<Duration>| {
        Backend::new(move |call| (ms(0), !span.contains(&call.at)))
    };
    let (health, outage) = (Health::default().roll_back_after(1), 30 * SECOND..90 * SECOND);
    for (shared, status) in
        [(down(outage.clone()), Status::Finished), (Backend::instant(), Status::RolledBack)]
    {
        let rig = against(health.clone(), down(outage.clone()), shared);
        trickle(&rig.client, 0, ms(10), 5 * MINUTE).await;
        assert_eq!(rig.handle.snapshot().status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn short_outages_of_both_backends_are_no_setback_even_when_shared_has_little_traffic() {
    let down = || Backend::new(|call| (ms(0), !(30..35).contains(&(call.at.as_secs() % 40))));
    for percent in [50.0, 75.0, 90.0] {
        let rig = against(Health::default().roll_back_after(1), down(), down());
        rig.handle.replace_plan(plan([Stage::percent(percent)])).unwrap();
        trickle(&rig.client, 0, ms(100), 20 * MINUTE).await;
        assert_eq!(rig.handle.snapshot().setbacks, 0, "{percent}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_backend_is_rolled_back_even_beside_a_flaky_one() {
    let flaky = Backend::new(|call| (ms(0), call.at.as_millis() % 800 != 0));
    let rig =
        against(Health::default().roll_back_after(3), Backend::new(|_| (ms(0), false)), flaky);
    trickle(&rig.client, 0, ms(100), 5 * MINUTE).await;
    assert_eq!(rig.handle.snapshot().status, Status::RolledBack);
    assert!(rig.dedicated.count() < 20, "{}", rig.dedicated.count());
}

#[tokio::test(start_paused = true)]
async fn after_the_end_bounces_in_one_rest_are_one_setback_and_old_ones_are_forgotten() {
    let health = Health::default().watch_after_end().roll_back_after(3);
    let rig = Rig::new(rollout(shares()).health(health));
    rig.handle.finish();
    (0..9).for_each(|_| rig.handle.report(Signal::Bounce, 1));
    assert_eq!(rig.handle.snapshot().setbacks, 1);
    trickle(&rig.client, 0, HOUR, 2 * DAY).await;
    rig.handle.report(Signal::Bounce, 10);
    assert_eq!((rig.stage(), rig.handle.snapshot().status), (3, Status::Unhealthy));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_lasts_until_the_restart() {
    let (dedicated, fails) = switchable();
    let builder = rollout(shares().start_at(1)).health(Health::default().roll_back_after(3));
    let rig = Rig::with(builder, dedicated);
    fails.store(true, SeqCst);
    trickle(&rig.client, 0, ms(100), HOUR).await;
    // Five failures, and a failed probe after each of two rests.
    assert_eq!((rig.dedicated.count(), rig.handle.snapshot().setbacks), (7, 3));

    fails.store(false, SeqCst);
    rig.handle.resume();
    rig.handle.finish();
    assert_eq!((rig.offer(100).await, rig.handle.snapshot().status), (0, Status::RolledBack));
    rig.handle.restart();
    assert_eq!((rig.stage(), rig.handle.snapshot().setbacks), (1, 0));
    trickle(&rig.client, 0, ms(100), 3 * MINUTE).await;
    rig.handle.restart();
    assert_eq!(rig.handle.snapshot().status, Status::Finished);
}

#[tokio::test(start_paused = true)]
async fn setbacks_are_forgotten_once_their_stage_is_passed() {
    let (dedicated, fails) = switchable();
    let rig = Rig::with(rollout(shares()).health(Health::default().roll_back_after(2)), dedicated);
    for stage in 0..3 {
        fails.store(true, SeqCst);
        trickle(&rig.client, 0, ms(10), 5 * SECOND).await;
        assert_eq!((rig.stage(), rig.handle.snapshot().setbacks), (stage, 1));
        fails.store(false, SeqCst);
        while rig.stage() == stage {
            trickle(&rig.client, 0, ms(10), SECOND).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn after_the_end_shared_is_the_fallback_only_if_health_is_still_watched() {
    for (watch, failed) in [(false, 100), (true, 5)] {
        let (dedicated, fails) = switchable();
        let health = if watch { Health::default().watch_after_end() } else { Health::default() };
        let rig = Rig::with(rollout(shares()).health(health), dedicated);
        rig.handle.finish();
        fails.store(true, SeqCst);
        assert_eq!(rig.offer(100).await, failed);
        fails.store(false, SeqCst);
        sleep(MINUTE).await;
        assert_eq!((rig.offer(100).await, rig.handle.snapshot().status), (100, Status::Finished));
        rig.dedicated.set_ready(false);
        assert_eq!(task::spawn(send(&rig.client, 0)).poll().is_ready(), watch);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_after_the_end_wakes_callers_who_wait_for_a_hung_backend() {
    let rig = Rig::new(rollout(shares()));
    rig.handle.finish();
    rig.dedicated.set_ready(false);
    let mut callers = [(); 3].map(|()| task::spawn(rig.client.clone().oneshot(0)));
    callers.iter_mut().for_each(|caller| assert_pending!(caller.poll()));
    rig.handle.pause();
    for mut caller in callers {
        assert!(caller.is_woken());
        assert_ready_ok!(caller.poll());
    }
    assert_eq!(rig.shared.count(), 3);
}
