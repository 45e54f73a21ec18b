//! One run of a scenario: setting up its actors, and recording what happens.

use std::{
    cell::RefCell,
    rc::Rc,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use tower_sluice::warmup::{Snapshot, Status};

use crate::{
    backend::{Backend, Counts},
    engine,
    rollout::{Rollout, Window},
    scenario::{self, MAX_CALLERS, MAX_REQUESTS, Scenario},
    stack::{Stack, World},
    store::ModelStore,
    traffic::{Call, Callers, Tally},
};

/// The run is sampled this many times, and at the edges of its targets.
pub const SAMPLES: u32 = 600;
/// A rollout is looked at every second, or in a long run this many times.
const SHARE_SAMPLES: u32 = 100_000;

/// A run stops early when the backend has refused this many requests, and most of all. More of the
/// same would take minutes and tell nothing.
const FLOOD: u64 = 1_000_000;

/// The state of a run at one time.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub at: Duration,
    pub backend: Counts,
    pub offered: u64,
    pub rejected: u64,
    /// Sums over the clients.
    pub limit: usize,
    pub waiting: usize,
    pub stage: usize,
}

#[derive(Debug)]
pub struct Recording {
    pub samples: Vec<Sample>,
    /// Those of open-loop traffic, in order.
    pub calls: Vec<Call>,
    /// With this run's drift and autoscaling.
    pub backend: Option<scenario::Backend>,
    pub windows: Vec<Window>,
    /// When each request went to the dedicated backend.
    pub dedicated: Vec<Duration>,
    /// When the warm-up's plan ended.
    pub finished_at: Option<Duration>,
    /// If the plan has a stage with a share.
    pub rollout: Option<Rollout>,
}

struct Cast {
    scenario: Scenario,
    world: World,
    wall_start: SystemTime,
    tally: Rc<Tally>,
    stacks: RefCell<Vec<Rc<RefCell<Stack>>>>,
    windows: RefCell<(Vec<Window>, Option<Duration>)>,
    rollout: RefCell<Option<Rollout>>,
}

pub fn run(scenario: &Scenario, seed: u64) -> Result<Recording> {
    let mut rng = Rng::with_seed(seed);
    let clients = scenario.traffic.clients.0;
    let wall_start = SystemTime::UNIX_EPOCH + Duration::from_micros(rng.u64(1 << 50..1 << 51));
    let world = World {
        backend: scenario
            .backend
            .as_ref()
            .map(|spec| Backend::new(spec, clients, rng.fork().get_seed())),
        shared: scenario
            .shared
            .as_ref()
            .map(|spec| Backend::new(spec, clients, rng.fork().get_seed())),
        store: scenario
            .store
            .map(|spec| Arc::new(ModelStore::new(spec, (clients > 1).then_some(wall_start)))),
        dedicated: Arc::default(),
    };
    let keeps_calls = scenario.backend.is_some() && scenario.traffic.is_open_loop();
    engine::run(async {
        let (scenario, tally) = (scenario.clone(), Rc::new(Tally::new(seed, keeps_calls)));
        let cast = Rc::new(Cast {
            scenario,
            world,
            wall_start,
            tally,
            stacks: RefCell::default(),
            windows: RefCell::default(),
            rollout: RefCell::default(),
        });
        cast.start(&mut rng)?;
        let samples = cast.sample().await?;
        let (windows, finished_at) = cast.windows.take();
        let dedicated = std::mem::take(
            &mut *cast.world.dedicated.lock().expect("the run ends at the first panic"),
        );
        let calls = cast.tally.calls.as_ref().map(RefCell::take).unwrap_or_default();
        let backend = cast.world.backend.as_ref().map(|it| it.history());
        let mut rollout = cast.rollout.take();
        rollout.iter_mut().for_each(|rollout| rollout.count(&dedicated));
        Ok(Recording { samples, calls, backend, windows, dedicated, finished_at, rollout })
    })?
}

