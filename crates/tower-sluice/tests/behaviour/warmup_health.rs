//! Resting, probing and stepping back.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tower_sluice::warmup::{Advance, Health, Plan, Signal, Stage, Status};

use crate::{
    support::*,
    warmup_routing::{Rig, eager},
};

fn roomy() -> Plan {
    Plan::exponential(Stage::per_hour(1_000), 2.0, 5).unwrap().min_stage_length(HOUR).start_at(2)
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_fails_every_call_is_rested_and_probed_and_the_stage_is_held() {
    let failing = Backend::new(|call| (Duration::ZERO, call.at > 2 * HOUR));
    let (logs, rig) =
        (Logs::capture(), Rig::with(eager().plan(roomy().advance(Advance::Calendar)), failing));
    trickle(&rig.client, 0, SECOND, 2 * HOUR).await;
    let seconds: Vec<_> = rig.dedicated.times().iter().map(Duration::as_secs).collect();
    assert_eq!(seconds[..11], [0, 1, 2, 3, 4, 34, 94, 214, 454, 934, 1_414]);
    assert_eq!((rig.stage(), rig.handle.snapshot().status), (2, Status::Unhealthy));

    trickle(&rig.client, 0, SECOND, 10 * MINUTE).await;
    assert_eq!(rig.offer(50).await, 50);
    assert_eq!(
        (logs.lines_with("is unhealthy").len(), logs.lines_with("has recovered").len()),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn probes_go_one_at_a_time() {
    let rig = Rig::with(eager().plan(roomy()), Backend::new(|call| (SECOND, call.request == 1)));
    send_all(&rig.client, [0; 5]).await;
    sleep(MINUTE).await;
    for expected in [6, 7, 8, 18] {
        send_all(&rig.client, [1; 10]).await;
        assert_eq!(rig.dedicated.count(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_failures_change_nothing() {
    let rig = Rig::with(
        eager().plan(roomy()),
        Backend::new(|call| (Duration::ZERO, call.request % 5 != 0)),
    );
    assert_eq!(rig.offer(500).await, 500);
}

#[tokio::test(start_paused = true)]
async fn calls_that_hang_until_they_are_dropped_are_failures() {
    let rig = Rig::with(eager().plan(roomy()), Backend::taking(DAY));
    for (patience, status) in [(ms(10), Status::NeedsVolume), (2 * SECOND, Status::Unhealthy)] {
        for _ in 0..5 {
            timeout(patience, send(&rig.client, 0)).await.unwrap_err();
        }
        assert_eq!(rig.handle.snapshot().status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn trouble_that_persists_steps_the_plan_back() {
    let builder = eager().plan(roomy()).health(Health::default().step_back_after(HOUR));
    let rig = Rig::with(builder, Backend::new(|_| (Duration::ZERO, false)));
    for expected in [2, 1, 0, 0] {
        trickle(&rig.client, 0, 10 * SECOND, 50 * MINUTE).await;
        assert_eq!(rig.stage(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn late_signals_undo_a_met_stage_and_step_back_if_they_go_on() {
    for (signal, tolerated) in [(Signal::Bounce, 200), (Signal::Complaint, 12)] {
        let rig = Rig::new(eager().plan(roomy()));
        assert_eq!(rig.offer(4_000).await, 4_000);
        rig.handle.report(signal, tolerated);
        assert_eq!(rig.handle.snapshot().status, Status::AdvancesIn(HOUR));
        rig.handle.report(signal, 1);
        assert_eq!(rig.handle.snapshot().status, Status::Unhealthy);

        sleep(7 * HOUR).await;
        assert_eq!(
            (rig.offer(10).await, rig.stage(), rig.handle.snapshot().status),
            (10, 2, Status::NeedsVolume)
        );
        rig.handle.report(signal, 1_000);
        assert_eq!(rig.stage(), 1);
    }
}
