//! Keys, costs, deadlines, permits, idle ready clones and a changing limit, in random scripts, with
//! all of them sharing the same four limiters.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::FutureExt;
use proptest::{collection::vec, prelude::*, sample::select};
use tokio::{
    task::yield_now,
    time::{Instant, advance, sleep, timeout},
};
use tower::{Layer, ServiceExt};
use tower_sluice::{Priority, Rejected, concurrency::Reason};

use crate::{bucket::bucket, concurrency::steered_by, support::*};

const KEYS: u64 = 4;
const KEY_RATE: u64 = 40;
const GROUP_RATE: u64 = 80;
const OVERALL_RATE: u64 = 100;
const MAX_WAIT: Duration = ms(800);
const ALLOWANCE: Duration = ms(3);
const LIMITS: &[usize] = &[1, 2, 5];

/// A request. Its number says all this to the layers and to the backend.
#[derive(Clone, Copy, Debug)]
struct Job {
    key: u64,
    cost: u64,
    rtt_ms: u64,
    /// Zero for none.
    deadline_ms: u64,
}

impl Job {
    fn number(self) -> u64 {
        ((self.deadline_ms * 1_000 + self.rtt_ms) * 10 + self.cost) * 10 + self.key
    }

    fn of(number: u64) -> Self {
        let (key, cost) = (number % 10, number / 10 % 10);
        Self { key, cost, rtt_ms: number / 100 % 1_000, deadline_ms: number / 100_000 }
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Through the stack, to one of two backends.
    Send(Job, usize),
    /// With a permit of the concurrency limit alone.
    Permit(Job),
    /// A service of the concurrency limit is polled once, and then kept and never called.
    IdleClone,
    DropClone,
    Cancel(usize),
    Wait(Duration),
    Stall(Duration),
    SetReady(usize, bool),
    /// The algorithm sets this limit when the next request ends.
    Limit(usize),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let deadline_ms = prop_oneof![Just(0), 1..600u64];
    let job = (0..KEYS, 0..4u64, 0..150u64, deadline_ms)
        .prop_map(|(key, cost, rtt_ms, deadline_ms)| Job { key, cost, rtt_ms, deadline_ms });
    let span = prop_oneof![0..5_000u64, 0..200_000u64].prop_map(Duration::from_micros);
    let step = prop_oneof![
        14 => (job.clone(), 0..2usize).prop_map(|(job, backend)| Step::Send(job, backend)),
        2 => job.prop_map(Step::Permit),
        2 => Just(Step::IdleClone),
        1 => Just(Step::DropClone),
        2 => any::<usize>().prop_map(Step::Cancel),
        4 => span.clone().prop_map(Step::Wait),
        2 => span.prop_map(Step::Stall),
        2 => (0..2usize, prop::bool::weighted(0.6)).prop_map(|(it, ready)| Step::SetReady(it, ready)),
        1 => select(LIMITS).prop_map(Step::Limit),
    ];
    vec(step, 1..120)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_limit_of_a_stack_holds_and_every_request_ends(script in steps(), max_keys in 1..6usize, is_fair: bool, groups in 1..4u64) {
        on_paused_time(play(script, max_keys, is_fair, groups));
    }
}

/// Asserts that each call follows the one before by that one's cost, at `per_second`.
#[track_caller]
fn assert_paced(calls: impl Iterator<Item = (Duration, u64)>, per_second: u64) {
    let mut due = Duration::ZERO;
    for (at, cost) in calls {
        assert!(at >= due, "a call at {at:?} was due at {due:?}");
        due = due.max(at.saturating_sub(ALLOWANCE)) + SECOND * cost as u32 / per_second as u32;
    }
}

async fn play(script: Vec<Step>, max_keys: usize, is_fair: bool, groups: u64) {
    let start = Instant::now();
    let [wanted, limit_now, in_flight] = [1, 1, 0].map(|it| Arc::new(AtomicUsize::new(it)));
    let shared = (wanted.clone(), limit_now.clone());
    let limit = steered_by(move |_, control| {
        control.set_limit(shared.0.load(SeqCst), Reason::Other("script"));
        shared.1.store(control.limit(), SeqCst);
    });
    let limit = limit.build().unwrap();
    let deadline = move |number: &u64| {
        Some(Job::of(*number).deadline_ms).filter(|&it| it > 0).map(|it| start + ms(it))
    };
    let per_key = bucket(KEY_RATE).max_wait(MAX_WAIT).max_keys(max_keys).deadline(deadline);
    let per_key = per_key.key(|it: &u64| Job::of(*it).key).cost(|it: &u64| Job::of(*it).cost);
    let priority = |it: &u64| [Priority::Low, Priority::High][Job::of(*it).rtt_ms as usize % 2];
    let per_key = match is_fair {
        true => per_key.fair_by(|it: &u64| Job::of(*it).rtt_ms % 3).priority(priority),
        false => per_key,
    };
    let overall = bucket(OVERALL_RATE).max_wait(HOUR).build().unwrap();
    // A second limit per key, whose keys cut across those of the first.
    let group = move |number: &u64| Job::of(*number).rtt_ms / 2 % groups;
    let per_key = per_key.build().unwrap();
    let per_group = bucket(GROUP_RATE).burst(2).max_wait(HOUR).key(group).build().unwrap();
    let stack = per_key.and(per_group).and(overall.clone()).and(limit.clone());

    let backends = [(); 3].map(|()| Backend::new(|call| (ms(Job::of(call.request).rtt_ms), true)));
    let watched = backends.clone().map(|backend| {
        let (limit_now, in_flight) = (limit_now.clone(), in_flight.clone());
        backend
            .map_future(move |response| {
                assert!(in_flight.fetch_add(1, SeqCst) < limit_now.load(SeqCst), "over the limit");
                let counted = Counted(in_flight.clone());
                async move { (response.await, drop(counted)).0 }
            })
            .boxed_clone()
    });
    let clients = [0, 1].map(|index| stack.layer(watched[index].clone()));
    let (mut tasks, mut idle_clones) = (Vec::new(), Vec::new());
    for step in script {
        match step {
            Step::Send(mut job, backend) => {
                job.deadline_ms +=
                    if job.deadline_ms > 0 { start.elapsed().as_millis() as u64 } else { 0 };
                tasks.push((
                    tokio::spawn(send(&clients[backend], job.number())),
                    Some(Instant::now()),
                ));
            }
            Step::Permit(job) => {
                let run = limit.acquire().run(watched[2].clone().oneshot(job.number()));
                tasks.push((tokio::spawn(async move { Ok(run.await??) }), None));
            }
            Step::IdleClone => {
                let mut clone = limit.layer(Backend::instant());
                let _ = clone.ready().now_or_never();
                idle_clones.push(clone);
            }
            Step::DropClone => drop(idle_clones.pop()),
            Step::Cancel(pick) => {
                pick.checked_rem(tasks.len()).inspect(|&index| tasks[index].0.abort());
            }
            Step::Wait(span) => sleep(span).await,
            Step::Stall(span) => advance(span).await,
            Step::SetReady(backend, ready) => backends[backend].set_ready(ready),
            Step::Limit(new) => wanted.store(new, SeqCst),
        }
        for _ in 0..20 {
            yield_now().await;
        }
        let longest = MAX_WAIT + ms(150 + 200);
        let is_overdue = |since: &Option<Instant>| since.is_some_and(|it| it.elapsed() > longest);
        assert!(!tasks.iter().any(|(task, since)| !task.is_finished() && is_overdue(since)));
    }

    backends.iter().for_each(|backend| backend.set_ready(true));
    for (task, _) in tasks {
        match timeout(HOUR, task).await.expect("a request never ended") {
            Ok(answer) => assert!(answer.err().is_none_or(|it| Rejected::find(&*it).is_some())),
            Err(error) => assert!(error.is_cancelled(), "{error}"),
        }
    }
    // Nothing is left behind: with the idle clones still there, a new request soon gets through.
    sleep(SECOND).await;
    timeout(SECOND, send(&clients[0], 10)).await.expect("it is stuck").unwrap();
    drop(idle_clones);
    let snapshot = limit.handle().snapshot();
    assert_eq!(
        (snapshot.in_flight, snapshot.waiting, overall.handle().snapshot().waiting),
        (0, 0, 0)
    );

    let mut calls: Vec<_> = backends[..2].iter().flat_map(Backend::calls).collect();
    calls.sort_by_key(|call| call.at);
    let jobs = || calls.iter().map(|call| (call.at, Job::of(call.request)));
    assert!(jobs().all(|(at, job)| job.deadline_ms == 0 || at <= ms(job.deadline_ms)), "too late");
    assert_paced(jobs().map(|(at, _)| (at, 1)), OVERALL_RATE);
    for key in 0..KEYS {
        assert_paced(jobs().filter(|it| it.1.key == key).map(|(at, job)| (at, job.cost)), KEY_RATE);
    }
}

struct Counted(Arc<AtomicUsize>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
