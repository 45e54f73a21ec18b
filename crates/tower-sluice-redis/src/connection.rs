//! The connection, and running scripts on it.

use std::{
    collections::HashMap,
    sync::{Arc, PoisonError},
    time::Duration,
};

use redis::{
    ErrorKind, FromRedisValue, RedisError, RedisResult, ServerErrorKind, ToRedisArgs,
    cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo},
    from_redis_value,
};
use tokio::{
    runtime::{Handle, Id},
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::{
    target::{Link, Target},
    telemetry,
};

/// Connecting may take this many timeouts. A cluster or its sentinels spend one on each node that hangs.
const TIMEOUTS_TO_CONNECT: u32 = 8;

/// A cluster's client mends its own connections, and is replaced only if no shard answers for this
/// many timeouts.
const TIMEOUTS_TO_GIVE_UP_CLUSTER: u32 = 10;

/// When a new runtime comes, the connections of those that were silent this long are closed.
const IDLE_RUNTIME: Duration = Duration::from_secs(60);

/// After a failure to connect, calls fail at once for this long, however many there are.
const RECONNECT_DELAY: Duration = Duration::from_millis(200);

/// How many of Redis's keys one step of a scan looks at.
const SCAN_STEP: usize = 1_000;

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

/// A connection is driven by the runtime that made it, which may run nothing while others do. So
/// each runtime has its own.
struct Channel {
    state: Arc<Mutex<State>>,
    used_at: Instant,
    answered_at: Instant,
}

pub(crate) struct Connection {
    target: Target,
    timeout: Duration,
    channels: std::sync::Mutex<HashMap<Id, Channel>>,
}

impl Connection {
    pub(crate) fn new(target: Target, timeout: Duration) -> Self {
        Self { target, timeout, channels: Default::default() }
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
        let (state, mut made_at) = (self.channel(|channel| channel.state.clone()), None);
        let mut is_link_sound = false;
        let call = async {
            let link = self.link(state.clone()).await?;
            made_at = Some(link.1);
            let result = send(link.0).await;
            is_link_sound = result.as_ref().err().is_none_or(is_about_the_call);
            result.map_err(|error| error.to_string())
        };
        let result = timeout(self.timeout, call)
            .await
            .unwrap_or_else(|_| Err(format!("no answer in {:?}", self.timeout)));
        telemetry::called(result.is_ok());
        let silence = self.channel(|channel| {
            if is_link_sound {
                channel.answered_at = channel.used_at;
            }
            channel.used_at - channel.answered_at
        });
        let is_cluster = matches!(self.target, Target::Cluster(_));
        if !is_link_sound
            && (!is_cluster || silence > self.timeout * TIMEOUTS_TO_GIVE_UP_CLUSTER)
            && let Ok(mut state) = state.try_lock()
            && matches!(*state, State::Open(_, at) if Some(at) == made_at)
        {
            *state = State::Closed;
            self.channel(|channel| channel.answered_at = channel.used_at);
        }
        result.map_err(|error| format!("Redis: {error}"))
    }

    /// Lends the channel of the caller's runtime to `access`.
    fn channel<R>(&self, access: impl FnOnce(&mut Channel) -> R) -> R {
        let (runtime, now) = (Handle::current().id(), Instant::now());
        let mut channels = self.channels.lock().unwrap_or_else(PoisonError::into_inner);
        if !channels.contains_key(&runtime) {
            channels.retain(|_, channel| now < channel.used_at + IDLE_RUNTIME);
        }
        let new = || Channel {
            state: Arc::new(Mutex::new(State::Closed)),
            used_at: now,
            answered_at: now,
        };
        let channel = channels.entry(runtime).or_insert_with(new);
        // Time in which nothing was asked is no silence.
        if now > channel.used_at + 2 * self.timeout {
            channel.answered_at += now - channel.used_at;
        }
        channel.used_at = channel.used_at.max(now);
        access(channel)
    }

    async fn link(self: &Arc<Self>, state: Arc<Mutex<State>>) -> Result<(Link, Instant), String> {
        let mut state = state.lock_owned().await;
        match &*state {
            State::Open(link, made_at) => return Ok((link.clone(), *made_at)),
            State::Failed(error, at) if at.elapsed() < RECONNECT_DELAY => return Err(error.clone()),
            _ => {}
        }
        // A task of its own has all its time, however little this caller has left.
        let this = self.clone();
        let connecting = tokio::spawn(async move {
            let limit = match this.target {
                Target::Single(_) => this.timeout,
                _ => this.timeout.max(Duration::from_secs(1)) * TIMEOUTS_TO_CONNECT,
            };
            let link = match timeout(limit, this.target.connect()).await {
                Ok(link) => link.map_err(|error| format!("can't connect: {error}")),
                Err(_) => Err(format!("can't connect in {limit:?}")),
            };
            let now = Instant::now();
            *state = link
                .clone()
                .map_or_else(|error| State::Failed(error, now), |link| State::Open(link, now));
            link.map(|link| (link, now))
        });
        connecting.await.map_err(|error| error.to_string())?
    }
}

/// Whether the server has answered with an error that another connection would get too, such as
/// `OOM`. A server that was demoted says `READONLY`: Redis 6 does so in the text of an `ERR`.
fn is_about_the_call(error: &RedisError) -> bool {
    let is_demoted = error.kind() == ErrorKind::Server(ServerErrorKind::ReadOnly)
        || error.detail().is_some_and(|detail| detail.contains("READONLY"));
    error.code().is_some() && !is_demoted
}
