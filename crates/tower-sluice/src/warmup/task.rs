//! A background task that another runtime can take over.
//!
//! A runtime can be alive and run nothing, as that of a blocking wrapper does between calls. A task
//! that is stuck there would keep its warm-up from the store for good.

use std::{
    future::{Future, poll_fn},
    pin::{Pin, pin},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use tokio::{
    runtime::{Handle, Id},
    time::sleep,
};

use crate::{
    clock::{Clock, Stamp},
    sync::Mutex,
};

/// A task shows this often that its runtime is running. It is stuck after missing a few.
const HEARTBEAT: Duration = Duration::from_millis(250);
pub(super) const STUCK_AFTER: Duration = Duration::from_secs(1);

type Work = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(super) struct Task {
    clock: Clock,
    runtime: OnceLock<Id>,
    polled_at: AtomicU64,
    work: Mutex<Option<Work>>,
}

impl Task {
    pub(super) fn new(clock: Clock) -> Arc<Self> {
        let polled_at = Stamp::of(clock.now()).nanos().into();
        Arc::new(Self { clock, runtime: OnceLock::new(), polled_at, work: Mutex::new(None) })
    }

    pub(super) fn start(
        self: Arc<Self>,
        runtime: &Handle,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        *self.work.lock() = Some(Box::pin(work));
        self.runtime.get_or_init(|| runtime.id());
        runtime.spawn(async move { while !self.run_for(HEARTBEAT).await {} });
    }

    /// Whether it is on another runtime than the caller, and that one runs nothing.
    pub(super) fn is_stuck(&self) -> bool {
        let is_elsewhere = |id| Handle::try_current().is_ok_and(|current| current.id() != id);
        let polled_at = Duration::from_nanos(self.polled_at.load(Relaxed));
        self.runtime.get().copied().is_some_and(is_elsewhere)
            && self.clock.now() > polled_at + STUCK_AFTER
    }

    /// Drops the work here and now. Aborting the task would wait for its runtime.
    pub(super) fn cancel(&self) {
        let work = self.work.lock().take();
        drop(work);
    }

    /// Returns whether the work is over.
    async fn run_for(&self, span: Duration) -> bool {
        // Made only if the work has to wait, so that quick work needs no timer.
        let mut beat = pin!(async { sleep(span).await });
        poll_fn(|cx| {
            self.polled_at.store(Stamp::of(self.clock.now()).nanos(), Relaxed);
            // Out of its lock while it runs, since the work itself can lead to `cancel`.
            let Some(mut work) = self.work.lock().take() else { return Poll::Ready(true) };
            if work.as_mut().poll(cx).is_ready() {
                return Poll::Ready(true);
            }
            *self.work.lock() = Some(work);
            beat.as_mut().poll(cx).map(|()| false)
        })
        .await
    }
}
