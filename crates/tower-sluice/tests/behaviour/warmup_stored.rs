//! What a file keeps of keys, pools and rollouts, and in which version.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use tokio::time::sleep;
use tower::Layer;
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Health, Member, Plan, Signal, Stage, Status, store::FileStore},
};

use crate::{
    support::*,
    warmup_file::Host,
    warmup_keys::keyed,
    warmup_plan::daily,
    warmup_rollout::rollout,
    warmup_routing::{Rig, eager, plan},
};

fn version(host: &Host) -> u64 {
    let text = fs::read_to_string(&host.path).unwrap();
    let header: serde_json::Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    header["version"].as_u64().unwrap()
}

#[tokio::test(start_paused = true)]
async fn version_2_is_written_only_for_what_an_older_release_would_get_wrong() {
    let rolls_back = || Health::default().roll_back_after(1);
    let judges = Health::default().judge_against_shared();
    for (builder, complaints, expected) in [
        (rollout(Plan::default()), 5, 1),
        (rollout(Plan::default()).health(rolls_back().watch_after_end()), 0, 1),
        (rollout(Plan::default()).health(rolls_back()), 5, 2),
        (rollout(Plan::default()).health(judges), 0, 2),
        (rollout(Plan::one_hour()), 0, 2),
    ] {
        let host = Host::new();
        let rig = host.boot(builder).await;
        trickle(&rig.client, 0, ms(100), 2 * MINUTE).await;
        rig.handle.report(Signal::Complaint, complaints);
        rig.handle.shutdown().await.unwrap();
        assert_eq!(version(&host), expected);
    }
}

fn fixture_plan() -> Plan {
    plan([Stage::percent(10.0), Stage::percent(50.0).and_per_hour(5_000)]).min_successes(1_000)
}

#[tokio::test(start_paused = true)]
async fn version_2_of_the_format_opens_whole() {
    let host = Host::new();
    fs::write(&host.path, include_bytes!("../fixtures/warmup-v2.state")).unwrap();
    sleep(MINUTE).await;
    let (_, handle) =
        keyed(host.stored(rollout(fixture_plan()).name("region")), &Backend::instant());
    let going = handle.peek(1).await.unwrap().unwrap();
    assert_eq!((going.stage, going.percent, going.windows[0].sent), (1, Some(50.0), 471));
    assert_eq!(going.status, Status::NeedsSuccesses(529));
    assert!((going.comparison.unwrap().slower_share - 0.140).abs() < 0.001);
    let failed = handle.peek(2).await.unwrap().unwrap();
    assert_eq!((failed.status, failed.setbacks), (Status::RolledBack, 1));
}

