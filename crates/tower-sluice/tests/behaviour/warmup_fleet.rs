//! Warm-ups on a store that is far away, or fails.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, UNIX_EPOCH},
};

use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_sluice::warmup::{
    Health, Plan, Stage, Status,
    store::{Loaded, Record, Store, StoreError, StoreFuture, StoreKey},
};

use crate::{
    one_record::OneRecord,
    support::*,
    warmup_rollout::rollout,
    warmup_routing::{Rig, plan},
};

#[derive(Default)]
struct Server {
    record: OneRecord,
    is_read_only: AtomicBool,
    /// The node that has priority.
    held_by: Mutex<Option<usize>>,
}

/// One node's way to the server. It gives priority as the Redis store does.
struct Remote {
    server: Arc<Server>,
    node: usize,
    one_way: Duration,
}

impl Remote {
    fn call<'a, T: Send + 'a>(
        &'a self,
        call: impl Future<Output = Result<T, StoreError>> + Send + 'a,
    ) -> StoreFuture<'a, T> {
        Box::pin(async move {
            sleep(self.one_way).await;
            let answer = call.await;
            sleep(self.one_way).await;
            answer
        })
    }
}

impl Store for Remote {
    fn load<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        self.call(self.server.record.load(key))
    }

    fn load_with_priority<'a>(&'a self, key: StoreKey<'a>) -> StoreFuture<'a, Loaded> {
        self.call(async move {
            self.server.held_by.lock().unwrap().get_or_insert(self.node);
            self.server.record.load(key).await
        })
    }

    fn swap<'a>(
        &'a self,
        key: StoreKey<'a>,
        id: Option<u64>,
        record: &'a Record,
    ) -> StoreFuture<'a, bool> {
        self.call(async move {
            if self.server.is_read_only.load(SeqCst) {
                return Err(StoreError::new("it is read-only"));
            }
            self.server.held_by.lock().unwrap().take_if(|holder| *holder == self.node);
            let is_free = self.server.held_by.lock().unwrap().is_none();
            Ok(is_free && self.server.record.swap(key, id, record).await?)
        })
    }

    fn is_multi_process(&self) -> bool {
        true
    }
}

fn remote(server: &Arc<Server>, node: usize, one_way: Duration) -> Remote {
    Remote { server: server.clone(), node, one_way }
}

#[tokio::test(start_paused = true)]
async fn among_48_busy_nodes_at_100_ms_a_pause_lands_in_two_seconds_and_all_know_in_ten() {
    let server = Arc::default();
    let node = |node| {
        let builder =
            rollout(plan([Stage::per_hour(360_000)])).seed(node as u64).wall_time(UNIX_EPOCH);
        let rig = Rig::new(builder.store(remote(&server, node, ms(50))));
        let client = rig.client.clone();
        tokio::spawn(async move { trickle(&client, 0, ms(100), HOUR).await });
        rig
    };
    let nodes: Vec<_> = (0..48).map(node).collect();
    for operator in &nodes[..5] {
        sleep(MINUTE).await;
        let start = Instant::now();
        operator.handle.pause();
        operator.handle.sync().await.unwrap();
        assert!(start.elapsed() < 2 * SECOND, "{:?}", start.elapsed());
        sleep(10 * SECOND - start.elapsed()).await;
        assert!(nodes.iter().all(|node| node.handle.snapshot().probability == 0.0));
        operator.handle.resume();
    }
}

#[tokio::test(start_paused = true)]
async fn while_the_store_fails_a_share_stays_as_it_was() {
    let server = Arc::<Server>::default();
    let rig = Rig::new(rollout(Plan::one_hour().start_at(2)).store(remote(&server, 0, ms(1))));
    rig.handle.sync().await.unwrap();
    server.is_read_only.store(true, SeqCst);
    trickle(&rig.client, 0, ms(200), HOUR).await;
    assert!(rig.stage() == 2 && (1_600..2_000).contains(&rig.dedicated.count()));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_during_an_outage_of_the_store_is_stored_after_it() {
    let server = Arc::<Server>::default();
    let health = Health::default().judge_against_shared().roll_back_after(2);
    let builder =
        rollout(Plan::one_hour().start_at(3)).health(health).store(remote(&server, 0, ms(1)));
    let layer = builder.dedicated(Backend::taking(ms(20))).build().unwrap();
    layer.handle().sync().await.unwrap();
    server.is_read_only.store(true, SeqCst);
    trickle(&layer.layer(Backend::taking(ms(10))), 0, ms(10), 5 * MINUTE).await;
    server.is_read_only.store(false, SeqCst);
    layer.handle().sync().await.unwrap();
    assert_eq!(layer.handle().snapshot().status, Status::RolledBack);
}
