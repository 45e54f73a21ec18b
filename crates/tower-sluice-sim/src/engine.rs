//! Virtual time with nanosecond timers, on top of tokio's paused clock.
//!
//! tokio's own timers tick at 1 ms, which would distort short service times. So the models sleep
//! on a heap of their own, and the engine moves tokio's clock to each entry exactly. The layers
//! keep tokio's timers, with the same granularity as in production.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::BinaryHeap,
    future::{Future, poll_fn},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered, task::AtomicWaker,
};
use tokio::time::Instant;

const TICK: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Agenda {
    origin: Option<Instant>,
    /// The time in nanoseconds, and an index into `wakers`.
    timers: BinaryHeap<Reverse<(u64, usize)>>,
    wakers: Vec<Option<Waker>>,
    free: Vec<usize>,
    spawned: Vec<LocalBoxFuture<'static, ()>>,
}

thread_local! {
    static AGENDA: RefCell<Agenda> = RefCell::default();
}

/// The time since the run began.
pub fn now() -> Duration {
    AGENDA.with_borrow(|agenda| agenda.origin.map_or(Duration::ZERO, |origin| origin.elapsed()))
}

pub async fn sleep(span: Duration) {
    sleep_until(now().saturating_add(span)).await;
}

pub async fn sleep_until(time: Duration) {
    let mut is_set = false;
    poll_fn(|cx| {
        if now() >= time {
            return Poll::Ready(());
        }
        if !std::mem::replace(&mut is_set, true) {
            AGENDA.with_borrow_mut(|agenda| {
                let index = agenda.free.pop().unwrap_or_else(|| {
                    agenda.wakers.push(None);
                    agenda.wakers.len() - 1
                });
                agenda.wakers[index] = Some(cx.waker().clone());
                agenda
                    .timers
                    .push(Reverse((time.as_nanos().try_into().unwrap_or(u64::MAX), index)));
            });
        }
        Poll::Pending
    })
    .await;
}

pub fn spawn(actor: impl Future<Output = ()> + 'static) {
    AGENDA.with_borrow_mut(|agenda| agenda.spawned.push(actor.boxed_local()));
}

/// Runs `main`, and what it spawns, until `main` ends.
pub fn run<T>(main: impl Future<Output = T>) -> std::io::Result<T> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
    Ok(runtime.block_on(tokio::task::unconstrained(async {
        AGENDA.set(Agenda { origin: Some(Instant::now()), ..Agenda::default() });
        let output = drive(main).await;
        drop(AGENDA.take());
        output
    })))
}

#[derive(Default)]
struct Flag {
    is_set: AtomicBool,
    engine: AtomicWaker,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_set.store(true, Relaxed);
        self.engine.wake();
    }
}

async fn drive<T>(main: impl Future<Output = T>) -> T {
    let output = RefCell::new(None);
    let mut actors = FuturesUnordered::new();
    actors.push(async { *output.borrow_mut() = Some(main.await) }.boxed_local());
    let flag = Arc::new(Flag::default());
    let waker = Waker::from(flag.clone());
    let metrics = tokio::runtime::Handle::current().metrics();
    let mut yielded_at = Duration::ZERO;
    loop {
        flag.is_set.store(false, Relaxed);
        while let Poll::Ready(Some(())) = actors.poll_next_unpin(&mut Context::from_waker(&waker)) {
        }
        if let Some(output) = output.take() {
            return output;
        }
        let (any_spawned, next) = AGENDA.with_borrow_mut(|agenda| {
            let any_spawned = !agenda.spawned.is_empty();
            actors.extend(agenda.spawned.drain(..));
            (
                any_spawned,
                agenda.timers.peek().map(|Reverse((time, _))| Duration::from_nanos(*time)),
            )
        });
        if any_spawned || flag.is_set.load(Relaxed) {
            continue;
        }

        let now = now();
        let gap = next.unwrap_or(Duration::MAX).saturating_sub(now);
        if gap > 2 * TICK {
            // Lets tokio jump ahead, and stop at any timer of the layers that comes first.
            let mut doze = pin!(tokio::time::sleep(gap - 2 * TICK));
            let woken = poll_fn(|cx| {
                flag.engine.register(cx.waker());
                if flag.is_set.load(Relaxed) {
                    Poll::Ready(true)
                } else {
                    doze.as_mut().poll(cx).map(|()| false)
                }
            });
            let woken = woken.await;
            flag.engine.take();
            if woken {
                continue;
            }
        } else if now >= yielded_at + TICK / 2 || metrics.num_alive_tasks() > 0 {
            yielded_at = now;
            tokio::task::yield_now().await;
            if flag.is_set.load(Relaxed) {
                continue;
            }
        }
        fire_next_timer();
    }
}

fn fire_next_timer() {
    let next = AGENDA.with_borrow_mut(|agenda| {
        let Reverse((time, index)) = agenda.timers.pop()?;
        agenda.free.push(index);
        Some((Duration::from_nanos(time), agenda.wakers[index].take()?))
    });
    if let Some((time, waker)) = next {
        // The first poll moves the clock. The rest of `advance` only yields, which is slow.
        tokio::time::advance(time.saturating_sub(now())).now_or_never();
        waker.wake();
    }
}
