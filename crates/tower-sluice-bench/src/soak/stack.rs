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
    concurrency,
    http::{BodyHold, HeldBody, HttpClassifier},
    leaky_bucket,
    warmup::{self, Advance, Ending, Health, Member, Plan, Stage, store::FileStore},
};

pub const WINDOW: Duration = Duration::from_secs(5);
pub const CAPS: [u64; 3] = [500, 2_000, 5_000];

pub const MEMBERS: [&str; 3] = ["a", "b", "c"];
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
    dedicated: Service,
    queued: LeakyBucketLayer<Queue<Inspect<Job>>, HttpClassifier>,
    buckets: [leaky_bucket::Handle; 2],
    limits: [concurrency::Handle; 2],
}

impl Stack {
    pub fn new(shared: Uri, dedicated: Uri, state: &Path) -> Result<Self, BoxError> {
        let bucket = LeakyBucketLayer::builder().rate(20_000, SECOND).http();
        let limit = AdaptiveConcurrencyLimitLayer::builder().max_concurrency_limit(100);
        let limit = limit.http().hold(BodyHold::until_end().max_hold(TIMEOUT));

        let paced = bucket.clone().name("dedicated").backpressure().build()?;
        let limited = limit.clone().name("dedicated").build()?;
        let queued = bucket.name("shared").max_wait(TIMEOUT).fair_by(|job: &Job| job.tenant);
        let queued = queued.priority(|job: &Job| PRIORITIES[job.tenant as usize % 3]).build()?;
        let keyed = limit.name("shared").queue(40, TIMEOUT).key(|job: &Job| job.tenant);
        let keyed = keyed.max_keys(16).build()?;
        let (buckets, limits) =
            ([paced.handle(), queued.handle()], [limited.handle(), keyed.handle()]);

        let plan = Plan::new(CAPS.map(|cap| Stage::per(cap, WINDOW)))?.min_stage_length(WINDOW);
        let dedicated =
            ServiceBuilder::new().layer(paced).layer(limited).service(client(dedicated));
        let dedicated = Service::new(dedicated.map_err(Into::into));
        let pool = WarmupRoutingLayer::builder()
            .plan(plan.advance(Advance::Calendar).ending(Ending::KeepLastCap))
            .health(Health::default().rest(TIMEOUT))
            .store(FileStore::open(state)?)
            .pool(MEMBERS.map(|name| Member::new(name, dedicated.clone())))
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
            dedicated,
            queued,
            buckets,
            limits,
        })
    }

    pub async fn change_a_setting(&self, rng: &mut Rng) -> Result<(), BoxError> {
        let side = rng.usize(..2);
        match rng.u8(..10) {
            0..3 => self.buckets[side]
                .set_rate([300, 3_000, 20_000, 1_000_000][rng.usize(..4)], SECOND)?,
            3 | 4 => self.limits[side].set_bounds(1, rng.usize(1..100))?,
            5 => self.warmup.set_stage(rng.usize(..CAPS.len()))?,
            6 if rng.bool() => self.warmup.pause(),
            6 | 7 => self.warmup.resume(),
            8 => {
                let name = MEMBERS[rng.usize(..MEMBERS.len())];
                if !self.pool.remove_member(name).await? {
                    self.pool.add_member(Member::new(name, self.dedicated.clone()))?;
                }
            }
            _ => {
                let acquire = |tenant| self.queued.acquire().tenant(tenant).cost(3).into_future();
                for mut permit in join_all((0..20).map(acquire)).await.into_iter().flatten() {
                    permit.settle(rng.u64(..6));
                }
            }
        }
        Ok(())
    }
}
