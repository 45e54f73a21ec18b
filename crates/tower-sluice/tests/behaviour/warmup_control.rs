//! Plans' options, and steering a warm-up through its handle.

use tokio::time::sleep;
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Advance, Ending, Plan, Stage, Status, Windows},
};

use crate::{
    support::*,
    warmup_plan::daily,
    warmup_routing::{Rig, eager, plan},
};

#[test]
fn the_presets_have_the_published_figures() {
    let (sendgrid, sparkpost, mailtrap) = (Plan::sendgrid(), Plan::sparkpost(), Plan::mailtrap());
    let ends = |plan: &Plan| {
        (plan.stages().len(), plan.stages()[0].clone(), plan.stages().last().unwrap().clone())
    };
    assert_eq!(ends(&sendgrid), (42, Stage::per_hour(20), Stage::per_hour(19_601_056)));
    assert_eq!(ends(&sparkpost), (29, Stage::per_day(200), Stage::per_day(10_000_000)));
    assert_eq!(
        ends(&mailtrap),
        (21, Stage::per_day(300).and_per_hour(60), Stage::per_day(57_000).and_per_hour(11_400))
    );
    assert_eq!(sparkpost.stages()[27], Stage::per_day(7_500_000));
    for plan in [sendgrid, sparkpost, mailtrap] {
        let rises = |pair: &[Stage]| {
            pair[0].caps().iter().zip(pair[1].caps()).all(|(a, b)| a.limit < b.limit)
        };
        assert!(plan.stages().windows(2).all(rises));
    }
}

#[tokio::test(start_paused = true)]
async fn sendgrid_advances_by_the_calendar_and_starts_again_after_thirty_idle_days() {
    let rig = Rig::new(eager().plan(Plan::sendgrid()));
    sleep(5 * DAY).await;
    assert_eq!((rig.stage(), rig.offer(200).await), (5, 108));
    sleep(29 * DAY).await;
    assert_eq!(rig.stage(), 34);
    sleep(11 * DAY).await;
    assert_eq!((rig.stage(), rig.handle.snapshot().status), (0, Status::Idle));
    assert_eq!(rig.offer(200).await, 20);
    sleep(DAY).await;
    assert_eq!(rig.stage(), 1);
}

#[tokio::test(start_paused = true)]
async fn each_idle_spell_steps_back_even_from_the_end() {
    let rig = Rig::new(eager().plan(daily().step_back_when_idle(7 * DAY, 2)));
    rig.handle.finish();
    sleep(6 * DAY).await;
    assert_eq!(rig.offer(2_000).await, 2_000);
    sleep(6 * DAY).await;
    assert_eq!(rig.stage(), 8);
    sleep(9 * DAY).await;
    assert_eq!((rig.offer(2_000).await, rig.stage()), (160, 4));
}

#[tokio::test(start_paused = true)]
async fn sliding_windows_hold_over_every_span_and_still_fill() {
    for (windows, most) in [(Windows::Fixed, 200), (Windows::Sliding, 100)] {
        let rig = Rig::new(eager().plan(plan([Stage::per_hour(100)]).windows(windows)));
        sleep(59 * MINUTE).await;
        trickle(&rig.client, 0, ms(200), 3 * HOUR).await;
        let times = rig.dedicated.times();
        let in_the_hour_from =
            |start: &_| times.iter().filter(|&&at| (*start..*start + HOUR).contains(&at)).count();
        assert_eq!(times.iter().map(in_the_hour_from).max(), Some(most));
    }
    let sliding = plan([Stage::per_hour(1_000)]).windows(Windows::Sliding);
    let rig = Rig::new(WarmupRoutingLayer::builder().plan(sliding).seed(3));
    trickle(&rig.client, 0, SECOND, 10 * HOUR).await;
    assert!((9_700..=10_000).contains(&rig.dedicated.count()), "{}", rig.dedicated.count());
}

#[tokio::test(start_paused = true)]
async fn held_for_three_days_it_resumes_at_the_same_stage() {
    for advance in [Advance::Volume, Advance::Calendar] {
        let rig = Rig::new(eager().plan(daily().start_at(2).advance(advance)));
        assert_eq!(rig.offer(100).await, 40);
        rig.handle.pause();
        sleep(3 * DAY + HOUR).await;
        assert_eq!((rig.offer(10).await, rig.handle.snapshot().status), (0, Status::Paused));
        rig.handle.resume();
        assert_eq!((rig.stage(), rig.offer(100).await), (2, 40));
        sleep(DAY).await;
        assert_eq!(rig.stage(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn setting_the_stage_grants_no_second_budget() {
    let rig = Rig::new(eager().plan(daily()));
    assert_eq!(rig.offer(100).await, 10);
    for (stage, more) in [(0, 0), (2, 30), (1, 0), (2, 0)] {
        rig.handle.set_stage(stage).unwrap();
        assert_eq!(rig.offer(100).await, more);
    }
    assert_eq!(rig.handle.set_stage(8).unwrap_err().setting(), "stage");
}

#[tokio::test(start_paused = true)]
async fn finishing_applies_the_plans_ending() {
    let rig = Rig::new(eager().plan(daily().ending(Ending::KeepLastCap)));
    rig.handle.finish();
    assert_eq!(rig.offer(2_000).await, 1_280);
}

#[tokio::test(start_paused = true)]
async fn a_new_plan_carries_on_at_the_same_volume_with_what_was_sent() {
    let rig = Rig::new(eager().plan(daily().start_at(3)));
    assert_eq!(rig.offer(30).await, 30);
    rig.handle.replace_plan(plan([25, 70, 500].map(Stage::per_day))).unwrap();
    assert_eq!((rig.stage(), rig.offer(100).await), (1, 40));
    rig.handle.replace_plan(plan([Stage::per_hour(100)])).unwrap();
    assert_eq!((rig.stage(), rig.offer(100).await), (0, 30));
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_shows_each_window() {
    let rig = Rig::new(eager());
    rig.offer(30).await;
    sleep(70 * MINUTE).await;
    rig.offer(5).await;
    let snapshot = rig.handle.snapshot();
    let windows: Vec<_> = snapshot
        .windows
        .iter()
        .map(|it| (it.cap.window, it.cap.limit, it.sent, it.remaining, it.ends_in))
        .collect();
    assert_eq!(
        windows,
        [(HOUR, 200, 5, 195, 50 * MINUTE), (DAY, 1_000, 35, 965, DAY - 70 * MINUTE)]
    );
    assert_eq!(
        (snapshot.stage, snapshot.stage_count, snapshot.status),
        (0, 14, Status::NeedsVolume)
    );
}

#[tokio::test(start_paused = true)]
async fn a_stage_that_stalls_for_three_active_days_warns_once() {
    let (logs, rig) = (Logs::capture(), Rig::new(eager()));
    let mut warnings = Vec::new();
    for _ in 0..6 {
        trickle(&rig.client, 0, MINUTE, 5 * MINUTE).await;
        warnings.push(logs.lines_with("stalled").len());
        sleep(2 * DAY).await;
    }
    assert_eq!(warnings, [0, 0, 0, 1, 1, 1]);
}
