//! Both limiters, in both modes, under random calls, cancellations, panics, stalls and changes.
//!
//! The checks look only at the backend until the end, since a snapshot would itself move the line.

use std::{panic::resume_unwind, time::Duration};

use proptest::{collection::vec, prelude::*, sample::select};
use tokio::{
    task::{JoinHandle, yield_now},
    time::{Instant, advance, sleep, timeout},
};
use tower::{Layer, ServiceExt};
use tower_sluice::{Priority, Rejected};

use crate::{bucket::bucket, concurrency::fixed, support::*};

const CAPACITY: usize = 12;
const MAX_WAIT: Duration = ms(300);
const ALLOWANCE: Duration = ms(3);
/// Timers round up to a tick, from a time that may lie between two.
const TICKS: Duration = ms(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Succeeds,
    Fails,
    PanicsInCall,
    PanicsInFuture,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Calls {
        count: u64,
        rtt_ms: u64,
        fate: Fate,
    },
    Cancel(usize),
    Wait(Duration),
    /// The clock jumps, and timers fire late.
    Stall(Duration),
    SetReady(bool),
    /// A new limit, or a new rate a second.
    Change(u64),
}

fn steps(settings: &'static [u64]) -> impl Strategy<Value = (u64, Vec<Step>)> {
    use Fate::*;
    let fate = select(&[Succeeds, Succeeds, Succeeds, Fails, PanicsInCall, PanicsInFuture][..]);
    let span = prop_oneof![0..400u64, 0..5_000u64, 0..400_000u64].prop_map(Duration::from_micros);
    let step = prop_oneof![
        6 => (1..8u64, 0..100u64, fate).prop_map(|(count, rtt_ms, fate)| Step::Calls { count, rtt_ms, fate }),
        3 => any::<usize>().prop_map(Step::Cancel),
        3 => span.clone().prop_map(Step::Wait),
        3 => span.prop_map(Step::Stall),
        1 => prop::bool::weighted(0.7).prop_map(Step::SetReady),
        1 => select(settings).prop_map(Step::Change),
    ];
    (select(settings), vec(step, 1..60))
}

/// A request's number says, from the top: its place in the order, its RTT and its fate.
fn request(index: usize, rtt_ms: u64, fate: Fate) -> u64 {
    index as u64 * 1_000 + rtt_ms * 10 + fate as u64
}

fn has_fate(request: u64, fate: Fate) -> bool {
    request % 10 == fate as u64
}

fn backend() -> (Backend, impl Client + Sync) {
    let backend = Backend::new(|Call { request, .. }| {
        if has_fate(request, Fate::PanicsInCall) {
            resume_unwind(Box::new(()));
        }
        (ms(request % 1_000 / 10), !has_fate(request, Fate::Fails))
    });
    let panic_if_due = |request| match has_fate(request, Fate::PanicsInFuture) {
        true => resume_unwind(Box::new(())),
        false => request,
    };
    (backend.clone(), backend.map_response(panic_if_due))
}

struct Caller {
    request: u64,
    since: Instant,
    task: JoinHandle<Answer>,
}

/// What can be seen from outside, once every task that can run has.
struct View<'a> {
    setting: u64,
    /// The calls that reached the backend under this setting.
    calls: &'a [Call],
    in_flight: usize,
    waiting: usize,
    /// The time since the last call, change or unready spell, or `None` during such a spell.
    quiet_for: Option<Duration>,
}

async fn play(
    client: impl Client,
    backend: &Backend,
    is_queue: bool,
    (mut setting, steps): (u64, Vec<Step>),
    change: impl Fn(u64),
    check: impl Fn(View<'_>),
) {
    let (start, mut callers) = (Instant::now(), Vec::<Caller>::new());
    let (mut first_call, mut disturbed_at, mut is_ready) = (0, Duration::ZERO, true);
    // Those who have a turn and an unready backend are beside the capacity, and keep their place.
    let mut stalled_turns = 0;
    for step in steps {
        match step {
            Step::Calls { count, rtt_ms, fate } => callers.extend(
                (callers.len()..)
                    .take(count as usize)
                    .map(|index| request(index, rtt_ms, fate))
                    .map(|request| Caller {
                        request,
                        since: Instant::now(),
                        task: tokio::spawn(send(&client, request)),
                    }),
            ),
            Step::Cancel(pick) => {
                let live: Vec<_> = callers.iter().filter(|it| !it.task.is_finished()).collect();
                pick.checked_rem(live.len()).inspect(|&index| live[index].task.abort());
            }
            Step::Wait(span) => sleep(span).await,
            Step::Stall(span) => advance(span).await,
            Step::SetReady(ready) => {
                (is_ready, disturbed_at) = (ready, start.elapsed());
                backend.set_ready(ready);
            }
            Step::Change(new) => {
                (setting, first_call, disturbed_at) = (new, backend.count(), start.elapsed());
                change(new);
            }
        }
        for _ in 0..2 * callers.iter().filter(|it| !it.task.is_finished()).count() + 4 {
            yield_now().await;
        }

        if !is_ready {
            stalled_turns = stalled_turns.max(setting as usize);
        }
        let (calls, sent) = (backend.calls(), backend.requests());
        let (in_flight, waiting): (Vec<_>, Vec<_>) = callers
            .iter()
            .filter(|it| !it.task.is_finished())
            .partition(|it| sent.contains(&it.request));
        if is_queue {
            assert!(waiting.iter().all(|it| it.since.elapsed() <= MAX_WAIT + TICKS), "overdue");
            assert!(waiting.len() <= CAPACITY + stalled_turns, "{} wait", waiting.len());
        }
        let last_event = calls.last().map_or(disturbed_at, |call| call.at.max(disturbed_at));
        check(View {
            setting,
            calls: &calls[first_call..],
            in_flight: in_flight.len(),
            waiting: waiting.len(),
            quiet_for: is_ready.then(|| start.elapsed() - last_event),
        });
    }

    backend.set_ready(true);
    for Caller { request, task, .. } in callers {
        let ended = timeout(HOUR, task).await.expect("a request never ended");
        let times_sent = backend.requests().iter().filter(|&&it| it == request).count();
        match ended {
            Err(error) if error.is_cancelled() => assert!(times_sent <= 1),
            Ok(Err(error)) if Rejected::find(&*error).is_some() => {
                assert!(is_queue && times_sent == 0)
            }
            _ => assert_eq!(times_sent, 1),
        }
    }
}

/// How the queue is ordered.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Order {
    Backpressure,
    Fifo,
    Fair,
    FairAndLifo,
}

