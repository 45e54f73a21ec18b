//! Running a model on a paused tokio clock, and a backend that counts.

use std::{
    convert::Infallible,
    rc::Rc,
    sync::{Arc, Mutex, atomic::Ordering},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use loom::{
    sync::atomic::AtomicUsize,
    thread::{self, JoinHandle},
};
use tokio::{
    runtime::{Builder, Runtime},
    time::{Instant, sleep},
};
use tower::{Service, ServiceExt};

pub const HOUR: Duration = Duration::from_secs(3_600);

const PREEMPTIONS: usize = 2;

/// loom's threads are coroutines on this one, so they all see the runtime and its paused clock.
pub fn model(run: fn(Rc<Runtime>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.max_branches = 10_000;
    builder.check(move || {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        let runtime = Rc::new(runtime.unwrap());
        let _context = runtime.enter();
        let shared = runtime.clone();
        spawn(move || run(shared)).join().unwrap();
    });
}

pub fn spawn<T: 'static>(run: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    thread::spawn(run)
}

/// Lets time pass and timers fire, while other threads run, until `is_done`.
pub fn tick_until(runtime: &Runtime, tick: Duration, is_done: impl Fn() -> bool) {
    while !is_done() {
        runtime.block_on(async { sleep(tick).await });
        thread::yield_now();
    }
}

/// The response future, if the service is ready at once.
pub fn try_call<S: Service<u32> + Clone>(service: &S, request: u32) -> Option<S::Future> {
    Some(service.clone().ready_oneshot().now_or_never()?.ok()?.call(request))
}

#[derive(Default)]
struct Seen {
    calls: Vec<(u32, Instant)>,
    in_flight: usize,
    peak: usize,
}

/// Counts a request as in flight from `call` until its future is polled or dropped.
#[derive(Clone, Default)]
pub struct Backend {
    seen: Arc<Mutex<Seen>>,
    is_unready: bool,
}

impl Backend {
    pub fn unready() -> Self {
        Self { is_unready: true, ..Self::default() }
    }

    pub fn calls(&self) -> Vec<(u32, Instant)> {
        self.seen.lock().unwrap().calls.clone()
    }

    pub fn requests(&self) -> Vec<u32> {
        self.calls().iter().map(|call| call.0).collect()
    }

    pub fn count(&self) -> usize {
        self.calls().len()
    }

    pub fn peak(&self) -> usize {
        self.seen.lock().unwrap().peak
    }
}

/// A point at which loom may switch threads, which it does only around shared writes.
fn let_others_run() {
    loom::lazy_static! {
        static ref TURNSTILE: AtomicUsize = AtomicUsize::new(0);
    }
    TURNSTILE.fetch_add(1, Ordering::Relaxed);
}

struct InFlight(Arc<Mutex<Seen>>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.lock().unwrap().in_flight -= 1;
    }
}

impl Service<u32> for Backend {
    type Response = ();
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<(), Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        if self.is_unready { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    fn call(&mut self, request: u32) -> Self::Future {
        let_others_run();
        let mut seen = self.seen.lock().unwrap();
        seen.calls.push((request, Instant::now()));
        seen.in_flight += 1;
        seen.peak = seen.peak.max(seen.in_flight);
        let in_flight = InFlight(self.seen.clone());
        Box::pin(async move {
            let_others_run();
            drop(in_flight);
            Ok(())
        })
    }
}
