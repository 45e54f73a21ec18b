//! Pacing on the real clock, with a line of callers that never gets shorter.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, maybe_done, poll_fn},
};
use governor::{Quota, RateLimiter};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_sluice::LeakyBucketLayer;

use super::{SECOND, print_header, runtime};

const CALLERS: usize = 256;
const RATES: [u32; 3] = [100, 10_000, 200_000];
const SPAN: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Pacer {
    Ours,
    Tower,
    Governor,
    LeakyBucket,
}

/// Makes the future that waits for a turn, and then notes the release of a ticket.
type Wait = Arc<dyn Fn(u64) -> BoxFuture<'static, ()> + Send + Sync>;

impl Pacer {
    const ALL: [Self; 4] = [Self::Governor, Self::Ours, Self::Tower, Self::LeakyBucket];

    fn name(self) -> &'static str {
        match self {
            Self::Ours => "**bucket**",
            Self::Tower => "tower `Buffer` + `RateLimit`",
            Self::Governor => "governor",
            Self::LeakyBucket => "leaky-bucket",
        }
    }

    /// Each is set up to space its releases as evenly as it can.
    fn start(self, rate: u32, releases: Arc<Mutex<Releases>>) -> Result<Wait, BoxError> {
        fn calling<S>(service: S) -> Wait
        where
            S: Service<u64, Future: Send> + Clone + Send + Sync + 'static,
        {
            Arc::new(move |ticket| service.clone().oneshot(ticket).map(drop).boxed())
        }

        let slot = SECOND / rate;
        let backend = service_fn(move |ticket| {
            releases.lock().unwrap().note(ticket);
            std::future::ready(Ok::<_, BoxError>(()))
        });
        let send = calling(backend.clone());
        Ok(match self {
            Self::Ours => calling(
                LeakyBucketLayer::builder().rate(rate.into(), SECOND).build()?.layer(backend),
            ),
            Self::Tower => {
                calling(ServiceBuilder::new().buffer(CALLERS).rate_limit(1, slot).service(backend))
            }
            Self::Governor => {
                let governor =
                    Arc::new(RateLimiter::direct(Quota::with_period(slot).ok_or("rate")?));
                Arc::new(move |ticket| {
                    let (governor, sent) = (governor.clone(), send(ticket));
                    async move { governor.until_ready().then(|()| sent).await }.boxed()
                })
            }
            Self::LeakyBucket => {
                let interval = slot.max(Duration::from_millis(1));
                let refill = interval.div_duration_f64(slot).round() as usize;
                let mut builder = leaky_bucket::RateLimiter::builder();
                let leaky = Arc::new(builder.interval(interval).refill(refill).max(refill).build());
                Arc::new(move |ticket| {
                    let sent = send(ticket);
                    leaky.clone().acquire_owned(1).then(|()| sent).boxed()
                })
            }
        })
    }
}

#[derive(Clone, Copy, Default)]
struct Releases {
    count: u64,
    first_and_last: Option<(Instant, Instant)>,
    highest_ticket: u64,
    overtaken: u64,
}

impl Releases {
    fn note(&mut self, ticket: u64) {
        let now = Instant::now();
        self.first_and_last.get_or_insert((now, now)).1 = now;
        self.count += 1;
        self.overtaken += u64::from(ticket < self.highest_ticket);
        self.highest_ticket = self.highest_ticket.max(ticket);
    }

    fn per_second(&self) -> f64 {
        let rate = |(first, last): (Instant, Instant)| {
            (self.count - 1) as f64 / (last - first).as_secs_f64()
        };
        self.first_and_last.map_or(0.0, rate)
    }
}

async fn call_forever(wait: Wait, tickets: Arc<Mutex<u64>>) {
    loop {
        // The first poll joins the line. Under the lock, tickets are in the order of joining.
        let joined = poll_fn(|cx| {
            let mut ticket = tickets.lock().unwrap();
            *ticket += 1;
            let mut turn = maybe_done(wait(*ticket));
            let _ = turn.poll_unpin(cx);
            turn.into()
        });
        joined.await.await;
        tokio::task::consume_budget().await;
    }
}

fn cpu_time() -> Result<Duration, BoxError> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

/// The releases, and the CPU time of each.
fn measure(pacer: Pacer, rate: u32, threads: usize) -> Result<(Releases, Duration), BoxError> {
    runtime(threads)?.block_on(async {
        let (releases, tickets) = (Arc::<Mutex<Releases>>::default(), Arc::default());
        let (wait, cpu_before) = (pacer.start(rate, releases.clone())?, cpu_time()?);
        for _ in 0..CALLERS {
            tokio::spawn(call_forever(wait.clone(), Arc::clone(&tickets)));
        }
        sleep(SPAN).await;
        let releases = *releases.lock().unwrap();
        Ok((releases, (cpu_time()? - cpu_before).div_f64(releases.count.max(1) as f64)))
    })
}

pub fn run() -> Result<(), BoxError> {
    print_header(&[
        "Rate",
        "On 1 thread / on 2",
        "% of the rate",
        "% overtaken",
        "CPU µs a release",
        "x governor",
    ]);
    for rate in RATES {
        let mut governor = [Duration::ZERO; 2];
        for pacer in Pacer::ALL {
            let runs = [measure(pacer, rate, 1)?, measure(pacer, rate, 2)?];
            if pacer == Pacer::Governor {
                governor = runs.map(|(_, cpu)| cpu);
            }
            let achieved = runs.map(|(it, _)| 100.0 * it.per_second() / f64::from(rate));
            let overtaken = runs.map(|(it, _)| 100.0 * it.overtaken as f64 / it.count as f64);
            let micros = runs.map(|(_, cpu)| cpu.as_secs_f64() * 1e6);
            let ratio = [0, 1].map(|run| runs[run].1.div_duration_f64(governor[run]));
            let cells = [(achieved, 1), (overtaken, 2), (micros, 1), (ratio, 3)]
                .map(|([one, two], digits)| format!("{one:.digits$} / {two:.digits$}"));
            println!("| {rate}/s | {} | {} |", pacer.name(), cells.join(" | "));
        }
    }
    Ok(())
}