#[tokio::test(start_paused = true)]
async fn a_stage_that_was_set_late_in_a_window_and_then_paused_still_opens() {
    let host = Host::new();
    let rig = host.boot(eager().plan(daily())).await;
    sleep(23 * HOUR).await;
    rig.handle.set_stage(2).unwrap();
    rig.handle.pause();
    sleep(2 * HOUR).await;
    rig.handle.shutdown().await.unwrap();
    assert_eq!(host.boot(eager().plan(daily())).await.stage(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_process_for_each_ten_second_campaign_advances_a_stage_a_day() {
    let (host, mut stages) = (Host::new(), Vec::new());
    for _ in 0..6 {
        let rig = host.boot(rollout(Plan::default())).await;
        stages.push(rig.stage());
        trickle(&rig.client, 0, ms(2), 10 * SECOND).await;
        rig.handle.shutdown().await.unwrap();
        sleep(DAY).await;
    }
    assert_eq!((stages, version(&host)), (vec![0, 0, 1, 2, 3, 4], 1));
}

#[tokio::test(start_paused = true)]
async fn members_and_overall_caps_carry_on_after_a_restart_until_they_are_forgotten() {
    let (host, dedicated) = (Host::new(), Backend::instant());
    let run = async |forget: bool| {
        let builder = host.stored(eager().plan(daily()).overall_cap(Stage::per_day(15)));
        let members = ["a", "b"].map(|name| Member::new(name, dedicated.clone()));
        let layer = builder.key(|key: &u64| *key).pool(members).build().unwrap();
        for key in 0..2 {
            trickle(&layer.layer(Backend::instant()), key, ms(10), 3 * SECOND).await;
        }
        if forget {
            assert!(layer.handle().forget_member("a").await.is_err());
            layer.remove_member("a").await.unwrap();
            assert!(layer.handle().forget_member("a").await.unwrap());
        }
        layer.handle().shutdown().await.unwrap();
        dedicated.count()
    };
    assert_eq!([run(false).await, run(true).await, run(false).await], [30, 30, 45]);
    assert_eq!(version(&host), 1);
}

#[tokio::test(start_paused = true)]
async fn only_keys_that_sent_are_stored_and_they_can_be_looked_at_and_forgotten() {
    let (host, dedicated) = (Host::new(), Backend::instant());
    let (client, handle) = keyed(host.stored(eager().plan(daily())), &dedicated);
    for key in [1, 2] {
        trickle(&client, key, ms(10), SECOND).await;
    }
    dedicated.set_ready(false);
    for key in 100..300 {
        trickle(&client, key, ms(10), ms(10) * (1 + key as u32 % 4)).await;
    }
    handle.for_key("gmial").unwrap().sync().await.unwrap();
    handle.shutdown().await.unwrap();

    let (_, handle) = keyed(host.stored(eager().plan(daily())), &dedicated);
    assert_eq!(handle.keys().await.unwrap(), ["1", "2"]);
    assert_eq!(handle.peek(1).await.unwrap().unwrap().windows[0].sent, 10);
    assert_eq!((handle.peek(3).await.unwrap(), handle.key_count()), (None, 0));
    let held = handle.for_key(1).unwrap();
    held.sync().await.unwrap();
    assert!(handle.forget(1).await.unwrap() && handle.forget(2).await.unwrap());
    held.pause();
    held.sync().await.unwrap();
    handle.shutdown().await.unwrap();
    assert!(handle.forget(1).await.unwrap_err().to_string().contains("shut down"));
    assert!(!fs::read_to_string(&host.path).unwrap().contains("\"key\":\""));
}

#[cfg(unix)]
#[tokio::test(start_paused = true)]
async fn two_thousand_busy_keys_write_under_a_megabyte_a_second() {
    use std::os::unix::fs::MetadataExt;

    let (host, dedicated) = (Host::new(), Backend::instant());
    let (client, handle) = keyed(host.stored(eager()), &dedicated);
    let _keys: Vec<_> = (0..2_000).map(|key| handle.for_key(key)).collect();
    handle.sync().await.unwrap();
    let stamp =
        || fs::metadata(&host.path).map(|it| (it.ino(), it.modified().unwrap(), it.len())).unwrap();
    let (mut last, mut written) = (stamp(), 0);
    for key in (0..2_000).cycle().take(4_000) {
        trickle(&client, key, ms(10), ms(10)).await;
        if std::mem::replace(&mut last, stamp()) != last {
            written += last.2;
        }
    }
    assert!((1_000_000..40_000_000).contains(&written), "{written} bytes in 40 s");
    assert_eq!(dedicated.count(), 4_000);
}

#[tokio::test(start_paused = true)]
async fn two_layers_with_one_name_in_one_store_are_told_the_remedy() {
    let (logs, host) = (Logs::capture(), Host::new());
    let store = FileStore::open(&host.path).unwrap();
    let layer =
        |name| WarmupRoutingLayer::builder().name(name).store(store.clone()).dedicated(()).build();
    let (first, _other) = (layer("default").unwrap(), layer("other"));
    first.handle().shutdown().await.unwrap();
    let _successor = layer("default");
    assert_eq!(logs.lines_with("ERROR").len(), 0);
    let _rival = layer("default");
    assert_eq!(logs.lines_with("its own `.name(..)`").len(), 1);
}

/// Tokio's clock is paused, so to the layer a sleep of the thread is one of the machine.
#[tokio::test(start_paused = true)]
async fn a_machine_that_slept_and_restarts_exceeds_no_cap_in_wall_time() {
    const WINDOW: Duration = Duration::from_secs(3);
    let host = Host::new();
    let boot = || {
        let builder = eager().plan(plan([Stage::per(10, WINDOW)]));
        Rig::new(builder.store(FileStore::open(&host.path).unwrap()))
    };
    let (started, mut rig, mut sent) = (SystemTime::now(), boot(), 0);
    rig.handle.sync().await.unwrap();
    std::thread::sleep(WINDOW + ms(100));
    for _ in 0..2 {
        trickle(&rig.client, 0, ms(1), ms(50)).await;
        rig.handle.shutdown().await.unwrap();
        sent += std::mem::replace(&mut rig, boot()).dedicated.count();
    }
    // The first window was slept through. A slow run may reach further ones.
    let windows = (started.elapsed().unwrap() + ms(100)).div_duration_f64(WINDOW) as usize;
    assert!((10..=10 * windows).contains(&sent), "{sent} in {windows} windows");
}
