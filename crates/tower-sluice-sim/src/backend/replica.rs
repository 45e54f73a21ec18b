//! One process of a backend: its workers, its queue and its batch.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use super::{conditions::finish_time, lock};
use crate::{
    engine,
    scenario::{Batching, Pauses},
};

#[derive(Debug)]
pub struct Replica {
    /// Its service times, as a multiple of the backend's.
    pub slowness: f64,
    pub queued: Gauge,
    pub serving: Gauge,
    workers: Semaphore,
    /// The permits that the semaphore has, free or not, and how many it should have.
    permits: AtomicUsize,
    wanted: AtomicUsize,
    batch: Mutex<Batch>,
}

#[derive(Debug, Default)]
struct Batch {
    /// The steps that have begun.
    steps: u64,
    is_running: bool,
    /// By the step after which they are told.
    waiters: BTreeMap<u64, Vec<oneshot::Sender<()>>>,
}

impl Replica {
    pub fn new(slowness: f64) -> Arc<Self> {
        Arc::new(Self {
            slowness,
            queued: Gauge::default(),
            serving: Gauge::default(),
            workers: Semaphore::new(0),
            permits: AtomicUsize::new(0),
            wanted: AtomicUsize::new(0),
            batch: Mutex::default(),
        })
    }

    /// Busy workers above the new number go when they finish.
    pub fn resize(&self, wanted: usize) {
        self.wanted.store(wanted, Relaxed);
        let permits = self.permits.load(Relaxed);
        if wanted > permits {
            self.workers.add_permits(wanted - permits);
            self.permits.store(wanted, Relaxed);
        } else if wanted < permits {
            self.permits.fetch_sub(self.workers.forget_permits(permits - wanted), Relaxed);
        }
    }

    pub fn is_full(&self) -> bool {
        self.workers.available_permits() == 0
    }

    pub async fn worker(&self) -> Worker<'_> {
        let _queued = self.queued.count();
        Worker { replica: self, permit: self.workers.acquire().await.ok() }
    }

    /// Waits for `steps` whole steps of the batch.
    pub async fn run_steps(self: &Arc<Self>, steps: u64, spec: Batching, pauses: Option<Pauses>) {
        let (sender, done) = oneshot::channel();
        {
            let batch = &mut *lock(&self.batch);
            batch.waiters.entry(batch.steps + steps).or_default().push(sender);
            if !std::mem::replace(&mut batch.is_running, true) {
                engine::spawn(self.clone().step_batch(spec, pauses));
            }
        }
        let _ = done.await;
    }

    async fn step_batch(self: Arc<Self>, spec: Batching, pauses: Option<Pauses>) {
        while !lock(&self.batch).waiters.is_empty() {
            lock(&self.batch).steps += 1;
            let work = spec.step_time(self.serving.get() as f64);
            engine::sleep_until(finish_time(pauses, engine::now(), work)).await;
            let finished = {
                let batch = &mut *lock(&self.batch);
                batch.waiters.remove(&batch.steps)
            };
            if let Some(senders) = finished {
                senders.into_iter().for_each(|sender| _ = sender.send(()));
                // Lets those from the queue join before the next step.
                engine::sleep(std::time::Duration::from_nanos(1)).await;
            }
        }
        lock(&self.batch).is_running = false;
    }
}

pub struct Worker<'a> {
    replica: &'a Replica,
    permit: Option<SemaphorePermit<'a>>,
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        let Replica { permits, wanted, .. } = self.replica;
        if permits.load(Relaxed) > wanted.load(Relaxed)
            && let Some(permit) = self.permit.take()
        {
            permits.fetch_sub(1, Relaxed);
            permit.forget();
        }
    }
}

/// A number of requests.
#[derive(Debug, Default)]
pub struct Gauge(AtomicUsize);

impl Gauge {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Adds one for as long as the guard lives, so that a cancelled request leaves none behind.
    pub fn count(&self) -> Counted<'_> {
        self.0.fetch_add(1, Relaxed);
        Counted(self)
    }
}

pub struct Counted<'a>(&'a Gauge);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
