//! Which backend a request goes to.

use std::time::Duration;

use tokio::time::sleep;
use tokio_test::{assert_pending, task};
use tower::{Layer, Service, ServiceExt};
use tower_sluice::{
    RejectReason, WarmupRouting, WarmupRoutingLayer,
    warmup::{Builder, Controller, Gains, Handle, Pid, Plan, Stage},
};

use crate::{concurrency::fixed, support::*};

/// Sends everything dedicated until a cap stops it, which makes counts exact.
pub fn eager() -> Builder {
    let controller = Controller::classic(Gains::new(0.0, 0.0, 0.0, 100.0), SECOND);
    WarmupRoutingLayer::builder().controller(controller).seed(1)
}

pub fn plan<const N: usize>(stages: [Stage; N]) -> Plan {
    Plan::new(stages).unwrap()
}

pub struct Rig {
    pub client: WarmupRouting<Backend, Backend>,
    pub handle: Handle,
    pub dedicated: Backend,
    pub shared: Backend,
}

impl Rig {
    pub fn new(builder: Builder) -> Self {
        Self::with(builder, Backend::instant())
    }

    pub fn with(builder: Builder, dedicated: Backend) -> Self {
        let (layer, shared) =
            (builder.dedicated(dedicated.clone()).build().unwrap(), Backend::instant());
        Self { client: layer.layer(shared.clone()), handle: layer.handle(), dedicated, shared }
    }

    /// Sends `count` requests one after the other. Returns how many went dedicated.
    pub async fn offer(&self, count: u64) -> usize {
        let before = self.dedicated.count();
        for request in 0..count {
            let _ = send(&self.client, request).await;
            tokio::task::yield_now().await;
        }
        self.dedicated.count() - before
    }

    pub fn stage(&self) -> usize {
        self.handle.snapshot().stage
    }

    pub fn dedicated_per(&self, window: Duration) -> Vec<usize> {
        let mut counts = Vec::new();
        for time in self.dedicated.times() {
            let index = (time.as_nanos() / window.as_nanos()) as usize;
            counts.resize(counts.len().max(index + 1), 0);
            counts[index] += 1;
        }
        counts
    }
}

#[tokio::test(start_paused = true)]
async fn the_paced_controller_spreads_the_cap_over_the_window_and_sends_each_request_once() {
    let rig = Rig::new(WarmupRoutingLayer::builder().plan(plan([Stage::per_hour(600)])).seed(7));
    trickle(&rig.client, 0, ms(500), 2 * HOUR).await;
    assert_eq!(rig.dedicated_per(HOUR), [600, 600]);
    let per_ten_minutes = rig.dedicated_per(10 * MINUTE);
    assert!(per_ten_minutes.iter().all(|count| (80..=115).contains(count)), "{per_ten_minutes:?}");
    assert_eq!(rig.dedicated.count() + rig.shared.count(), 14_400);
}

#[tokio::test(start_paused = true)]
async fn a_seed_makes_the_coin_repeatable() {
    let run = async |seed| {
        let rig =
            Rig::new(WarmupRoutingLayer::builder().plan(plan([Stage::per_hour(600)])).seed(seed));
        trickle(&rig.client, 0, ms(500), 10 * MINUTE).await;
        rig.dedicated.times()
    };
    assert_eq!(run(1).await, run(1).await);
    assert_ne!(run(1).await, run(2).await);
}

#[tokio::test(start_paused = true)]
async fn the_classic_controller_lowers_the_probability_as_the_cap_fills() {
    let classic = Controller::classic(Gains::CLASSIC, ms(50));
    let rig = Rig::new(eager().controller(classic).plan(plan([Stage::per_hour(350)])));
    assert_eq!(rig.handle.snapshot().probability, 1.0);
    trickle(&rig.client, 0, ms(1), ms(400)).await;
    assert!((0.05..0.6).contains(&rig.handle.snapshot().probability));
    trickle(&rig.client, 0, ms(1), 5 * SECOND).await;
    assert_eq!((rig.dedicated.count(), rig.handle.snapshot().probability), (350, 0.0));
}

#[test]
fn the_pid_adds_its_four_terms() {
    let mut pid = Pid::new(Gains::new(2.0, 0.01, 100.0, 0.5));
    assert_eq!(pid.update(10.0, ms(50)), 20.0 + 5.0 + 0.5);
    assert_eq!(pid.update(4.0, ms(50)), 8.0 + 7.0 - 12.0 + 0.5);
}

#[tokio::test(start_paused = true)]
async fn an_unready_dedicated_backend_delays_nothing_and_costs_no_quota() {
    let rig = Rig::new(eager().plan(plan([Stage::per_hour(10)])));
    rig.dedicated.set_ready(false);
    assert_eq!((rig.offer(20).await, rig.shared.millis()), (0, vec![0; 20]));
    rig.dedicated.set_ready(true);
    assert_eq!(rig.offer(20).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_dedicated_service_whose_poll_ready_fails_is_replaced_after_a_rest() {
    let mut rig = Rig::new(eager());
    rig.dedicated.set_broken(true);
    assert_eq!(rig.client.ready().await.unwrap().call(1).await.unwrap(), 1);
    rig.dedicated.set_broken(false);
    rig.client.ready().await.unwrap().call(2).await.unwrap();
    sleep(SECOND).await;
    rig.client.ready().await.unwrap().call(3).await.unwrap();
    assert_eq!((rig.shared.requests(), rig.dedicated.requests()), (vec![1, 2], vec![3]));
}

#[tokio::test(start_paused = true)]
async fn a_full_limiter_on_the_dedicated_side_sends_the_rest_to_shared() {
    let (dedicated, shared) = (Backend::taking(SECOND), Backend::instant());
    let layer =
        eager().dedicated(fixed(2).build().unwrap().layer(dedicated.clone())).build().unwrap();
    send_all(&layer.layer(shared.clone()), 0..5).await;
    assert_eq!((dedicated.count(), shared.millis()), (2, vec![0; 3]));
}

#[tokio::test(start_paused = true)]
async fn readiness_is_that_of_shared_until_the_plan_ends_and_then_of_dedicated() {
    let mut rig = Rig::new(eager());
    rig.shared.set_ready(false);
    assert_pending!(task::spawn(rig.client.ready()).poll());
    rig.handle.finish();
    assert_eq!(rig.offer(3).await, 3);
    rig.shared.set_ready(true);
    rig.dedicated.set_ready(false);
    assert_pending!(task::spawn(rig.client.ready()).poll());
    rig.dedicated.set_broken(true);
    assert_eq!((rig.offer(3).await, rig.shared.count()), (0, 3));
}

#[tokio::test(start_paused = true)]
async fn a_cap_that_is_lowered_between_poll_ready_and_call_applies() {
    for shared_is_ready in [true, false] {
        let mut rig =
            Rig::new(eager().plan(plan([Stage::per_hour(5), Stage::per_hour(50)]).start_at(1)));
        assert_eq!(rig.offer(10).await, 10);
        rig.client.ready().await.unwrap();
        rig.handle.set_stage(0).unwrap();
        rig.client.call(0).await.unwrap();
        assert_eq!((rig.dedicated.count(), rig.shared.count()), (10, 1));

        // After the end of the plan, shared has not been asked to be ready.
        rig.handle.finish();
        rig.shared.set_ready(shared_is_ready);
        rig.client.ready().await.unwrap();
        rig.handle.pause();
        let refusal = (!shared_is_ready).then_some(RejectReason::Unavailable);
        assert_eq!(reasons(&[rig.client.call(0).await]), [refusal]);
        assert_eq!(rig.dedicated.count(), 10);
    }
}