fn orders() -> impl Strategy<Value = Order> {
    select(&[Order::Backpressure, Order::Fifo, Order::Fair, Order::FairAndLifo][..])
}

fn tenant(request: &u64) -> u64 {
    request % 1_000 / 10 % 3
}

fn priority(request: &u64) -> Priority {
    [Priority::Low, Priority::Normal, Priority::High][(request / 1_000 * 7 % 11 % 3) as usize]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_limit_holds_is_used_and_ends_empty(script in steps(&[1, 2, 3, 8]), order in orders()) {
        on_paused_time(limit(script, order));
    }

    #[test]
    fn the_bucket_keeps_its_order_and_spacing_and_ends_empty(
        script in steps(&[7, 100, 2_000, 30_000, 1_000_000]),
        order in orders(),
    ) {
        on_paused_time(leaky_bucket(script, order));
    }
}

async fn limit(script: (u64, Vec<Step>), order: Order) {
    let check = |View { setting, calls, in_flight, waiting, quiet_for }: View<'_>| {
        assert!(calls.iter().all(|call| call.in_flight as u64 <= setting), "over the limit");
        assert!(waiting == 0 || in_flight as u64 >= setting || quiet_for.is_none(), "a free slot");
    };
    // Those with a turn race for a backend that becomes ready.
    let keeps_order = !script.1.iter().any(|step| matches!(step, Step::SetReady(false)));
    let ((backend, inner), builder) = (backend(), fixed(script.0 as usize));
    let queue = builder.clone().queue(CAPACITY, MAX_WAIT);
    let fair = queue.clone().fair_by(tenant).priority(priority).build().unwrap();
    let (queue, pressure) = (queue.build().unwrap(), builder.build().unwrap());
    let handle = match order {
        Order::Backpressure => pressure.handle(),
        Order::Fifo => queue.handle(),
        Order::Fair | Order::FairAndLifo => fair.handle(),
    };
    handle.set_adaptive_lifo(order == Order::FairAndLifo).unwrap();
    let change = |limit| handle.set_bounds(limit as usize, limit as usize).unwrap();
    match order {
        Order::Backpressure => {
            play(pressure.layer(inner), &backend, false, script, change, check).await
        }
        Order::Fifo => play(queue.layer(inner), &backend, true, script, change, check).await,
        _ => play(fair.layer(inner), &backend, true, script, change, check).await,
    }
    if keeps_order {
        assert_ordered(&backend.requests(), order);
    }
    assert_eq!((handle.snapshot().in_flight, handle.snapshot().waiting), (0, 0));
}

async fn leaky_bucket(script: (u64, Vec<Step>), order: Order) {
    let check = |View { setting, calls, waiting, quiet_for, .. }: View<'_>| {
        let times: Vec<_> = calls.iter().map(|call| call.at).collect();
        assert_spaced(&times, setting as f64, ALLOWANCE);
        let slot = SECOND / setting as u32;
        assert!(waiting == 0 || quiet_for.is_none_or(|it| it <= slot + TICKS), "an unused slot");
    };
    let ((backend, inner), builder) = (backend(), bucket(script.0));
    let queue = builder.clone().capacity(CAPACITY).max_wait(MAX_WAIT);
    let fair = queue.clone().fair_by(tenant).priority(priority).build().unwrap();
    let (queue, pressure) = (queue.build().unwrap(), builder.backpressure().build().unwrap());
    let handle = match order {
        Order::Backpressure => pressure.handle(),
        Order::Fifo => queue.handle(),
        Order::Fair | Order::FairAndLifo => fair.handle(),
    };
    handle.set_adaptive_lifo(order == Order::FairAndLifo).unwrap();
    let change = |rate| handle.set_rate(rate, SECOND).unwrap();
    match order {
        Order::Backpressure => {
            play(pressure.layer(inner), &backend, false, script, change, check).await
        }
        Order::Fifo => play(queue.layer(inner), &backend, true, script, change, check).await,
        _ => play(fair.layer(inner), &backend, true, script, change, check).await,
    }
    assert_ordered(&backend.requests(), order);
    assert_eq!(handle.snapshot().waiting, 0);
}

fn assert_ordered(sent: &[u64], order: Order) {
    let mut sent = sent.to_vec();
    let line = |request: &u64| (order == Order::Fair).then(|| (tenant(request), priority(request)));
    sent.sort_by_key(line);
    let is_sorted = sent.is_sorted_by_key(|request| (line(request), *request));
    assert!(is_sorted || order == Order::FairAndLifo, "{sent:?}");
}
