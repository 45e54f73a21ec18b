//! What a waiter costs in a short line and in a very long one.

use std::{
    task::{Context, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::Instant;
use tower::{BoxError, Layer, Service, ServiceExt, limit::ConcurrencyLimit, util::Oneshot};
use tower_sluice::{AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, concurrency::Fixed};

use super::{backend, median, print_header, runtime};

const SHORT: usize = 1_000;
const LONG: usize = 1_000_000;
const ROUNDS: usize = 5;

/// A limiter with room for one request, and a way to make room for the next.
struct Line<S, F> {
    service: S,
    next: F,
}

impl<S, F> Line<S, F>
where
    S: Service<(), Future: Unpin> + Clone + Unpin,
    F: Fn(),
{
    /// Lets `count` requests join behind one that stays in flight.
    fn fill(&self, waiters: &mut Vec<Oneshot<S, ()>>, count: usize) -> S::Future {
        let (mut first, cx) = (self.service.clone(), &mut Context::from_waker(Waker::noop()));
        (self.next)();
        assert!(first.poll_ready(cx).is_ready());
        let in_flight = first.call(());
        waiters.extend((0..count).map(|_| {
            let mut waiter = self.service.clone().oneshot(());
            assert!(waiter.poll_unpin(cx).is_pending());
            waiter
        }));
        in_flight
    }

    /// Nanoseconds to join, to leave in turn, and to cancel in random order.
    fn time(&self, count: usize) -> [f64; 3] {
        let (mut waiters, mut totals) = (Vec::with_capacity(count), [Duration::ZERO; 3]);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..LONG / count {
            let start = Instant::now();
            let in_flight = self.fill(&mut waiters, count);
            totals[0] += start.elapsed();

            let start = Instant::now();
            drop(in_flight);
            for waiter in waiters.drain(..) {
                (self.next)();
                assert!(waiter.now_or_never().is_some_and(|result| result.is_ok()));
            }
            totals[1] += start.elapsed();

            let _in_flight = self.fill(&mut waiters, count);
            rng.shuffle(&mut waiters);
            let start = Instant::now();
            waiters.clear();
            totals[2] += start.elapsed();
        }
        totals.map(|total| total.as_secs_f64() * 1e9 / LONG as f64)
    }

    /// The heap and the futures themselves, for each waiter.
    fn bytes(&self) -> usize {
        let (mut waiters, mut in_flight) = (Vec::new(), None);
        let heap = allocation_counter::measure(|| {
            waiters.reserve_exact(LONG);
            in_flight = Some(self.fill(&mut waiters, LONG));
        });
        heap.bytes_current as usize / LONG
    }

    fn report(&self, name: &str) {
        let rounds: Vec<_> = (0..ROUNDS).map(|_| [SHORT, LONG].map(|it| self.time(it))).collect();
        let cells = [0, 1, 2].map(|step| {
            let [short, long] =
                [0, 1].map(|size| median(rounds.iter().map(|it| it[size][step]).collect()));
            format!("{short:.0} / {long:.0}, x{:.2}", long / short)
        });
        println!("| {name} | {} | {} |", cells.join(" | "), self.bytes());
    }
}

pub fn run() -> Result<(), BoxError> {
    let runtime = runtime(1)?;
    let _timers = runtime.enter();
    let patience = Duration::from_secs(3_600 * LONG as u64);
    let limit = AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(1));
    let queue = limit.clone().queue(LONG, patience).build()?.layer(backend());
    let bucket = LeakyBucketLayer::builder().rate(1, Duration::from_secs(600));
    let bucket = bucket.max_wait(patience).build()?.layer(backend());
    let handle = bucket.handle();

    print_header(&[
        "Among 1,000 / 1,000,000",
        "ns to join",
        "ns to leave",
        "ns to cancel",
        "Bytes each",
    ]);
    Line { service: limit.build()?.layer(backend()), next: || () }.report("**adaptive limit**");
    Line { service: queue, next: || () }.report("**adaptive limit**, queue mode");
    // Refunding the running slot brings the next one forward.
    Line { service: bucket, next: || handle.settle(1, 0) }.report("**bucket**");
    Line { service: ConcurrencyLimit::new(backend(), 1), next: || () }
        .report("tower `ConcurrencyLimit`");
    Ok(())
}
