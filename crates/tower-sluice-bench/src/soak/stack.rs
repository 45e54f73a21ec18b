//! The client under test: every layer, in both modes, and random changes to their settings.

use std::{
    panic::resume_unwind,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use futures_util::future::join_all;
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, Inspect, LeakyBucketLayer, Priority, Queue, WarmupRoutingLayer,
    concurrency::{self, Aimd},
    http::{BodyHold, HeldBody, HttpClassifier},
    leaky_bucket,
    warmup::{self, Advance, Ending, Health, Member, Plan, Stage, store::FileStore},
};

pub const WINDOW: Duration = Duration::from_secs(5);
pub const CAPS: [u64; 3] = [1_000, 5_000, 20_000];

/// Each has limits of its own. Faults that come every second look to the default controller like a
/// falling rate limit, and it then lets next to nothing through, so only one member has it.
pub const MEMBERS: [&str; 3] = ["auto", "aimd", "queued"];
const PRIORITIES: [Priority; 3] = [Priority::Low, Priority::Normal, Priority::High];

const SECOND: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_millis(250);

/// A request, before it has a backend.
#[derive(Clone, Default)]
pub struct Job {
    pub tenant: u32,
    pub panics: bool,
    /// How often it came out beneath the layers.
    pub sends: Arc<AtomicU32>,
}

pub type Service<T = HeldBody<Incoming>> = BoxCloneSyncService<Job, Response<T>, BoxError>;

fn client(uri: Uri) -> Service<Incoming> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let send = move |job: Job| {
        job.sends.fetch_add(1, Relaxed);
        let (client, request) = (client.clone(), Request::get(&uri).body(String::new()));
        async move {
            if job.panics {
                resume_unwind(Box::new(()));
            }
            Ok::<_, BoxError>(client.oneshot(request?).await?)
        }
    };
    Service::new(ServiceBuilder::new().timeout(TIMEOUT).service_fn(send))
}

pub struct Stack {
    pub service: Service,
    pub warmup: warmup::Handle,
    pool: WarmupRoutingLayer<Service, tower_sluice::AnyRequest, HttpClassifier>,
    members: [Member<Service>; MEMBERS.len()],
    queued: LeakyBucketLayer<Queue<Inspect<Job>>, HttpClassifier>,
    buckets: Vec<leaky_bucket::Handle>,
    limits: Vec<concurrency::Handle>,
}

impl Stack {
    pub fn new(shared: Uri, dedicated: Uri, state: &Path) -> Result<Self, BoxError> {
        let bucket = LeakyBucketLayer::builder().rate(20_000, SECOND).http();
        let limit = AdaptiveConcurrencyLimitLayer::builder().max_concurrency_limit(100);
        let limit = limit.http().hold(BodyHold::until_end().max_hold(TIMEOUT));

        let fair = bucket.clone().max_wait(TIMEOUT).fair_by(|job: &Job| job.tenant);
        let fair = fair.priority(|job: &Job| PRIORITIES[job.tenant as usize % 3]);

        let queued = fair.clone().name("shared").build()?;
        let keyed = limit.clone().name("shared").queue(40, TIMEOUT).key(|job: &Job| job.tenant);
        let keyed = keyed.max_keys(16).build()?;
        let (mut buckets, mut limits) = (vec![queued.handle()], vec![keyed.handle()]);

        let (dedicated, aimd) = (client(dedicated), limit.clone().algorithm(Aimd::default()));
        let mut nested = |name, limit: concurrency::Builder<_, _, _>| {
            let paced = bucket.clone().name(name).backpressure().build()?;
            let limited = limit.name(name).build()?;
            buckets.push(paced.handle());
            limits.push(limited.handle());
            let service =
                ServiceBuilder::new().layer(paced).layer(limited).service(dedicated.clone());
            Ok::<_, BoxError>(Member::new(name, Service::new(service)))
        };
        let (first, second) = (nested(MEMBERS[0], limit)?, nested(MEMBERS[1], aimd.clone())?);
        let paced = fair.name(MEMBERS[2]).build()?;
        let limited = aimd.name(MEMBERS[2]).queue(40, TIMEOUT).build()?;
        buckets.push(paced.handle());
        limits.push(limited.handle());
        let stacked = ServiceBuilder::new().layer(paced.and(limited)).service(dedicated);
        let members = [first, second, Member::new(MEMBERS[2], Service::new(stacked))];

        let plan = Plan::new(CAPS.map(|cap| Stage::per(cap, WINDOW)))?.min_stage_length(WINDOW);
        let pool = WarmupRoutingLayer::builder()
            .plan(plan.advance(Advance::Calendar).ending(Ending::KeepLastCap))
            .health(Health::default().rest(TIMEOUT))
            .store(FileStore::open(state)?)
            .pool(members.clone())
            .http()
            .build()?;
        let service = ServiceBuilder::new()
            .layer(&pool)
            .layer(queued.clone().and(keyed))
            .service(client(shared));
        Ok(Self {
            service: Service::new(service),
            warmup: pool.handle(),
            pool,
            members,
            queued,
            buckets,
            limits,
        })
    }

    pub async fn change_a_setting(&self, rng: &mut Rng) -> Result<(), BoxError> {
        // A pause lasts until the next change, so that the pool has traffic for most of the time.
        self.warmup.resume();
        let side = rng.usize(..self.buckets.len());
        match rng.u8(..10) {
            0..3 => self.buckets[side]
                .set_rate([300, 3_000, 20_000, 1_000_000][rng.usize(..4)], SECOND)?,
            3 | 4 => self.limits[side].set_bounds(1, rng.usize(1..100))?,
            5 => self.warmup.set_stage(rng.usize(..CAPS.len()))?,
            6 => self.warmup.pause(),
            7 | 8 => self.remove_or_add_a_member(rng).await?,
            _ => {
                let acquire = |tenant| self.queued.acquire().tenant(tenant).cost(3).into_future();
                for mut permit in join_all((0..20).map(acquire)).await.into_iter().flatten() {
                    permit.settle(rng.u64(..6));
                }
            }
        }
        Ok(())
    }

    /// One member at most is out of the pool.
    async fn remove_or_add_a_member(&self, rng: &mut Rng) -> Result<(), BoxError> {
        match MEMBERS.iter().position(|name| self.warmup.member(name).is_none()) {
            Some(absent) => drop(self.pool.add_member(self.members[absent].clone())?),
            None => drop(self.pool.remove_member(MEMBERS[rng.usize(..MEMBERS.len())]).await?),
        }
        Ok(())
    }
}
