//! What joining and leaving a fair queue cost, with few tenants and with very many.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::Instant;
use tower::BoxError;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, concurrency::Fixed};

use super::{median, print_header, runtime};

/// Tenants, and waiters.
const QUEUES: [(usize, usize); 3] = [(10, 20), (10, 200_000), (100_000, 200_000)];
const TURNS: usize = 400_000;
const ROUNDS: usize = 7;

/// Writes down which waiter was woken.
struct Index(usize, Arc<AtomicUsize>);

impl Wake for Index {
    fn wake(self: Arc<Self>) {
        self.1.store(self.0, Relaxed);
    }
}

/// The nanoseconds for one waiter to be served, and its tenant to join again at a random cost.
fn time(tenants: usize, waiters: usize) -> Result<f64, BoxError> {
    let limit = AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(1));
    let limit = limit.queue(waiters, Duration::from_secs(3_600)).build()?;
    let (mut rng, woken) = (fastrand::Rng::with_seed(1), Arc::new(AtomicUsize::new(0)));
    let wakers: Vec<Waker> =
        (0..waiters).map(|index| Arc::new(Index(index, woken.clone())).into()).collect();
    let mut join = |index: usize| {
        let mut waiter = limit.acquire().tenant(index % tenants).cost(rng.u64(1..10)).into_future();
        assert!(waiter.poll_unpin(&mut Context::from_waker(&wakers[index])).is_pending());
        waiter
    };
    let mut permit = limit.acquire().now()?;
    let mut queue: Vec<_> = (0..waiters).map(&mut join).collect();

    let start = Instant::now();
    for _ in 0..TURNS {
        drop(permit);
        let index = woken.load(Relaxed);
        let Poll::Ready(next) = queue[index].poll_unpin(&mut Context::from_waker(&wakers[index]))
        else {
            return Err("the waiter that was woken had no turn".into());
        };
        permit = next?;
        queue[index] = join(index);
    }
    Ok(start.elapsed().as_secs_f64() * 1e9 / TURNS as f64)
}

pub fn run() -> Result<(), BoxError> {
    let runtime = runtime(1)?;
    let _timers = runtime.enter();
    let round = |_| QUEUES.iter().map(|&(tenants, waiters)| time(tenants, waiters)).collect();
    let rounds: Vec<Vec<f64>> = (0..ROUNDS).map(round).collect::<Result<_, _>>()?;

    print_header(&["Tenants", "Waiters", "ns to leave and join", "x the first row"]);
    for (row, (tenants, waiters)) in QUEUES.iter().enumerate() {
        let nanos = median(rounds.iter().map(|it| it[row]).collect());
        let ratio = median(rounds.iter().map(|it| it[row] / it[0]).collect());
        println!("| {tenants} | {waiters} | {nanos:.0} | {ratio:.2} |");
    }
    Ok(())
}
