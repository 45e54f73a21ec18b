//! Nodes as processes: this test binary, run again with a job in its environment.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::time::{sleep, timeout};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_sluice::{
    LeakyBucketLayer,
    warmup::{Plan, Stage},
};
use tower_sluice_redis::Fleet;

use crate::{server::*, warmup::eager};

const JOB: &str = "SLUICE_TEST_JOB";

pub struct Node {
    process: Child,
    counts: Arc<[AtomicUsize; 2]>,
    reader: Option<JoinHandle<()>>,
}

impl Node {
    /// `job` is `warmup <daily cap>` or `bucket <rate a second>`. Several servers are a cluster.
    pub fn start(test: &str, job: &str, servers: &[&Redis]) -> Self {
        let urls: Vec<_> = servers.iter().map(|redis| redis.url()).collect();
        let mut process = Command::new(env::current_exe().unwrap())
            .args(["--ignored", "--nocapture", "--exact", test])
            .env(JOB, format!("{job} {}", urls.join(" ")))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (lines, counts) = (
            BufReader::new(process.stdout.take().unwrap()).lines(),
            Arc::<[AtomicUsize; 2]>::default(),
        );
        let shared = counts.clone();
        let reader = thread::spawn(move || {
            let kinds = lines
                .map_while(Result::ok)
                .filter_map(|line| ["sent", "spent"].iter().position(|it| line.ends_with(it)));
            for kind in kinds {
                shared[kind].fetch_add(1, SeqCst);
            }
        });
        Self { process, counts, reader: Some(reader) }
    }

    pub fn sent(&self) -> usize {
        self.counts[0].load(SeqCst)
    }

    /// Whether it has seen that the warm-up's cap is used up.
    pub fn saw_the_end(&self) -> bool {
        self.counts[1].load(SeqCst) > 0
    }

    /// SIGKILL. Returns all that it had sent.
    pub fn kill(&mut self) -> usize {
        let _ = self.process.kill();
        let _ = self.process.wait();
        self.reader.take().map(JoinHandle::join);
        self.sent()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

/// In a node's process, does its job until it is killed or two minutes have passed.
pub async fn serve_if_node() {
    let Ok(job) = env::var(JOB) else { return };
    let words: Vec<_> = job.split(' ').collect();
    let builder = if let [url] = words[2..] {
        Fleet::builder(url)
    } else {
        Fleet::cluster_builder(words[2..].to_vec())
    };
    let (fleet, amount) =
        (builder.timeout(30 * SECOND).build().unwrap(), words[1].parse().unwrap());
    let backend = service_fn(async |()| {
        println!("sent");
        Ok::<_, BoxError>(())
    });
    let work = async {
        if words[0] == "bucket" {
            let bucket = LeakyBucketLayer::builder()
                .rate(amount, SECOND)
                .max_wait(HOUR)
                .slot_source(fleet.bucket("test"));
            let client = bucket.build().unwrap().layer(backend);
            let caller = async || loop {
                if client.clone().oneshot(()).await.is_err() {
                    sleep(Duration::from_millis(10)).await;
                }
            };
            return drop(futures_util::future::join_all((0..16).map(|_| caller())).await);
        }
        let plan = Plan::new([Stage::per_day(amount)]).unwrap();
        let layer = eager(&fleet, plan).dedicated(backend).build().unwrap();
        let client = layer.layer(service_fn(async |()| Ok::<_, BoxError>(())));
        loop {
            client.clone().oneshot(()).await.unwrap();
            if layer.handle().snapshot().windows[0].remaining == 0 {
                println!("spent");
            }
            sleep(Duration::from_millis(10)).await;
        }
    };
    let _ = timeout(120 * SECOND, work).await;
    std::process::exit(1);
}
