//! Quota that a process holds, when the conditions under which it was leased change.

use std::{sync::Arc, time::UNIX_EPOCH};

use tokio::time::sleep;
use tower_sluice::warmup::Stage;

use crate::{
    one_record::OneRecord,
    support::*,
    warmup_routing::{Rig, eager, plan},
};

async fn process(store: &Arc<OneRecord>) -> Rig {
    let plan = plan([Stage::per_hour(2), Stage::per_hour(10)]).start_at(1);
    let rig = Rig::new(eager().plan(plan).store(store.clone()).wall_time(UNIX_EPOCH));
    rig.handle.sync().await.unwrap();
    rig
}

#[tokio::test(start_paused = true)]
async fn a_lease_from_an_earlier_window_is_not_refunded_to_this_one() {
    let store = Arc::default();
    let (idle, busy) = (process(&store).await, process(&store).await);
    sleep(HOUR).await;
    trickle(&busy.client, 0, SECOND, MINUTE).await;
    assert_eq!(busy.dedicated.count(), 10);
    idle.handle.shutdown().await.unwrap();
    trickle(&busy.client, 0, SECOND, MINUTE).await;
    assert_eq!(busy.dedicated.count(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_not_spent_under_a_lower_cap_even_before_the_store_has_heard() {
    let rig = process(&Arc::default()).await;
    trickle(&rig.client, 0, SECOND, 5 * SECOND).await;
    assert_eq!(rig.dedicated.count(), 5);
    rig.handle.set_stage(0).unwrap();
    assert_eq!(rig.offer(5).await, 0);
}
