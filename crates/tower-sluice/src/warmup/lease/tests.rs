//! Leases, with no runtime and no store.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;

use super::{Draft, IfBlank, LeaseState, Record, Toss};
use crate::{
    clock::NEVER,
    warmup::model::{Change, Controller, Gains, Plan, Rules, Stage, Steering},
};

const START: Duration = Duration::from_secs(1_000_000);
const HOUR: Duration = Duration::from_secs(3_600);

/// A process of a fleet with an hourly cap of 10, and a controller that never holds back.
struct Process {
    lease: LeaseState,
    view: Record,
    rules: Rules,
}

impl Process {
    fn new() -> Self {
        let plan = Arc::new(Plan::new([Stage::per_hour(10)]).unwrap());
        let controller = Controller::classic(Gains::new(0.0, 0.0, 0.0, 100.0), HOUR);
        let rules = Rules { controller, ..Rules::default() };
        Self { lease: LeaseState::new(true), view: Record::new(plan, START), rules }
    }

    fn spend(&mut self, cost: u64, toss: Toss) -> bool {
        let steering = Steering::new(Rng::with_seed(1), START);
        self.lease.spend(cost, toss, &self.view.progress, &steering).is_some()
    }

    fn begin(&mut self) -> Draft {
        self.lease.begin(self.view.plan.clone(), self.view.progress.clone(), START, IfBlank::Keep)
    }

    fn complete(&mut self, draft: &Draft, store: &mut Option<Record>) {
        let mut proposal = draft.propose(store.clone(), None, Duration::ZERO, &self.rules).unwrap();
        proposal.record.id = store.as_ref().map_or(1, |stored| stored.id + 1);
        *store = Some(proposal.record.clone());
        self.view = self.lease.commit(draft, proposal, 0, Duration::ZERO, &self.rules);
    }

    /// Asks for `units`, and returns what is then in hand.
    fn lease(&mut self, units: u64, store: &mut Option<Record>) -> u64 {
        assert!(!self.spend(units, Toss::Won));
        let draft = self.begin();
        self.complete(&draft, store);
        self.lease.unspent()
    }
}

fn used(store: &Option<Record>) -> u64 {
    store.as_ref().unwrap().progress.windows[0].used
}

#[test]
fn quota_is_recorded_before_it_is_spent_and_the_leases_together_keep_to_the_cap() {
    let (store, mut first, mut second) = (&mut None, Process::new(), Process::new());
    assert_eq!((first.lease(7, store), second.lease(7, store), used(store)), (7, 3, 10));
    assert!(first.spend(7, Toss::Won) && !first.spend(1, Toss::Won) && !second.spend(4, Toss::Won));
}

#[test]
fn a_missed_toss_is_made_up_for_unless_it_was_a_sticky_users() {
    for (toss, is_owed) in [(Toss::Won, true), (Toss::WonByUser, false)] {
        let mut process = Process::new();
        process.spend(1, toss);
        let draft = process.begin();
        process.complete(&draft, &mut None);
        assert_eq!((process.lease.unspent(), process.lease.is_owed()), (1, is_owed));
    }
}

#[test]
fn an_idle_lease_is_due_back_and_its_refund_reaches_the_store() {
    let (store, mut process) = (&mut None, Process::new());
    process.lease(7, store);
    let due = process.lease.next_sync_at();
    assert_eq!((due - START, process.lease.pass_time(START)), (Duration::from_secs(30), None));
    let refund = process.lease.pass_time(due).unwrap();
    process.lease.record(due, refund);
    assert!(process.lease.wants_sync_now());
    let draft = process.begin();
    process.complete(&draft, store);
    assert_eq!((used(store), process.lease.next_sync_at()), (0, NEVER));
}

#[test]
fn after_a_swap_of_unknown_fate_a_command_is_sent_again_and_a_refund_is_not() {
    let (store, mut process) = (&mut None, Process::new());
    process.lease(7, store);
    let refund = process.lease.give_up().unwrap();
    [refund, Change::Pause(true)].into_iter().for_each(|it| process.lease.record(START, it));
    let mut draft = process.begin();
    draft.drop_credits();
    process.lease.abort(draft, START);
    assert_eq!(process.lease.next_sync_at() - START, Duration::from_secs(1));
    let draft = process.begin();
    process.complete(&draft, store);
    assert_eq!((used(store), process.view.progress.paused), (7, true));
}

#[test]
fn a_pause_during_an_exchange_gives_its_lease_back() {
    let (store, mut process) = (&mut None, Process::new());
    process.spend(5, Toss::Won);
    let draft = process.begin();
    process.lease.record(START, Change::Pause(true));
    process.complete(&draft, store);
    assert_eq!((process.lease.unspent(), process.view.progress.paused, used(store)), (0, true, 5));
    let draft = process.begin();
    process.complete(&draft, store);
    assert_eq!(used(store), 0);
}

#[test]
fn a_store_that_lost_the_record_gets_it_back_with_its_windows_spent() {
    let mut process = Process::new();
    process.lease(2, &mut None);
    let emptied = &mut None;
    assert_eq!((process.lease(3, emptied), used(emptied)), (0, 10));
}

#[test]
fn another_plan_under_the_same_revision_is_a_conflict() {
    let mut process = Process::new();
    let stored = Record::new(Arc::new(Plan::one_hour()), START);
    let proposal = process.begin().propose(Some(stored), None, Duration::ZERO, &process.rules);
    assert_eq!(proposal.unwrap_err().revision, 0);
}

#[test]
fn a_refresh_that_lost_its_race_only_reads_and_keeps_its_news_for_the_next() {
    let (store, mut process, mut rival) = (&mut None, Process::new(), Process::new());
    rival.lease(4, store);
    process
        .lease
        .record(START, Change::Sent { charged_at: START, units: 2, succeeded: 2, successes: 2 });
    let mut draft = process.begin();
    process.lease.stand_back(&mut draft);
    let proposal = draft.propose(store.clone(), None, Duration::ZERO, &process.rules).unwrap();
    assert_eq!((proposal.needs_swap, Some(&proposal.record)), (false, store.as_ref()));
    process.view = process.lease.commit(&draft, proposal, 0, Duration::ZERO, &process.rules);
    assert_eq!(process.view.progress.windows[0].used, 4);

    let draft = process.begin();
    process.complete(&draft, store);
    assert_eq!(store.as_ref().unwrap().progress.windows[0].succeeded, 2);
}

#[test]
fn a_key_that_has_never_sent_gets_no_new_record_unless_traffic_is_expected() {
    for (if_blank, is_stored, is_written) in [
        (IfBlank::Skip, false, false),
        (IfBlank::Skip, true, true),
        (IfBlank::Write, false, true),
        (IfBlank::Keep, false, true),
    ] {
        let mut process = Process::new();
        let (stored, draft) = (is_stored.then(|| process.view.clone()), process.begin());
        let draft = Draft { if_blank, ..draft };
        let proposal = draft.propose(stored, None, Duration::ZERO, &process.rules).unwrap();
        assert_eq!((proposal.needs_swap, proposal.is_kept), (is_written, is_written));
    }
}