fn is_known(snapshot: &Snapshot) -> bool {
    !matches!(snapshot.status, Status::Loading | Status::ShutDown | Status::StoreFailing(_))
}

impl Cast {
    fn start(self: &Rc<Self>, rng: &mut Rng) -> Result<()> {
        let traffic = &self.scenario.traffic;
        let outer_timeout = traffic.outer_timeout.map(|it| it.0);
        // With skew, the n-th client has 1/n of the first one's traffic.
        let weight = |index: usize| if traffic.skewed { 1.0 / (index + 1) as f64 } else { 1.0 };
        let total_weight: f64 = (0..traffic.clients.0).map(weight).sum();
        let timing = rng.fork();
        for index in 0..traffic.clients.0 {
            let stack = Rc::new(RefCell::new(self.boot(&self.scenario, rng)?));
            self.stacks.borrow_mut().push(stack.clone());
            let (tally, classes) = (self.tally.clone(), traffic.classes.as_slice().into());
            let callers = Callers { index: Some(index), stack, tally, outer_timeout, classes };
            let share = weight(index) / total_weight;
            let (traffic, rng, timing) = (traffic.clone(), rng.fork(), timing.clone());
            engine::spawn(async move {
                engine::sleep(traffic.join_every.0 * index as u32).await;
                callers.send_all(traffic, share, rng, timing).await;
            });
        }

        let bare = Scenario { limit: None, bucket: None, warmup: None, ..self.scenario.clone() };
        let stack = Rc::new(RefCell::new(self.boot(&bare, rng)?));
        let neighbour = Callers {
            index: None,
            stack,
            tally: Rc::default(),
            outer_timeout: None,
            classes: Rc::default(),
        };
        engine::spawn(neighbour.saturate(traffic.greedy_neighbour.0));

        let autoscale = self.scenario.backend.as_ref().and_then(|it| it.autoscale);
        if let Some((backend, spec)) = self.world.backend.clone().zip(autoscale) {
            engine::spawn(backend.autoscale(spec));
        }

        let store = self.scenario.store.unwrap_or_default();
        for (every, is_graceful) in [(store.restart_every, true), (store.crash_every, false)] {
            if let Some(every) = every {
                engine::spawn(self.clone().restart(every.0, is_graceful, rng.fork()));
            }
        }
        let plan = self.scenario.warmup.as_ref().and_then(|it| it.plan.as_ref());
        if plan.is_some_and(|plan| plan.stages().iter().any(|it| it.as_percent().is_some())) {
            engine::spawn(self.clone().watch_shares());
        } else {
            engine::spawn(self.clone().watch_windows());
        }
        Ok(())
    }

    fn boot(&self, scenario: &Scenario, rng: &mut Rng) -> Result<Stack> {
        let skew = scenario.traffic.clock_skew.0;
        let wall_time = self.wall_start + engine::now() + skew.mul_f64(2.0 * rng.f64()) - skew;
        let stack = Stack::new(scenario, &self.world, wall_time, rng.u64(..))
            .map_err(|(_, error)| anyhow!(error))?;
        if let Some(handle) = stack.warmup.clone().filter(|_| self.world.store.is_some()) {
            // With the store down this fails, and the layer tries again by itself.
            engine::spawn(async move { drop(handle.sync().await) });
        }
        Ok(stack)
    }

    /// Restarts a random client at a random time in each period.
    async fn restart(self: Rc<Self>, every: Duration, is_graceful: bool, mut rng: Rng) {
        for period in 0.. {
            engine::sleep_until(every.mul_f64(f64::from(period) + rng.f64())).await;
            let stack = self.stacks.borrow()[rng.usize(..self.scenario.traffic.clients.0)].clone();
            let warmup = stack.borrow().warmup.clone();
            if let Some(handle) = warmup.filter(|_| is_graceful) {
                let _ = handle.shutdown().await;
            }
            stack.replace(self.boot(&self.scenario, &mut rng).expect("it booted before"));
        }
    }

