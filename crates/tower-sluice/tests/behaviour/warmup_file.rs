//! Restarts, with the file store.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tempfile::TempDir;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Builder, Plan, Stage, Status, Windows, store::FileStore},
};

use crate::{
    support::*,
    warmup_plan::daily,
    warmup_routing::{Rig, eager, plan},
};

const FIXTURE: &[u8] = include_bytes!("../fixtures/warmup-v1.state");

/// A directory, and a wall clock that moves with tokio's.
pub struct Host {
    _directory: TempDir,
    pub path: PathBuf,
    born: Instant,
}

impl Host {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            path: directory.path().join("warmup.state"),
            _directory: directory,
            born: Instant::now(),
        }
    }

    fn wall_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + 20_000 * DAY + self.born.elapsed()
    }

    pub fn stored(&self, builder: Builder) -> Builder {
        builder.store(FileStore::open(&self.path).unwrap()).wall_time(self.wall_time())
    }

    pub async fn boot(&self, builder: Builder) -> Rig {
        let rig = Rig::new(self.stored(builder));
        rig.handle.sync().await.unwrap();
        rig
    }

    /// Boots, offers `count` requests, and shuts down. Returns how many went dedicated.
    async fn run(&self, builder: Builder, count: u32) -> usize {
        let rig = self.boot(builder).await;
        offer_slowly(&rig, count).await;
        rig.handle.shutdown().await.unwrap();
        rig.dedicated.count()
    }
}

/// Paused time stands still while the file is written, so each lease is in by the next request.
async fn offer_slowly(rig: &Rig, count: u32) {
    trickle(&rig.client, 0, ms(10), ms(10) * count).await;
}

fn open_error(path: &Path) -> String {
    FileStore::open(path).unwrap_err().to_string()
}

#[tokio::test(start_paused = true)]
async fn after_four_of_ten_a_shutdown_leaves_six_and_a_crash_five() {
    let host = Host::new();
    assert_eq!(host.run(eager().plan(daily()), 4).await, 4);
    assert_eq!(host.run(eager().plan(daily()), 50).await, 6);

    let host = Host::new();
    offer_slowly(&host.boot(eager().plan(daily())).await, 4).await;
    assert_eq!(host.run(eager().plan(daily()), 50).await, 5);
}

#[tokio::test(start_paused = true)]
async fn the_stage_and_a_pause_survive_and_time_passes_while_the_process_is_down() {
    let host = Host::new();
    host.run(eager().plan(daily()), 50).await;
    sleep(DAY).await;
    let rig = host.boot(eager().plan(daily().start_at(5))).await;
    assert_eq!(rig.stage(), 1);
    rig.handle.pause();
    rig.handle.shutdown().await.unwrap();
    assert_eq!((rig.offer(5).await, rig.handle.snapshot().status), (0, Status::ShutDown));
    assert_eq!(host.boot(eager().plan(daily())).await.handle.snapshot().status, Status::Paused);
}

#[tokio::test(start_paused = true)]
async fn a_wall_clock_that_steps_back_grants_no_second_budget() {
    let (host, hourly) = (Host::new(), || eager().plan(plan([Stage::per_hour(10)])));
    assert_eq!(host.run(hourly(), 50).await, 10);
    let rig = Rig::new(host.stored(hourly()).wall_time(host.wall_time() - HOUR));
    trickle(&rig.client, 0, 10 * SECOND, 59 * MINUTE).await;
    assert_eq!(rig.dedicated.count(), 0);
    trickle(&rig.client, 0, 10 * SECOND, 10 * MINUTE).await;
    assert_eq!(rig.dedicated.count(), 10);
}

#[tokio::test(start_paused = true)]
async fn what_pacing_has_learned_survives() {
    let (host, paced) =
        (Host::new(), || WarmupRoutingLayer::builder().plan(plan([Stage::per_hour(100)])).seed(1));
    let campaign = async || {
        let rig = host.boot(paced()).await;
        trickle(&rig.client, 0, ms(300), 5 * MINUTE).await;
        rig.handle.shutdown().await.unwrap();
        rig.dedicated.count()
    };
    assert!(campaign().await <= 12);
    sleep(55 * MINUTE).await;
    assert!(campaign().await >= 95);
}

#[tokio::test(start_paused = true)]
async fn requests_go_to_shared_until_the_state_is_loaded_and_never_wait() {
    let host = Host::new();
    let rig = Rig::new(host.stored(eager()));
    assert_eq!(rig.handle.snapshot().status, Status::Loading);
    assert!(futures_util::FutureExt::now_or_never(send(&rig.client, 0)).is_some());
    offer_slowly(&rig, 10).await;
    assert!(rig.shared.count() <= 3 && rig.shared.count() + rig.dedicated.count() == 11);
}

#[tokio::test(start_paused = true)]
async fn state_from_another_plan_carries_on_at_the_same_volume_unless_its_revision_is_higher() {
    let host = Host::new();
    assert_eq!(host.run(eager().plan(daily().start_at(3)), 30).await, 30);
    assert_eq!(
        host.run(eager().plan(plan([25, 70, 500].map(Stage::per_day)).revision(2)), 10).await,
        10
    );
    assert_eq!(host.run(eager().plan(daily()), 100).await, 30);
}

