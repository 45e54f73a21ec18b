//! The real layers, stacked as a scenario says.

use std::{
    future::ready,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use tower::{
    BoxError, Layer, Service, ServiceExt, service_fn, timeout::TimeoutLayer, util::BoxCloneService,
};
use tower_sluice::{
    AdaptiveConcurrencyLimitLayer, InvalidSetting, LeakyBucketLayer, Outcome, WarmupRoutingLayer,
    concurrency::{self, Aimd, Auto, Fixed},
    config::LeakyBucketConfig,
    leaky_bucket, warmup,
};

use crate::{
    backend::{Backend, Overloaded, Reply, Request, UntilEnd},
    engine,
    rivals::{Gradient2, Vegas, Windowed},
    scenario::{Algorithm, Class, Limit, Scenario},
    store::ModelStore,
};

pub type Client = BoxCloneService<Request, (), BoxError>;
/// A client whose responses have yet to be read.
type Unread = BoxCloneService<Request, Reply, BoxError>;

/// What all the clients of a run have in common.
#[derive(Clone, Default)]
pub struct World {
    pub backend: Option<Arc<Backend>>,
    /// A warm-up's shared backend. With none, it answers at once.
    pub shared: Option<Arc<Backend>>,
    pub store: Option<Arc<ModelStore>>,
    /// When each request reached a warm-up's dedicated side.
    pub dedicated: Arc<Mutex<Vec<Duration>>>,
}

/// One client process.
#[derive(Clone)]
pub struct Stack {
    pub client: Client,
    pub limit: Option<concurrency::Handle>,
    pub bucket: Option<leaky_bucket::Handle>,
    pub warmup: Option<warmup::Handle>,
}

/// The table of the scenario that has a bad setting, and the error.
type Fault = (&'static str, InvalidSetting);

pub fn check(scenario: &Scenario) -> Result<(), Fault> {
    Stack::new(scenario, &World::default(), SystemTime::UNIX_EPOCH, 0).map(drop)
}

/// Whether a bucket is in queue mode, and not in back-pressure.
pub fn queues(bucket: &LeakyBucketConfig) -> bool {
    bucket.capacity.is_some() || bucket.max_wait.is_some()
}

/// Gives either limiter's builder the tenants, weights and priorities of `$classes`.
macro_rules! with_classes {
    ($builder:expr, $classes:expr) => {{
        let classes: &[Class] = $classes;
        let tenants: Vec<Arc<str>> =
            classes.iter().map(|it| it.tenant.as_deref().unwrap_or_default().into()).collect();
        let priorities: Vec<_> = classes.iter().map(|it| it.priority).collect();
        let weights = classes.iter().filter_map(|it| it.tenant.as_ref().zip(it.weight));
        weights
            .fold($builder, |builder, (tenant, weight)| builder.tenant_weight(tenant, weight.0))
            .fair_by(move |it: &Request| tenants[usize::from(it.class)].clone())
            .priority(move |it: &Request| priorities[usize::from(it.class)].into())
    }};
}

fn classify<T>(result: &Result<T, BoxError>) -> Outcome {
    match result {
        Ok(_) => Outcome::Success,
        Err(error) => Outcome::Overload {
            retry_after: error.downcast_ref().and_then(|it: &Overloaded| it.retry_after),
        },
    }
}

fn read_to_end<S>(service: S) -> Client
where
    S: Service<Request, Response = Reply, Error = BoxError, Future: Send> + Clone + Send + 'static,
{
    service.and_then(Reply::read_to_end).boxed_clone()
}

/// A client for `backend`, with the traffic's timeout. With no backend, it is answered at once.
fn connect(backend: Option<Arc<Backend>>, scenario: &Scenario) -> Unread {
    let client = match backend {
        Some(backend) => service_fn(move |request| backend.clone().call(request))
            .map_err(Into::into)
            .boxed_clone(),
        None => service_fn(|_| ready(Ok(Reply::default()))).boxed_clone(),
    };
    match scenario.traffic.timeout {
        Some(timeout) => TimeoutLayer::new(timeout.0).layer(client).boxed_clone(),
        None => client,
    }
}

fn limited(
    client: Unread,
    spec: &Limit,
    classes: &[Class],
    wall_time: SystemTime,
) -> Result<(Client, Option<concurrency::Handle>), InvalidSetting> {
    let max = spec.max.map_or(Limit::DEFAULT_MAX, |it| it.0);
    let mut builder = AdaptiveConcurrencyLimitLayer::builder()
        .classifier(classify::<Reply>)
        .hold(UntilEnd)
        .wall_time(wall_time)
        .min_concurrency(spec.min.map_or(1, |it| it.0))
        .max_concurrency_limit(max);
    if let Some(initial) = spec.initial {
        builder = builder.initial_concurrency(initial.0);
    }
    builder = match spec.algorithm {
        Algorithm::Auto | Algorithm::Unlimited => match spec.target_rtt {
            Some(target) => builder.algorithm(Auto::default().target_rtt(target.0)),
            None => builder,
        },
        Algorithm::Aimd => builder.algorithm(Aimd::default()),
        Algorithm::Vegas => builder.algorithm(Windowed::<Vegas>::default()),
        Algorithm::Gradient2 => builder.algorithm(Windowed::<Gradient2>::default()),
        Algorithm::Fixed => builder.algorithm(Fixed::new(max)),
    };
    Ok(match spec.queue {
        Some(queue) => {
            let builder = builder.queue(queue.capacity.0, queue.max_wait.0);
            let builder = if queue.adaptive_lifo { builder.adaptive_lifo() } else { builder };
            if classes.is_empty() {
                let layer = builder.build()?;
                (read_to_end(layer.layer(client)), Some(layer.handle()))
            } else {
                let layer = with_classes!(builder, classes).build()?;
                (read_to_end(layer.layer(client)), Some(layer.handle()))
            }
        }
        None => {
            let layer = builder.build()?;
            (read_to_end(layer.layer(client)), Some(layer.handle()))
        }
    })
}

impl Stack {
    /// Outermost first: warm-up, and on its dedicated side bucket, limit, timeout and backend.
    pub fn new(
        scenario: &Scenario,
        world: &World,
        wall_time: SystemTime,
        seed: u64,
    ) -> Result<Self, Fault> {
        let client = connect(world.backend.clone(), scenario);
        let (client, limit) = match scenario.limit.filter(|it| it.algorithm != Algorithm::Unlimited)
        {
            Some(spec) => limited(client, &spec, &scenario.traffic.classes, wall_time)
                .map_err(|error| ("limit", error))?,
            None => (read_to_end(client), None),
        };
        let mut stack = Self { client, limit, bucket: None, warmup: None };
        stack.add_bucket(scenario).map_err(|error| ("bucket", error))?;
        stack.add_warmup(scenario, world, wall_time, seed).map_err(|error| ("warmup", error))?;
        Ok(stack)
    }

    fn add_bucket(&mut self, scenario: &Scenario) -> Result<(), InvalidSetting> {
        let Some(config) = &scenario.bucket else { return Ok(()) };
        let builder = LeakyBucketLayer::builder().config(config)?.classifier(classify::<()>);
        let cost = scenario.traffic.cost.0 as u64;
        self.bucket = Some(if !queues(config) {
            self.wrap(builder.backpressure().build()?).handle()
        } else if !scenario.traffic.classes.is_empty() {
            let builder = with_classes!(builder, &scenario.traffic.classes);
            self.wrap(builder.cost(move |_: &Request| cost).build()?).handle()
        } else if cost > 1 {
            self.wrap(builder.cost(move |_: &Request| cost).build()?).handle()
        } else {
            self.wrap(builder.build()?).handle()
        });
        Ok(())
    }

    fn add_warmup(
        &mut self,
        scenario: &Scenario,
        world: &World,
        wall_time: SystemTime,
        seed: u64,
    ) -> Result<(), InvalidSetting> {
        let Some(config) = &scenario.warmup else { return Ok(()) };
        let (log, cost) = (world.dedicated.clone(), scenario.traffic.cost.0 as u64);
        let dedicated = self.client.clone().map_request(move |request| {
            log.lock().expect("the run ends at the first panic").push(engine::now());
            request
        });
        let mut builder =
            WarmupRoutingLayer::builder().seed(seed).wall_time(wall_time).config(config)?;
        if let Some(store) = &world.store {
            builder = builder.store(store.clone());
        }
        let layer = builder.cost(move |_: &Request| cost).dedicated(dedicated).build()?;
        self.client = match &world.shared {
            Some(_) => {
                layer.layer(read_to_end(connect(world.shared.clone(), scenario))).boxed_clone()
            }
            // Runs of many days send nearly everything here, so it is kept cheap.
            None => layer.layer(service_fn(|_| ready(Ok::<_, BoxError>(())))).boxed_clone(),
        };
        self.warmup = Some(layer.handle());
        Ok(())
    }

    fn wrap<L>(&mut self, layer: L) -> L
    where
        L: Layer<Client>,
        L::Service: Service<Request, Response = (), Error = BoxError, Future: Send>
            + Clone
            + Send
            + 'static,
    {
        self.client = layer.layer(self.client.clone()).boxed_clone();
        layer
    }
}
