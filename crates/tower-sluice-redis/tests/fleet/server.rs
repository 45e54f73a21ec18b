//! Redis servers that a test starts on free loopback ports, and stops when it ends.

use std::{
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::Duration,
};

use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tower_sluice_redis::Fleet;

pub const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_secs(3_600);

/// Waits for `condition`, for far longer than it should ever take.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(timeout(90 * SECOND, wait).await.is_ok(), "it never happened that {what}");
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub struct Redis {
    pub port: u16,
    args: Vec<String>,
    directory: TempDir,
    process: Option<Child>,
}

impl Redis {
    pub async fn start() -> Self {
        Self::start_with(Vec::new).await
    }

    /// Another test may take a free port first, in which case all ports are chosen again.
    pub async fn start_with(args: impl Fn() -> Vec<String>) -> Self {
        for _ in 0..10 {
            let mut redis = Self {
                port: free_port(),
                args: args(),
                directory: tempfile::tempdir().unwrap(),
                process: None,
            };
            if redis.try_resume().await {
                return redis;
            }
        }
        panic!("redis-server doesn't start");
    }

    pub async fn cluster() -> [Self; 3] {
        let args = || {
            ["--cluster-enabled", "yes", "--cluster-port", &free_port().to_string()]
                .map(String::from)
                .into()
        };
        let nodes = [
            Self::start_with(args).await,
            Self::start_with(args).await,
            Self::start_with(args).await,
        ];
        for (node, slots) in nodes.iter().zip(["0 5460", "5461 10922", "10923 16383"]) {
            node.command::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
            node.command::<()>(&format!(
                "CLUSTER MEET 127.0.0.1 {} {}",
                nodes[0].port, nodes[0].args[3]
            ));
        }
        let is_up =
            |node: &Self| node.command::<String>("CLUSTER INFO").contains("cluster_state:ok");
        eventually("the cluster formed", async || nodes.iter().all(is_up)).await;
        nodes
    }

    /// A sentinel that by itself fails `primary` over, as the service `Jobs`.
    pub async fn sentinel(primary: &Self) -> Self {
        let sentinel = Self::start_with(|| vec!["--sentinel".into()]).await;
        sentinel.command::<()>(&format!("SENTINEL MONITOR Jobs 127.0.0.1 {} 1", primary.port));
        sentinel
            .command::<()>("SENTINEL SET Jobs down-after-milliseconds 1000 failover-timeout 2000");
        sentinel
    }

    async fn try_resume(&mut self) -> bool {
        let socket = self.directory.path().join("ready.sock");
        let _ = std::fs::remove_file(&socket);
        // A sentinel needs a file to keep its state in.
        let config = self.directory.path().join("redis.conf");
        std::fs::write(&config, "").unwrap();
        let mut command = Command::new("redis-server");
        command
            .arg(config)
            .args(["--bind", "127.0.0.1", "--save", "", "--port", &self.port.to_string()])
            .args(&self.args);
        command.arg("--unixsocket").arg(&socket).current_dir(&self.directory).stdout(Stdio::null());
        let process = self
            .process
            .insert(command.spawn().expect("redis-server is not installed; tests/run installs it"));
        // It makes the socket file only after it has its port, so whoever answers there is ours.
        let is_listening =
            || socket.exists() && TcpStream::connect(("127.0.0.1", self.port)).is_ok();
        eventually("Redis started or gave up", async || {
            is_listening() || process.try_wait().unwrap().is_some()
        })
        .await;
        sleep(Duration::from_millis(50)).await;
        process.try_wait().unwrap().is_none()
    }

    /// Starts it again after [`Self::kill`], with what it last saved.
    pub async fn resume(&mut self) {
        eventually("Redis got its port back", async || self.try_resume().await).await;
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// With `STOP`, connections stay open and nothing answers, until `CONT`.
    pub fn signal(&self, signal: &str) {
        let id = self.process.as_ref().unwrap().id();
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill -{signal} {id}"))
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn fleet(&self) -> Fleet {
        Fleet::builder(self.url()).timeout(30 * SECOND).build().unwrap()
    }

    /// A fleet that notices soon when Redis doesn't answer.
    pub fn impatient_fleet(&self) -> Fleet {
        Fleet::builder(self.url()).timeout(SECOND).build().unwrap()
    }

    pub fn command<T: redis::FromRedisValue>(&self, line: &str) -> T {
        let words: Vec<_> = line.split(' ').collect();
        redis::cmd(words[0])
            .arg(&words[1..])
            .query(&mut redis::Client::open(self.url()).unwrap())
            .unwrap()
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}
