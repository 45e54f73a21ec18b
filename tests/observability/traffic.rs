//! The demo's stack, and beside it a layer in each state that a panel or an alert is about.
//!
//! Each state lasts or recurs, so it doesn't matter when Prometheus begins to scrape.

use std::{future::pending, time::Duration};

use futures_util::future::{join_all, try_join_all};
use http::{Request, Response};
use tokio::{
    net::TcpSocket,
    time::{Instant, sleep},
};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, Outcome, Permit, Priority, Rejected,
    WarmupRoutingLayer,
    concurrency::{Aimd, Fixed},
    warmup::{Health, Member, Plan, Stage, Status},
};
use tower_sluice_redis::Fleet;

use crate::{
    callers::{Body, client, drive},
    servers::{Behaviour, Server},
};

const TICK: Duration = Duration::from_millis(20);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

/// Runs until it is dropped, and for a minute at most.
pub async fn run() -> Result<(), BoxError> {
    let all = async {
        tokio::try_join!(
            demo(),
            crowds("crowded", false),
            crowds("observed", true),
            quiet_observer(),
            exemptions(),
            overload(),
            calls_over_the_limits(),
            low_quota(),
            pool_and_keys(),
            failing_rollouts(),
            worse_than_shared(),
            stepping_back(),
            fleet_without_redis(),
        )
    };
    tokio::time::timeout(MINUTE, all).await?.map(drop)
}

async fn succeed<Req>(_: Req) -> Result<(), BoxError> {
    Ok(())
}

async fn fail<Req>(_: Req) -> Result<(), BoxError> {
    Err("down".into())
}

/// Sends `request` again and again, whatever becomes of it.
async fn trickle<Req: Clone>(
    client: impl Service<Req> + Clone,
    request: Req,
) -> Result<(), BoxError> {
    loop {
        let _ = client.clone().oneshot(request.clone()).await;
        sleep(TICK).await;
    }
}

/// The demo's servers, layers and callers, at an easier pace.
async fn demo() -> Result<(), BoxError> {
    let small = Server::start(Behaviour::Workers { workers: 4, service_time: TICK }).await?;
    let limit = AdaptiveConcurrencyLimitLayer::builder().name("small").http().build()?;

    let strict = Behaviour::RateLimit { per_second: 200.0, burst: 10.0, service_time: TICK };
    let strict = Server::start(strict).await?;
    let bucket = LeakyBucketLayer::builder().name("strict").rate(195, SECOND).http().build()?;

    let fast = Behaviour::Workers { workers: 64, service_time: Duration::ZERO };
    let (shared, dedicated) = (Server::start(fast).await?, Server::start(fast).await?);
    let to_dedicated = client().map_request(move |mut request: Request<Body>| {
        *request.uri_mut() = dedicated.uri.clone();
        request
    });
    let plan = Plan::exponential(Stage::per(100, 2 * SECOND), 2.0, 4)?;
    let warmup = WarmupRoutingLayer::builder().name("new-backend").plan(plan).http();
    let warmup = warmup.dedicated(to_dedicated).build()?;

    let end = Instant::now() + MINUTE;
    tokio::try_join!(
        drive(limit.layer(client()), &small.uri, SECOND, end),
        drive(bucket.layer(client()), &strict.uri, SECOND, end),
        drive(warmup.layer(client()), &shared.uri, SECOND, end),
    )
    .map(drop)
}

/// Two tenants want more than each limiter and its queue have room for.
async fn crowds(name: &str, observe_only: bool) -> Result<(), BoxError> {
    async fn crowd<A: IntoFuture<Output = Result<Permit, Rejected>>>(acquire: impl Fn(u8) -> A) {
        let caller = async |tenant| {
            loop {
                let permit = acquire(tenant).await;
                sleep(2 * TICK).await;
                permit.into_iter().for_each(|permit| permit.finish(Outcome::Success));
            }
        };
        join_all([0, 1, 0, 1, 0, 1, 0, 1].map(caller)).await;
    }

    let limit = AdaptiveConcurrencyLimitLayer::builder().name(name).algorithm(Fixed::new(1));
    let limit = limit.queue(3, MINUTE).label_tenants(true).build()?;
    let bucket = LeakyBucketLayer::builder().name(name).rate(10, SECOND).capacity(3);
    let bucket = bucket.label_tenants(true).build()?;
    limit.handle().set_observe_only(observe_only);
    bucket.handle().set_observe_only(observe_only);
    tokio::join!(
        crowd(|tenant| limit.acquire().tenant(tenant).priority(Priority::High)),
        crowd(|tenant| bucket.acquire().tenant(tenant).priority(Priority::Low)),
    );
    Ok(())
}

/// An adaptive limit that only observes knows a wait only when there would have been none.
async fn quiet_observer() -> Result<(), BoxError> {
    let limit = AdaptiveConcurrencyLimitLayer::builder().name("quiet").observe_only().build()?;
    trickle(limit.layer(service_fn(succeed)), ()).await
}

async fn exemptions() -> Result<(), BoxError> {
    let limit = AdaptiveConcurrencyLimitLayer::builder().name("exempting").queue(1, MINUTE);
    let bucket = LeakyBucketLayer::builder().name("exempting").rate(1, SECOND);
    let limit = limit.exempt(|(): &()| true).build()?;
    let bucket = bucket.exempt(|(): &()| true).build()?;
    trickle(bucket.layer(limit.layer(service_fn(succeed))), ()).await
}

