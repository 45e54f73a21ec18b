//! The one connection, and running scripts on it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult,
    ServerErrorKind, ToRedisArgs,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo, SingleNodeRoutingInfo},
    from_redis_value,
};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::telemetry;

/// After a failure to connect, calls fail at once for this long, however many there are.
const RECONNECT_DELAY: Duration = Duration::from_millis(200);

/// How many of Redis's keys one step of a scan looks at.
const SCAN_STEP: usize = 1_000;

pub(crate) enum Target {
    Single(Box<Client>),
    Cluster(Box<ClusterClient>),
}

#[derive(Clone)]
enum Link {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Link {
    async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(link) => command.query_async(link).await,
            Self::Cluster(link) => command.query_async(link).await,
        }
    }

    /// In a cluster, sends `command` to the node at `address`.
    async fn query_at<T: FromRedisValue>(&mut self, address: &str, command: Cmd) -> RedisResult<T> {
        let Self::Cluster(link) = self else { return self.query(&command).await };
        let node = address.rsplit_once(':').and_then(|(host, port)| {
            Some(SingleNodeRoutingInfo::ByAddress { host: host.into(), port: port.parse().ok()? })
        });
        let node = node.ok_or((ErrorKind::Client, "a node's address has no port"))?;
        Ok(from_redis_value(link.route_command(command, RoutingInfo::SingleNode(node)).await?)?)
    }
}

/// The cursor to go on from, or 0 at the end, and the keys that one step of a scan found.
type Page = (u64, Vec<String>);

pub(crate) struct Script {
    source: &'static str,
    hash: String,
}

impl Script {
    pub(crate) fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().into() }
    }
}

enum State {
    Closed,
    /// With the time at which it was made, which tells it from a later one.
    Open(Link, Instant),
    Failed(String, Instant),
}

pub(crate) struct Connection {
    target: Target,
    timeout: Duration,
    state: Arc<Mutex<State>>,
}

impl Connection {
    pub(crate) fn new(target: Target, timeout: Duration) -> Self {
        Self { target, timeout, state: Arc::new(Mutex::new(State::Closed)) }
    }

    /// Runs `script` on `key`. After an error, it may or may not have run.
    pub(crate) async fn run<T: FromRedisValue>(
        self: &Arc<Self>,
        script: &Script,
        key: &str,
        args: impl ToRedisArgs,
    ) -> Result<T, String> {
        self.call(|mut link| async move {
            let command = |name, script: &str| {
                std::mem::take(redis::cmd(name).arg(script).arg(1).arg(key).arg(&args))
            };
            match link.query(&command("EVALSHA", &script.hash)).await {
                // After a restart or SCRIPT FLUSH. EVAL loads it again, on just the node that has the key.
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    link.query(&command("EVAL", script.source)).await
                }
                result => result,
            }
        })
        .await
    }

    /// The keys that match `pattern`, on every shard. A key may come twice.
    pub(crate) async fn scan(self: &Arc<Self>, pattern: &str) -> Result<Vec<String>, String> {
        let step = |cursor: u64| {
            let mut command = redis::cmd("SCAN");
            command.arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(SCAN_STEP);
            command
        };
        let first_pages = self.call(|mut link| async move {
            let Link::Cluster(cluster) = &mut link else {
                return Ok(HashMap::from([(String::new(), link.query(&step(0)).await?)]));
            };
            let shards = RoutingInfo::MultiNode((MultipleNodeRoutingInfo::AllMasters, None));
            Ok(from_redis_value::<HashMap<String, Page>>(
                cluster.route_command(step(0), shards).await?,
            )?)
        });
        let mut keys = Vec::new();
        for (address, (mut cursor, found)) in first_pages.await? {
            keys.extend(found);
            while cursor != 0 {
                let (command, address) = (step(cursor), &address);
                let page =
                    self.call(|mut link| async move { link.query_at(address, command).await });
                let (next, found): Page = page.await?;
                cursor = next;
                keys.extend(found);
            }
        }
        Ok(keys)
    }

    /// Makes one call within the timeout, and drops the connection if that is to blame for an error.
    async fn call<T, F: Future<Output = RedisResult<T>>>(
        self: &Arc<Self>,
        send: impl FnOnce(Link) -> F,
    ) -> Result<T, String> {
        let mut suspect = None;
        let call = async {
            let (link, made_at) = self.link().await?;
            suspect = Some(made_at);
            let result = send(link).await;
            // After a failover the old server answers READONLY. Its other errors are about the call.
            suspect.take_if(|_| {
                let kind = result.as_ref().err().map(RedisError::kind);
                matches!(kind, Some(ErrorKind::Server(kind)) if kind != ServerErrorKind::ReadOnly)
            });
            result.map_err(|error| error.to_string())
        };
        let result = timeout(self.timeout, call)
            .await
            .unwrap_or_else(|_| Err(format!("no answer in {:?}", self.timeout)));
        telemetry::called(result.is_ok());
        if result.is_err()
            && let Ok(mut state) = self.state.try_lock()
            && matches!(*state, State::Open(_, made_at) if Some(made_at) == suspect)
        {
            *state = State::Closed;
        }
        result.map_err(|error| format!("Redis: {error}"))
    }

    async fn link(self: &Arc<Self>) -> Result<(Link, Instant), String> {
        let mut state = self.state.clone().lock_owned().await;
        match &*state {
            State::Open(link, made_at) => return Ok((link.clone(), *made_at)),
            State::Failed(error, at) if at.elapsed() < RECONNECT_DELAY => return Err(error.clone()),
            _ => {}
        }
        // A task of its own has the whole timeout, however little this caller has left.
        let this = self.clone();
        let connecting = tokio::spawn(async move {
            let link = match timeout(this.timeout, this.connect()).await {
                Ok(link) => link.map_err(|error| format!("can't connect: {error}")),
                Err(_) => Err(format!("can't connect in {:?}", this.timeout)),
            };
            let now = Instant::now();
            *state = link
                .clone()
                .map_or_else(|error| State::Failed(error, now), |link| State::Open(link, now));
            link.map(|link| (link, now))
        });
        connecting.await.map_err(|error| error.to_string())?
    }

    async fn connect(&self) -> RedisResult<Link> {
        match &self.target {
            Target::Single(client) => {
                // Our own timeouts cover both.
                let config = AsyncConnectionConfig::new()
                    .set_connection_timeout(None)
                    .set_response_timeout(None);
                client.get_multiplexed_async_connection_with_config(&config).await.map(Link::Single)
            }
            Target::Cluster(client) => client.get_async_connection().await.map(Link::Cluster),
        }
    }
}
