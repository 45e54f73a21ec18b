//! The cap guard under random calls, cancellations, panics, commands, restarts and clock jumps.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::FutureExt;
use proptest::{collection::vec, prelude::*, sample::select};
use tokio::time::{Instant, advance, sleep};
use tower::Layer;
use tower_sluice::{
    Inspect, WarmupRouting, WarmupRoutingLayer,
    warmup::{Advance, Ending, Plan, Signal, Stage, Status, Windows},
};

use crate::{one_record::OneRecord, support::*, warmup_routing::eager};

const CAPS: [u64; 3] = [5, 12, 30];

#[derive(Clone, Copy, Debug)]
enum Step {
    /// The request is its cost. Dedicated fails those of 2, hangs on 3 and panics on 4.
    Calls {
        count: usize,
        cost: u64,
    },
    Jump(Duration),
    SetReady(bool),
    Pause(bool),
    SetStage(usize),
    Bounces,
    /// The wall clock steps back by `behind` meanwhile.
    Restart {
        is_clean: bool,
        behind: Duration,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let seconds = prop_oneof![0..60u64, 0..2_000u64, 0..10_000u64].prop_map(Duration::from_secs);
    let cost = select(&[1, 1, 1, 1, 2, 3, 4, 7, 40][..]);
    let behind = select(&[Duration::ZERO, Duration::ZERO, HOUR][..]);
    prop_oneof![
        8 => (1..20usize, cost).prop_map(|(count, cost)| Step::Calls { count, cost }),
        5 => seconds.prop_map(Step::Jump),
        1 => prop::bool::weighted(0.7).prop_map(Step::SetReady),
        1 => prop::bool::weighted(0.3).prop_map(Step::Pause),
        1 => (0..CAPS.len()).prop_map(Step::SetStage),
        1 => Just(Step::Bounces),
        1 => (any::<bool>(), behind).prop_map(|(is_clean, behind)| Step::Restart { is_clean, behind }),
    ]
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    is_eager: bool,
    is_sliding: bool,
    has_store: bool,
}

struct World {
    setup: Setup,
    born: Instant,
    store: Arc<OneRecord>,
    dedicated: Backend,
    shared: Backend,
}

impl World {
    async fn start(&self, behind: Duration) -> WarmupRouting<Backend, Backend, Inspect<u64>> {
        let plan = Plan::new(CAPS.map(Stage::per_hour)).unwrap().min_stage_length(HOUR);
        let windows = if self.setup.is_sliding { Windows::Sliding } else { Windows::Fixed };
        let plan = plan.advance(Advance::Calendar).ending(Ending::KeepLastCap).windows(windows);
        let builder = if self.setup.is_eager { eager() } else { WarmupRoutingLayer::builder() };
        let builder = builder
            .plan(plan)
            .seed(1)
            .wall_time(UNIX_EPOCH + 9 * DAY + self.born.elapsed() - behind);
        let builder =
            if self.setup.has_store { builder.store(self.store.clone()) } else { builder };
        let layer =
            builder.cost(|cost: &u64| *cost).dedicated(self.dedicated.clone()).build().unwrap();
        layer.handle().sync().await.unwrap();
        layer.layer(self.shared.clone())
    }

    /// The units that went dedicated in the `span` before now.
    fn sent_within(&self, span: Duration) -> u64 {
        let calls = self.dedicated.calls().into_iter();
        calls.filter(|call| self.born.elapsed() - call.at < span).map(|call| call.request).sum()
    }
}

async fn play(setup: Setup, steps: Vec<Step>) {
    let dedicated = Backend::new(|call| match call.request {
        4 => resume_unwind(Box::new(())),
        cost => (if cost == 3 { DAY } else { Duration::ZERO }, cost != 2),
    });
    let (born, store, shared) = (Instant::now(), Arc::default(), Backend::instant());
    let world = World { setup, born, store, dedicated, shared };
    let (mut offered, mut lag) = (0, Duration::ZERO);
    let mut client = world.start(lag).await;
    for step in steps {
        let handle = client.handle();
        match step {
            Step::Calls { count, cost } => {
                for _ in 0..count {
                    let (before, snapshot) = (world.dedicated.count(), handle.snapshot());
                    AssertUnwindSafe(send(&client, cost)).catch_unwind().now_or_never();
                    offered += 1;
                    assert_eq!(world.dedicated.count() + world.shared.count(), offered);
                    if world.dedicated.count() > before {
                        let (window, was_paused) =
                            (snapshot.windows[0], snapshot.status == Status::Paused);
                        let span =
                            if setup.is_sliding { HOUR } else { HOUR - window.ends_in + ms(1) };
                        assert!(
                            world.sent_within(span) <= window.cap.limit && !was_paused,
                            "{window:?}"
                        );
                    }
                    sleep(ms(10)).await;
                }
            }
            Step::Jump(span) => advance(span).await,
            Step::SetReady(ready) => world.dedicated.set_ready(ready),
            Step::Pause(true) => handle.pause(),
            Step::Pause(false) => handle.resume(),
            Step::SetStage(stage) => handle.set_stage(stage).unwrap(),
            Step::Bounces => handle.report(Signal::Bounce, 3),
            Step::Restart { is_clean, behind } if setup.has_store => {
                if is_clean {
                    handle.shutdown().await.unwrap();
                }
                drop((handle, client));
                lag += behind;
                client = world.start(lag).await;
            }
            Step::Restart { .. } => {}
        }
        sleep(ms(10)).await;
    }
    if !setup.has_store {
        let window = client.handle().snapshot().windows[0];
        assert_eq!(window.sent, world.sent_within(HOUR - window.ends_in + ms(1)), "quota leaked");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_request_is_sent_once_and_no_cap_is_exceeded(
        steps in vec(step(), 1..60),
        is_eager: bool,
        is_sliding: bool,
        has_store: bool,
    ) {
        on_paused_time(play(Setup { is_eager, is_sliding, has_store }, steps));
    }
}
