//! The queue by itself: no runtime, no clock and no lock.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Wake, Waker},
    time::Duration,
};

use super::{Claim, Downstream, Verdict, WaitQueue};
use crate::{
    RejectReason,
    admission::MaxCost,
    admission::{
        list::WaiterId,
        policy::{Demand, Kind, NextSlot, Policy},
        rules::{Options, QueueLimits, Request, Route, Rules},
    },
    class::{Class, Priority},
    clock::NEVER,
    cost::Cost,
};

const GRACE: Duration = ms(50);
const MAX_WAIT: Duration = ms(1_000);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// So many free slots, which the test adds to.
struct Slots(u64);

impl Policy for Slots {
    const KIND: Kind = Kind::Concurrency;

    type Receipt = ();

    fn next_slot(&mut self, _: Duration, ahead: Demand, _: Cost) -> NextSlot {
        if ahead.requests < self.0 { NextSlot::Now } else { NextSlot::Unknown }
    }

    fn charge(&mut self, _: Duration, _: Cost, _: usize) {
        self.0 -= 1;
    }

    fn is_idle(&mut self, _: Duration) -> bool {
        true
    }

    fn hold_until(&mut self, _: Duration) {}
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A queue, and its waiters by the order of their arrival.
struct Rig {
    queue: WaitQueue<Slots>,
    rules: Rules,
    waiters: Vec<(WaiterId, Arc<Flag>)>,
    next_at: Duration,
}

impl Rig {
    fn new(capacity: usize) -> Self {
        let rules = Rules {
            limits: Some(QueueLimits { capacity, max_wait: MAX_WAIT }),
            max_cost: MaxCost::ANY,
            options: Options { grace: GRACE, adaptive_lifo: false, observe_only: false },
        };
        Self { queue: WaitQueue::new(Slots(0)), rules, waiters: Vec::new(), next_at: NEVER }
    }

    fn join(&mut self, route: Route, deadline: Duration) -> Result<(), RejectReason> {
        self.join_as(Request { deadline, ..Request::plain(route) })
    }

    fn join_with(&mut self, route: Route, priority: Priority) -> Result<(), RejectReason> {
        let class = Class { priority: Some(priority), ..Class::NONE };
        self.join_as(Request { class, ..Request::plain(route) })
    }

    fn join_as(&mut self, request: Request) -> Result<(), RejectReason> {
        let id = self.queue.join(request, &self.rules).map_err(|it| it.reason())?;
        self.waiters.push((id, Arc::default()));
        assert_eq!(self.poll(self.waiters.len() - 1, Downstream::Unasked), Verdict::Wait);
        Ok(())
    }

    fn with(mut self, routes: &[Route]) -> Self {
        routes.iter().for_each(|&route| self.join(route, NEVER).unwrap());
        self
    }

    /// Polls a waiter, which takes its turn if it can.
    fn poll(&mut self, index: usize, downstream: Downstream) -> Verdict {
        let (id, flag) = &mut self.waiters[index];
        let waker = Waker::from(flag.clone());
        let verdict = self.queue.poll(id, downstream, Claim::Send, &waker, &self.rules);
        if verdict == Verdict::Admit {
            self.queue.admit(*id);
        }
        self.settle();
        verdict
    }

    fn settle(&mut self) {
        self.next_at = self.queue.settle().next_at;
        drop(self.queue.take_wakeups());
    }

    /// Who has been woken since the last call.
    fn woken(&mut self) -> Vec<usize> {
        self.settle();
        (0..self.waiters.len()).filter(|&it| self.waiters[it].1.0.swap(false, SeqCst)).collect()
    }

    fn set_free(&mut self, slots: u64) -> Vec<usize> {
        self.queue.policy().0 = slots;
        self.woken()
    }

    /// Lets the timer fire until `time`.
    fn run_until(&mut self, time: Duration) -> Vec<usize> {
        while self.next_at <= time {
            self.queue.set_time(self.next_at);
            self.settle();
        }
        self.queue.set_time(time);
        self.woken()
    }

