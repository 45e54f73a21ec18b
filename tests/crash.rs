//! Kills a real process that is spending a warm-up's quota, again and again.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{
    WarmupRoutingLayer,
    warmup::{Controller, Gains, Plan, Stage, store::FileStore},
};

const STATE_VARIABLE: &str = "SLUICE_TEST_STATE";
const CAP: u64 = 40;

/// Sends until it is killed, and prints a line for each unit that reaches the dedicated backend.
#[tokio::main(flavor = "current_thread")]
async fn send_until_killed(state: &Path) -> Result<(), BoxError> {
    let dedicated = service_fn(async |()| {
        println!("sent");
        Ok::<_, BoxError>(())
    });
    let layer = WarmupRoutingLayer::builder()
        .plan(Plan::new([Stage::per_day(CAP)])?)
        .controller(Controller::classic(Gains::new(0.0, 0.0, 0.0, 100.0), Duration::from_secs(1)))
        .store(FileStore::open(state)?)
        .dedicated(dedicated)
        .build()?;
    let client = layer.layer(service_fn(async |()| Ok::<_, BoxError>(())));
    println!("\nstarted");
    let deadline = tokio::time::Instant::now() + Duration::from_secs(60);
    while tokio::time::Instant::now() < deadline {
        client.clone().oneshot(()).await?;
        if layer.handle().snapshot().windows[0].remaining == 0 {
            println!("spent");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        tokio::task::yield_now().await;
    }
    Err("nobody killed this process".into())
}

fn start(state: &Path) -> (Child, impl Iterator<Item = String> + use<>) {
    let mut child = Command::new(env::current_exe().unwrap())
        .args(["--nocapture", "--exact", "a_hundred_kills_never_exceed_a_cap"])
        .env(STATE_VARIABLE, state)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    assert!(lines.any(|line| line == "started"), "the state did not open");
    (child, lines)
}

#[test]
fn a_hundred_kills_never_exceed_a_cap() {
    if let Some(state) = env::var_os(STATE_VARIABLE) {
        return send_until_killed(state.as_ref()).unwrap();
    }
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let state = directory.path().join("warmup.state");
    // Ten budgets, each cut short ten times and then spent to its end.
    for _ in 0..10 {
        let mut sent = 0;
        for life in 0..=10 {
            let (mut child, mut lines) = start(&state);
            let refusal = FileStore::open(&state).unwrap_err().to_string();
            assert!(refusal.contains("another process"), "{refusal}");
            let wanted = if life < 10 { rng.usize(..4) } else { usize::MAX };
            sent += lines.by_ref().take_while(|line| line == "sent").take(wanted).count();
            thread::sleep(Duration::from_micros(rng.u64(..1_500)));
            child.kill().unwrap();
            child.wait().unwrap();
            sent += lines.filter(|line| line == "sent").count();
        }
        // A kill wastes at most the unit in hand and the one being recorded.
        assert!((CAP - 20..=CAP).contains(&(sent as u64)), "{sent} sent");
        fs::remove_file(&state).unwrap();
    }
}