/// A backend that is often overloaded, asks for pauses, and costs far more than was estimated.
async fn overload() -> Result<(), BoxError> {
    let limit = AdaptiveConcurrencyLimitLayer::builder().name("overloaded");
    let limit = limit.algorithm(Aimd::default()).build()?;
    let bucket = LeakyBucketLayer::builder().name("overloaded").rate(1_000, SECOND);
    let bucket = bucket.max_debt(TICK).build()?;
    loop {
        for outcome in [Outcome::Success, Outcome::Success, Outcome::Success, Outcome::OVERLOAD] {
            let permit = limit.acquire().await?;
            sleep(TICK).await;
            permit.finish(outcome);
        }
        let mut permit = bucket.acquire().await?;
        permit.settle(1_000_000);
        permit.finish(Outcome::Overload { retry_after: Some(TICK) });
    }
}

/// Clones get ready, lose their turns to one another, and then all call.
async fn calls_over_the_limits() -> Result<(), BoxError> {
    async fn call_late(client: impl Service<(), Error = BoxError> + Clone) -> Result<(), BoxError> {
        loop {
            let mut ready = try_join_all([(); 3].map(|()| client.clone().ready_oneshot())).await?;
            try_join_all(Vec::from_iter(ready.iter_mut().rev().map(|it| it.call(())))).await?;
            sleep(TICK).await;
        }
    }

    let limit = AdaptiveConcurrencyLimitLayer::builder().name("late").algorithm(Fixed::new(1));
    let bucket = LeakyBucketLayer::builder().name("late").rate(10, SECOND).backpressure();
    tokio::try_join!(
        call_late(limit.build()?.layer(service_fn(succeed))),
        call_late(bucket.build()?.layer(service_fn(succeed))),
    )
    .map(drop)
}

async fn low_quota() -> Result<(), BoxError> {
    let backend = service_fn(async |()| {
        Response::builder()
            .header("x-ratelimit-limit", 1_000)
            .header("x-ratelimit-remaining", 20)
            .header("x-ratelimit-reset", 1)
            .body(())
    });
    let bucket = LeakyBucketLayer::builder().name("low-quota").rate(10, SECOND);
    trickle(bucket.http().follow_quota_headers().build()?.layer(backend), ()).await
}

/// Exactly 100 requests each, for the counts.
async fn pool_and_keys() -> Result<(), BoxError> {
    let backend = service_fn(succeed::<u8>);
    let plan = Plan::new([Stage::percent(100.0).and_per_hour(1_000)])?;
    let builder = |name| WarmupRoutingLayer::builder().name(name).plan(plan.clone()).seed(1);
    let pool = builder("pool").pool(["ip-1", "ip-2"].map(|name| Member::new(name, backend)));
    let keyed = builder("keyed").key(|key: &u8| *key).overall_cap(Stage::per_day(9));
    let keyed = keyed.pool([Member::new("ip-3", backend)]);
    let (pool, keyed) = (pool.build()?.layer(backend), keyed.build()?.layer(backend));
    for request in 0..100 {
        pool.clone().oneshot(request).await?;
        keyed.clone().oneshot(request % 2).await?;
    }
    pending().await
}

/// One dedicated backend rests, and one is rolled back.
async fn failing_rollouts() -> Result<(), BoxError> {
    let rollout = |name, health| {
        let builder = WarmupRoutingLayer::builder().name(name).health(health);
        let builder = builder.plan(Plan::new([Stage::percent(100.0)])?);
        Ok::<_, BoxError>(builder.dedicated(service_fn(fail)).build()?.layer(service_fn(succeed)))
    };
    tokio::try_join!(
        trickle(rollout("resting", Health::default())?, ()),
        trickle(rollout("rolled-back", Health::default().roll_back_after(1))?, ()),
    )
    .map(drop)
}

/// The traffic stops at the first doubt, since more would turn that into a rest.
async fn worse_than_shared() -> Result<(), BoxError> {
    let health = Health::default().judge_against_shared().max_failure_share(1.0);
    let builder = WarmupRoutingLayer::builder().name("worse").health(health).seed(1);
    let builder = builder.plan(Plan::new([Stage::percent(50.0)])?);
    let layer = builder.dedicated(service_fn(fail)).build()?;
    let client = layer.layer(service_fn(succeed));
    while layer.handle().snapshot().status != Status::WorseThanShared {
        let _ = client.clone().oneshot(()).await;
        sleep(TICK).await;
    }
    pending().await
}

async fn stepping_back() -> Result<(), BoxError> {
    let builder = WarmupRoutingLayer::builder().name("stepping-back");
    let layer = builder.dedicated(service_fn(succeed)).build()?;
    let client = layer.layer(service_fn(succeed));
    for stage in [1, 0].into_iter().cycle() {
        layer.handle().set_stage(stage)?;
        client.clone().oneshot(()).await?;
        // Longer than the time between two scrapes, so that each stage is seen.
        sleep(SECOND * 3 / 2).await;
    }
    Ok(())
}

async fn fleet_without_redis() -> Result<(), BoxError> {
    // A port of ours that refuses connections.
    let socket = TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let fleet = Fleet::builder(format!("redis://{}", socket.local_addr()?)).build()?;
    let bucket = LeakyBucketLayer::builder().name("fleet").rate(10, SECOND);
    let bucket = bucket.slot_source(fleet.bucket("api").fallback(10, SECOND)).build()?;
    let warmup = WarmupRoutingLayer::builder().name("fleet").store(fleet.store());
    let warmup = warmup.dedicated(service_fn(succeed)).build()?;
    trickle(bucket.layer(warmup.layer(service_fn(succeed))), ()).await
}