    fn refusal(&mut self, index: usize) -> RejectReason {
        match self.poll(index, Downstream::Unasked) {
            Verdict::Reject(rejected) => rejected.reason(),
            other => panic!("{other:?}"),
        }
    }
}

const ONE: Route = Route::DIRECT;

#[test]
fn turns_go_to_the_first_waiters_who_are_charged_only_when_they_take_them() {
    let mut rig = Rig::new(9).with(&[ONE; 3]);
    assert_eq!(rig.set_free(2), [0, 1]);
    assert_eq!(rig.poll(2, Downstream::Unasked), Verdict::Wait);
    assert_eq!(
        (rig.poll(1, Downstream::Unasked), rig.queue.policy().0),
        (Verdict::AskDownstream, 2)
    );
    assert_eq!((rig.poll(1, Downstream::Ready), rig.queue.policy().0), (Verdict::Admit, 1));
    assert!(!rig.queue.is_clear(Cost::ONE));
}

#[test]
fn a_cut_takes_turns_back_from_the_last_and_keeps_the_order() {
    let mut rig = Rig::new(9).with(&[ONE; 3]);
    rig.set_free(2);
    rig.set_free(1);
    assert_eq!(rig.poll(1, Downstream::Unasked), Verdict::Wait);
    assert_eq!(rig.poll(0, Downstream::Ready), Verdict::Admit);
    assert_eq!(rig.set_free(1), [1]);
}

#[test]
fn a_full_queue_refuses_and_a_cancelled_waiter_frees_its_place() {
    let mut rig = Rig::new(2).with(&[ONE; 2]);
    assert_eq!(rig.join(ONE, NEVER), Err(RejectReason::QueueFull));
    rig.queue.remove(rig.waiters[0].0);
    assert_eq!((rig.join(ONE, NEVER), rig.queue.waiting()), (Ok(()), 2));
}

#[test]
fn waiters_expire_by_their_own_times_and_the_timer_is_wanted_for_each() {
    let mut rig = Rig::new(9);
    [NEVER, ms(700), ms(300)].into_iter().for_each(|deadline| rig.join(ONE, deadline).unwrap());
    let own = RejectReason::DeadlineExceeded;
    for (index, time, reason) in
        [(2, ms(300), own), (1, ms(700), own), (0, MAX_WAIT, RejectReason::TimedOut)]
    {
        assert_eq!((rig.next_at, rig.run_until(time)), (time, vec![index]));
        assert_eq!(rig.refusal(index), reason);
    }
    assert!(rig.next_at == NEVER && !rig.queue.is_active());
}

#[test]
fn an_unanswered_turn_passes_on_within_the_grace_and_its_waiter_rejoins_at_the_back() {
    let mut rig = Rig::new(9).with(&[ONE; 2]);
    assert_eq!(rig.set_free(1), [0]);
    assert_eq!(rig.run_until(GRACE / 2 - ms(1)), [0; 0]);
    assert_eq!(rig.run_until(GRACE), [1]);
    assert_eq!(rig.poll(0, Downstream::Ready), Verdict::Wait);
    assert_eq!(rig.poll(1, Downstream::Ready), Verdict::Admit);
    assert_eq!(rig.set_free(1), [0]);
}

#[test]
fn a_reservation_holds_a_slot_until_it_lapses_in_somebodys_way() {
    let mut rig = Rig::new(9);
    rig.queue.policy().0 = 1;
    let reservation = rig.queue.try_reserve().unwrap();
    rig.queue.set_time(ms(10_000));
    assert!(rig.queue.try_reserve().is_none() && rig.queue.is_fresh(reservation));
    let mut rig = rig.with(&[ONE]);
    assert_eq!(rig.run_until(ms(10_000) + GRACE), [0]);
    assert!(!rig.queue.release(reservation));
}

#[test]
fn a_blocked_route_keeps_its_turn_alone_and_gives_way_to_another_without_losing_its_order() {
    let (slow, fast) = (Route::unique(), Route::unique());
    let mut rig = Rig::new(9).with(&[slow; 2]);
    rig.set_free(1);
    assert_eq!((rig.poll(0, Downstream::Pending), rig.woken()), (Verdict::Wait, vec![]));

    let id = rig.queue.join(Request::plain(fast), &rig.rules).unwrap();
    rig.waiters.push((id, Arc::default()));
    assert_eq!(rig.poll(2, Downstream::Ready), Verdict::Admit);

    rig.join(fast, NEVER).unwrap();
    assert_eq!(rig.poll(0, Downstream::Ready), Verdict::Wait);
    rig.woken();
    for index in [0, 1, 3] {
        assert_eq!(rig.set_free(1), [index]);
        assert_eq!(rig.poll(index, Downstream::Ready), Verdict::Admit);
    }
}

#[test]
fn in_a_keys_queue_a_blocked_waiter_that_is_ready_takes_the_turn_at_once() {
    let routes = [1, 2].map(|later| ONE.after_key(std::iter::once(later)));
    let mut rig = Rig::new(9).with(&routes);
    assert_eq!(rig.set_free(1), [0]);
    assert_eq!((rig.poll(0, Downstream::Pending), rig.woken()), (Verdict::Wait, vec![1]));
    assert_eq!(rig.poll(0, Downstream::Ready), Verdict::Admit);
    assert_eq!(rig.poll(1, Downstream::Ready), Verdict::Wait);
}

#[test]
fn a_priority_changes_who_is_next_and_not_who_expires() {
    let mut rig = Rig::new(9).with(&[ONE]);
    rig.run_until(ms(100));
    rig.join_with(ONE, Priority::High).unwrap();
    assert_eq!(rig.set_free(1), [1]);
    assert_eq!(rig.poll(1, Downstream::Ready), Verdict::Admit);
    assert_eq!(rig.run_until(MAX_WAIT), [0]);
    assert_eq!(rig.refusal(0), RejectReason::TimedOut);
}

#[test]
fn a_full_queue_drops_its_newest_for_a_more_urgent_request_and_for_no_other() {
    let mut rig = Rig::new(2).with(&[ONE; 2]);
    assert_eq!(rig.join_with(ONE, Priority::Low), Err(RejectReason::QueueFull));
    assert_eq!(rig.join_with(ONE, Priority::Normal), Err(RejectReason::QueueFull));
    assert_eq!((rig.join_with(ONE, Priority::High), rig.woken()), (Ok(()), vec![1]));
    assert_eq!((rig.refusal(1), rig.queue.waiting()), (RejectReason::Displaced, 2));
    assert_eq!(rig.queue.waiting_by_priority(), [0, 1, 1, 0]);
}

#[test]
fn a_turn_that_is_stuck_on_its_route_goes_to_a_more_urgent_request_and_then_comes_back() {
    let mut rig = Rig::new(9).with(&[ONE; 2]);
    rig.set_free(1);
    assert_eq!(rig.poll(0, Downstream::Pending), Verdict::Wait);
    let class = Class { priority: Some(Priority::High), ..Class::NONE };
    let id = rig.queue.join(Request { class, ..Request::plain(ONE) }, &rig.rules).unwrap();
    rig.waiters.push((id, Arc::default()));
    assert_eq!(rig.poll(2, Downstream::Ready), Verdict::Admit);
    assert_eq!((rig.woken(), rig.poll(0, Downstream::Pending)), (vec![0], Verdict::Wait));
    assert_eq!(rig.set_free(1), [0]);
}

#[test]
fn a_line_that_has_stood_for_max_wait_serves_its_newest_and_drops_its_old_until_it_is_empty() {
    let mut rig = Rig::new(9).with(&[ONE]);
    rig.rules.options.adaptive_lifo = true;
    for time in [500, 950, 990] {
        rig.run_until(ms(time));
        rig.join(ONE, NEVER).unwrap();
    }
    assert_eq!((rig.set_free(1), rig.poll(0, Downstream::Ready)), (vec![0], Verdict::Admit));
    rig.run_until(MAX_WAIT);
    rig.join(ONE, NEVER).unwrap();
    assert_eq!((rig.woken(), rig.refusal(1)), (vec![1], RejectReason::Displaced));
    for index in [4, 3, 2] {
        assert_eq!(rig.set_free(1), [index]);
        assert_eq!(rig.poll(index, Downstream::Ready), Verdict::Admit);
    }
    assert_eq!(rig.with(&[ONE; 2]).set_free(1), [5]);
}
