//! How a plan moves through its stages.

use tokio::time::sleep;
use tower_sluice::warmup::{Ending, Plan, Stage, Status};

use crate::{
    support::*,
    warmup_routing::{Rig, eager, plan},
};

pub fn daily() -> Plan {
    Plan::exponential(Stage::per_day(10), 2.0, 8).unwrap()
}

#[test]
fn the_default_plan_has_fourteen_stages_that_grow_by_half() {
    let default = Plan::default();
    assert_eq!(
        default,
        Plan::exponential(Stage::per_day(1_000).and_per_hour(200), 1.5, 14).unwrap()
    );
    assert_eq!(default.stages()[2], Stage::per_day(2_250).and_per_hour(450));
}

#[tokio::test(start_paused = true)]
async fn hourly_and_daily_caps_both_hold() {
    let rig =
        Rig::new(eager().plan(plan([Stage::per_day(25).and_per_hour(10), Stage::per_hour(30)])));
    trickle(&rig.client, 0, MINUTE, DAY + 2 * HOUR).await;
    let per_hour = rig.dedicated_per(HOUR);
    assert_eq!((&per_hour[..4], &per_hour[23..]), (&[10, 10, 5, 0][..], &[0, 30, 30][..]));
}

#[tokio::test(start_paused = true)]
async fn a_stage_is_met_at_ninety_percent_and_ends_at_the_boundary_after_its_minimum_length() {
    let stages = plan([Stage::per(10, MINUTE), Stage::per(20, MINUTE)]);
    let rig = Rig::new(eager().plan(stages.min_stage_length(150 * SECOND)));
    rig.offer(8).await;
    assert_eq!(rig.handle.snapshot().status, Status::NeedsVolume);
    rig.offer(1).await;
    assert_eq!(rig.handle.snapshot().status, Status::AdvancesIn(3 * MINUTE));
    sleep(3 * MINUTE - ms(1)).await;
    assert_eq!(rig.stage(), 0);
    sleep(ms(1)).await;
    assert_eq!((rig.stage(), rig.offer(30).await), (1, 20));
}

#[tokio::test(start_paused = true)]
async fn only_successes_meet_a_stage() {
    let rig = Rig::with(eager().plan(daily()), Backend::new(|call| (ms(1), call.request > 1)));
    assert_eq!(rig.offer(20).await, 10);
    sleep(DAY).await;
    assert_eq!(rig.stage(), 0);
}

#[tokio::test(start_paused = true)]
async fn successes_count_even_if_they_are_answered_after_their_window() {
    let stages = plan([Stage::per(10, SECOND), Stage::per(20, SECOND)]).min_stage_length(SECOND);
    let rig = Rig::with(eager().plan(stages), Backend::taking(ms(1_500)));
    let tasks = spawn_all(&rig.client, 0..10);
    sleep(ms(1_200)).await;
    assert_eq!(rig.stage(), 0);
    answers(tasks).await;
    sleep(ms(500)).await;
    assert_eq!(rig.stage(), 1);
}

#[tokio::test(start_paused = true)]
async fn traffic_on_monday_wednesday_and_friday_is_three_stages() {
    let rig = Rig::new(eager().plan(daily()));
    for _ in 0..3 {
        rig.offer(100).await;
        sleep(2 * DAY).await;
    }
    assert_eq!((rig.stage(), rig.dedicated_per(DAY)), (3, vec![10, 0, 20, 0, 40]));
}

#[tokio::test(start_paused = true)]
async fn at_the_end_all_traffic_goes_dedicated_or_the_last_cap_stays() {
    for (ending, expected) in [(Ending::AllDedicated, 100), (Ending::KeepLastCap, 10)] {
        let rig = Rig::new(eager().plan(plan([Stage::per_day(10)]).ending(ending)));
        assert_eq!(rig.offer(100).await, 10);
        for _ in 0..2 {
            sleep(DAY).await;
            assert_eq!(rig.offer(100).await, expected);
            assert_eq!((rig.stage(), rig.handle.snapshot().status), (1, Status::Finished));
        }
    }
}