#[tokio::test(start_paused = true)]
async fn a_stage_that_is_set_just_before_the_plan_is_replaced_does_not_end_it() {
    let host = Host::new();
    let rig = host.boot(eager().plan(daily())).await;
    rig.handle.set_stage(5).unwrap();
    rig.handle.replace_plan(plan([25, 70].map(Stage::per_day))).unwrap();
    rig.handle.sync().await.unwrap();
    assert_eq!((rig.stage(), rig.handle.snapshot().windows[0].cap.limit), (1, 70));
}

#[tokio::test(start_paused = true)]
async fn evicted_keys_come_back_with_what_they_had_spent() {
    let (host, dedicated) = (Host::new(), Backend::instant());
    let builder = host.stored(eager().plan(daily())).key(|key: &u64| *key).max_keys(2);
    let layer = builder.dedicated(dedicated.clone()).build().unwrap();
    for key in [0, 1, 2, 3].repeat(3) {
        trickle(&layer.layer(Backend::instant()), key, ms(10), ms(120)).await;
        assert!(layer.handle().key_count() <= 2);
    }
    let sent = |key| dedicated.requests().iter().filter(|&&it| it == key).count();
    assert_eq!([0, 1, 2, 3].map(sent), [10; 4]);
}

#[cfg(target_os = "linux")]
#[tokio::test(start_paused = true)]
async fn a_full_disk_sends_traffic_to_shared_says_so_and_wastes_nothing() {
    let (logs, host) = (Logs::capture(), Host::new());
    let rig = host.boot(eager().plan(daily())).await;
    let (before, temporary) =
        (fs::read(&host.path).unwrap(), host.path.with_extension("state.tmp"));
    std::os::unix::fs::symlink("/dev/full", &temporary).unwrap();
    trickle(&rig.client, 0, ms(100), MINUTE).await;
    let Status::StoreFailing(message) = rig.handle.snapshot().status else {
        panic!("it doesn't say so")
    };
    assert!(message.contains("warmup.state") && message.contains("No space left"), "{message}");
    assert_eq!((rig.dedicated.count(), logs.lines_with("store fails").len()), (1, 1));
    assert_eq!(fs::read(&host.path).unwrap(), before);

    fs::remove_file(temporary).unwrap();
    trickle(&rig.client, 0, ms(100), MINUTE).await;
    assert_eq!((rig.dedicated.count(), logs.lines_with("works again").len()), (10, 1));
}

#[test]
fn a_file_that_is_open_is_refused_under_any_name() {
    let host = Host::new();
    fs::write(&host.path, FIXTURE).unwrap();
    let first = FileStore::open(&host.path).unwrap();
    assert!(open_error(&host.path).contains("has it open"));
    assert!(
        open_error(&host.path.parent().unwrap().join("./warmup.state")).contains("has it open")
    );
    drop(first);
    FileStore::open(&host.path).unwrap();
}

#[test]
fn a_corrupt_truncated_or_newer_file_is_an_error_that_names_it_and_leaves_it_alone() {
    let host = Host::new();
    let check = |contents: &[u8]| {
        fs::write(&host.path, contents).unwrap();
        let message = open_error(&host.path);
        assert!(
            message.contains("warmup.state") && fs::read(&host.path).unwrap() == contents,
            "{message}"
        );
        message
    };
    for index in (0..FIXTURE.len() - 1).step_by(7) {
        check(&FIXTURE[..index]);
        check(&[&FIXTURE[..index], &[FIXTURE[index] ^ 1], &FIXTURE[index + 1..]].concat());
    }
    let newer = String::from_utf8_lossy(FIXTURE).replacen("\"version\":1", "\"version\":3", 1);
    assert!(check(newer.as_bytes()).contains("format version 3"));
}

fn fixture_plan() -> Plan {
    plan([Stage::per_day(10), Stage::per_day(40).and_per_hour(20).min_length(2 * DAY)])
        .windows(Windows::Sliding)
}

#[tokio::test(start_paused = true)]
async fn version_1_of_the_format_opens_whole() {
    let host = Host::new();
    fs::write(&host.path, FIXTURE).unwrap();
    sleep(DAY + 30 * MINUTE).await;
    let builder = host.stored(eager().name("mail").plan(fixture_plan())).key(|key: &u64| *key);
    let handle = builder.dedicated(()).build().unwrap().handle();
    let (first, second) = (handle.for_key(1).unwrap(), handle.for_key(2).unwrap());
    handle.sync().await.unwrap();

    let snapshot = first.snapshot();
    let sent: Vec<_> = snapshot.windows.iter().map(|it| (it.cap.window, it.sent)).collect();
    assert_eq!((snapshot.stage, sent), (1, vec![(HOUR, 7), (DAY, 7)]));
    assert!(snapshot.windows[0].ends_in.abs_diff(30 * MINUTE) < Duration::from_secs(1));
    assert_eq!((second.snapshot().stage, second.snapshot().status), (0, Status::Paused));
}