    fn warmup_snapshot(&self) -> Option<Snapshot> {
        Some(self.stacks.borrow()[0].borrow().warmup.as_ref()?.snapshot())
    }

    /// A stage with a share can end at any time, so this looks often.
    async fn watch_shares(self: Rc<Self>) {
        let interval = (self.scenario.duration.0 / SHARE_SAMPLES).max(Duration::from_secs(1));
        while let Some(snapshot) = self.warmup_snapshot() {
            if is_known(&snapshot) {
                let (mut rollout, mut windows) =
                    (self.rollout.borrow_mut(), self.windows.borrow_mut());
                rollout.get_or_insert_default().note(&snapshot, engine::now(), &mut windows.0);
            }
            engine::sleep(interval).await;
        }
    }

    /// Notes each window's cap. What was sent in it is counted apart from the layer.
    async fn watch_windows(self: Rc<Self>) {
        let mut start = Duration::ZERO;
        while let Some(snapshot) = self.warmup_snapshot() {
            if !is_known(&snapshot) {
                engine::sleep(Duration::from_millis(100)).await;
                continue;
            }
            let now = engine::now();
            {
                let (windows, finished_at) = &mut *self.windows.borrow_mut();
                if snapshot.stage == snapshot.stage_count {
                    finished_at.get_or_insert(start);
                }
                for it in &snapshot.windows {
                    let last =
                        windows.iter().rev().take(64).find(|old| old.length == it.cap.window);
                    if last.is_none_or(|last| last.start + last.length <= start) {
                        windows.push(Window {
                            start,
                            length: it.cap.window,
                            cap: it.cap.limit,
                            stage: snapshot.stage,
                        });
                    }
                }
            }
            let Some(shortest) = snapshot.windows.first() else { return };
            let is_new = |it: &&Window| it.start + it.length > now;
            let ends = self
                .windows
                .borrow()
                .0
                .iter()
                .rev()
                .take(64)
                .filter(is_new)
                .map(|it| it.start + it.length)
                .min();
            start = ends.unwrap_or(now + shortest.ends_in);
            // With a store, the layer's windows are a moment behind the run's.
            engine::sleep_until(start + shortest.cap.window / 1_000).await;
        }
    }

    async fn sample(&self) -> Result<Vec<Sample>> {
        let end = self.scenario.duration.0;
        let edges = self
            .scenario
            .targets
            .iter()
            .flat_map(|it| [Some(it.from), it.to])
            .flatten()
            .map(|it| it.0);
        let mut times: Vec<_> =
            (0..=SAMPLES).map(|index| end * index / SAMPLES).chain(edges).collect();
        times.sort_unstable();
        times.dedup();
        let mut samples = Vec::new();
        for at in times {
            engine::sleep_until(at).await;
            ensure!(
                !self.tally.is_too_large(),
                "stopped at {at:?}: a run may have at most {MAX_REQUESTS} requests, and {MAX_CALLERS} open at once"
            );
            let mut sample = Sample {
                at,
                backend: self.world.backend.as_ref().map(|it| it.counts()).unwrap_or_default(),
                offered: self.tally.offered.get(),
                rejected: self.tally.rejected.get(),
                stage: self.warmup_snapshot().map_or(0, |it| it.stage),
                ..Sample::default()
            };
            for stack in self.stacks.borrow().iter() {
                let stack = stack.borrow();
                let limit = stack.limit.as_ref().map(|it| it.snapshot());
                sample.limit += limit.as_ref().map_or(0, |it| it.limit);
                sample.waiting += limit.as_ref().map_or(0, |it| it.waiting)
                    + stack.bucket.as_ref().map_or(0, |it| it.snapshot().waiting);
            }
            let Counts { refused, arrived, .. } = sample.backend;
            samples.push(sample);
            if refused > FLOOD && refused > arrived / 2 {
                break;
            }
        }
        Ok(samples)
    }
}
