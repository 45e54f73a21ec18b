//! Watching and steering a running warm-up.

mod inventory;

use std::sync::Arc;

use tokio::task::JoinSet;

use super::{
    destination::Destination,
    driver::Warmup,
    model::{Change, Plan, Signal},
    pool::Pool,
    router::Router,
    snapshot::{Snapshot, Status},
    store::StoreError,
};
use crate::{InvalidSetting, macros::debug_fields};

/// Watches and steers a warm-up while traffic flows. Cheap to clone.
///
/// A change applies in this process at once, and reaches the store in the background;
/// [`sync`](Self::sync) waits for that. The layer's handle covers all its keys and a pool's members.
/// [`for_key`](Self::for_key) and [`member`](Self::member) give the handle of one.
///
/// ```
/// use tower_sluice::{WarmupRoutingLayer, warmup::{Plan, Status}};
///
/// let layer = WarmupRoutingLayer::builder().plan(Plan::one_hour()).dedicated(()).build()?;
/// let handle = layer.handle();
/// handle.set_stage(2)?;
/// handle.pause();
/// let snapshot = handle.snapshot();
/// assert_eq!((snapshot.percent, snapshot.status), (Some(10.0), Status::Paused));
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
#[derive(Clone)]
pub struct Handle {
    router: Arc<Router>,
    /// The router's root, or a member of its pool.
    destination: Arc<Destination>,
    /// That destination's main warm-up, or one of its keys.
    warmup: Arc<Warmup>,
}

debug_fields!(Handle {
    name: |it| &it.router.root.context.telemetry.identity.name,
    member: |it| it.destination.context.membership.as_ref().map(|member| &*member.name),
    is_for_key: |it| it.is_of_key(),
});

impl Handle {
    pub(super) fn new(router: Arc<Router>) -> Self {
        Self::of(router.clone(), router.root.clone())
    }

    pub(super) fn of(router: Arc<Router>, destination: Arc<Destination>) -> Self {
        Self { router, warmup: destination.main.clone(), destination }
    }

    /// The current state.
    pub fn snapshot(&self) -> Snapshot {
        self.complete(&self.destination, self.sum_up())
    }

    /// Sends all traffic to shared, and holds the stage. It stops all that this handle covers.
    pub fn pause(&self) {
        command(&self.warmup, Change::Pause(true));
        for below in self.warmups().iter().filter(|it| !Arc::ptr_eq(it, &self.warmup)) {
            below.with(|state, rules| state.hold(below.context.elapsed(), rules));
        }
    }

    /// Ends a pause, at the same stage. A key or a member that was paused by itself stays so.
    pub fn resume(&self) {
        command(&self.warmup, Change::Pause(false));
    }

    /// Starts `stage` now. What the current windows have sent counts against its caps.
    ///
    /// Of the keys, it reaches those that are in memory.
    ///
    /// # Errors
    ///
    /// If any plan that this handle covers lacks that stage. Nothing is then changed.
    pub fn set_stage(&self, stage: usize) -> Result<(), InvalidSetting> {
        let mut warmups = self.warmups();
        warmups.retain(|warmup| !self.stands_for_pool(warmup));
        let change = |warmup: &Arc<Warmup>| {
            let plan = warmup.with(|state, _| state.plan.clone());
            plan.check_stage("stage", stage)?;
            Ok(Change::SetStage { stage, allowance: plan.stages()[stage].allowance() })
        };
        let changes = warmups.iter().map(change).collect::<Result<Vec<_>, _>>()?;
        warmups.iter().zip(changes).for_each(|(warmup, change)| command(warmup, change));
        Ok(())
    }

    /// Ends the plan now, with its [`Ending`](super::Ending).
    pub fn finish(&self) {
        self.warmups().iter().for_each(|warmup| command(warmup, Change::Finish));
    }

    /// Starts a rollout that was [rolled back](super::Health::roll_back_after) again, from the
    /// plan's first stage. Keys and members that were not rolled back go on as they are.
    pub fn restart(&self) {
        self.warmups().iter().for_each(|warmup| command(warmup, Change::Restart));
    }

    /// Carries on under another plan, with all the keys. On the handle of a pool, that is for the
    /// members with no plan of their own.
    ///
    /// The warm-up goes to the last stage of `plan` that allows no more than its current one, or
    /// else the first; one that has ended stays so. What the current windows have sent still
    /// counts. With a store that processes share, `plan` needs a higher [`Plan::revision`].
    ///
    /// # Errors
    ///
    /// If `plan` is invalid, or its revision is lower than the current one, or is the same where a
    /// higher one is needed.
    pub fn replace_plan(&self, plan: Plan) -> Result<(), InvalidSetting> {
        plan.validate()?;
        let mut destinations = self.pool().map(|pool| pool.on_default_plan()).unwrap_or_default();
        destinations.push(self.destination.clone());
        for destination in &destinations {
            let current = destination.main.with(|state, _| state.plan.clone());
            let needs_higher =
                destination.context.is_multi_process() && !plan.has_same_rules(&current);
            if plan.revision < current.revision
                || (needs_higher && plan.revision == current.revision)
            {
                let allowed = format_args!("above the current one, {}", current.revision);
                return Err(InvalidSetting::new("revision", plan.revision, allowed));
            }
        }
        let plan = Arc::new(plan);
        for destination in destinations {
            destination.keys.lock().plan = plan.clone();
            for warmup in destination.keyed().iter().chain([&destination.main]) {
                warmup.with(|state, rules| {
                    let elapsed = warmup.context.elapsed();
                    state.update(elapsed, rules, |state| state.replace_plan(plan.clone(), rules));
                });
            }
        }
        Ok(())
    }

    /// Reports `count` late signals about units that went to the dedicated backend.
    ///
    /// Too many, by the layer's [`Health`](super::Health), rest the backend and make the stage
    /// start over. If they go on, the plan steps back. Report to the key or member that they are
    /// about if you know it. Otherwise they are divided by how much each has lately sent.
    pub fn report(&self, signal: Signal, count: u64) {
        let warmups = self.carriers();
        let sent_by = |warmup: &Arc<Warmup>| warmup.with(|state, _| state.progress.signals.sent);
        let mut weights: Vec<_> = warmups.iter().map(|it| u128::from(sent_by(it))).collect();
        if weights.iter().all(|&sent| sent == 0) {
            weights.fill(1);
        }
        // A random start makes the rounding fair to each, also for reports of one signal.
        let total: u128 = weights.iter().sum();
        let mut carry = self.destination.keys.lock().rng.u128(..total.max(1));
        for (warmup, weight) in warmups.iter().zip(weights) {
            carry = carry.saturating_add(weight * u128::from(count));
            if carry >= total {
                command(warmup, Change::Signal(signal, (carry / total) as u64));
            }
            carry %= total;
        }
    }

    /// Reads the stored progress and writes this process's changes. With no store it does nothing.
    ///
    /// Call it at start-up to see a store's error early, and to have quota for the first request.
    ///
    /// # Errors
    ///
    /// If the store can't be read or written, or its record can't be used.
    pub async fn sync(&self) -> Result<(), StoreError> {
        let mut syncs: JoinSet<_> = self.stored().into_iter().map(Warmup::sync).collect();
        let mut result = Ok(());
        while let Some(ended) = syncs.join_next().await {
            result = result.and(ended.unwrap_or_else(|error| Err(StoreError::new(error))));
        }
        result
    }

    /// Stops the whole layer from using the dedicated side, gives unspent quota back to the store,
    /// and lets go of the store.
    ///
    /// # Errors
    ///
    /// As for [`sync`](Self::sync). The dedicated side stays stopped, and this can be called again.
    pub async fn shutdown(&self) -> Result<(), StoreError> {
        let layer = Self::new(self.router.clone());
        layer.stop();
        layer.sync().await?;
        layer.release_store();
        Ok(())
    }

    /// Stops all that this handle covers, for good.
    pub(super) fn stop(&self) {
        // First, so that no member is added behind the others.
        self.destination.keys.lock().shut_down = true;
        self.destinations().iter().for_each(|it| it.keys.lock().shut_down = true);
        self.stored().iter().for_each(stop);
    }

    pub(super) fn release_store(&self) {
        let destinations = self.destinations();
        destinations.iter().flat_map(|it| &it.context.storage).for_each(|it| it.release());
    }

    fn sum_up(&self) -> Snapshot {
        let own = snapshot_of(&self.warmup);
        let parts: Vec<_> = match self.pool() {
            _ if self.is_of_key() => return own,
            Some(pool) => {
                let member = |member| Self::of(self.router.clone(), member).sum_up();
                pool.members().into_iter().map(member).collect()
            }
            None if self.router.has_keys => {
                self.destination.keyed().iter().map(snapshot_of).collect()
            }
            None => return own,
        };
        let mut sum = Snapshot::sum(&parts).unwrap_or_else(|| own.clone());
        if let Some(overall) = self.destination.overall.as_ref().map(snapshot_of) {
            sum.overall = overall.windows;
            if matches!(overall.status, Status::StoreFailing(_)) {
                sum.status = overall.status;
            }
        }
        if own.status.stops_all() {
            sum.stop(own.status);
        }
        sum
    }

    /// Adds what a warm-up of `destination` doesn't know: the layer's settings, and a pause of its
    /// member or of the whole layer.
    fn complete(&self, destination: &Destination, mut snapshot: Snapshot) -> Snapshot {
        snapshot.sticky = self.router.is_sticky;
        snapshot.watch_after_end = destination.context.rules.health.watches_after_end;
        let is_paused = |main| snapshot_of(main).status == Status::Paused;
        let has_parts = self.router.has_keys || self.router.pool.is_some();
        if has_parts && [&destination.main, &self.router.root.main].into_iter().any(is_paused) {
            snapshot.stop(Status::Paused);
        }
        snapshot
    }

    fn is_of_key(&self) -> bool {
        self.warmup.subject.key().is_some()
    }

    /// The pool, if this is the handle of all of it.
    fn pool(&self) -> Option<&Pool> {
        self.router.pool.as_deref().filter(|_| Arc::ptr_eq(&self.destination, &self.router.root))
    }

    /// This handle's destination, and the members below it.
    fn destinations(&self) -> Vec<Arc<Destination>> {
        let members = self.pool().into_iter().flat_map(|pool| pool.members());
        members.chain([self.destination.clone()]).collect()
    }

    /// This handle's warm-up, and those below it that follow a plan.
    fn warmups(&self) -> Vec<Arc<Warmup>> {
        if self.is_of_key() {
            return vec![self.warmup.clone()];
        }
        let of = |it: Arc<Destination>| it.keyed().into_iter().chain([it.main.clone()]);
        self.destinations().into_iter().flat_map(of).collect()
    }

    /// Those of the warm-ups that requests are charged to.
    fn carriers(&self) -> Vec<Arc<Warmup>> {
        let mut warmups = self.warmups();
        if warmups.len() > 1 {
            let has_keys = self.router.has_keys;
            warmups
                .retain(|it| it.subject.key().is_some() == has_keys && !self.stands_for_pool(it));
        }
        warmups
    }

    fn stands_for_pool(&self, warmup: &Arc<Warmup>) -> bool {
        self.router.pool.is_some() && Arc::ptr_eq(warmup, &self.router.root.main)
    }

    /// The warm-ups, and the overall caps.
    fn stored(&self) -> Vec<Arc<Warmup>> {
        let destinations = self.destinations().into_iter().filter(|_| !self.is_of_key());
        self.warmups().into_iter().chain(destinations.filter_map(|it| it.overall.clone())).collect()
    }
}

fn command(warmup: &Arc<Warmup>, change: Change) {
    warmup.with(|state, rules| state.command(change, warmup.context.elapsed(), rules));
}

fn stop(warmup: &Arc<Warmup>) {
    let elapsed = warmup.context.elapsed();
    warmup.with(|state, rules| state.update(elapsed, rules, |state| state.shut_down(rules)));
}

fn snapshot_of(warmup: &Arc<Warmup>) -> Snapshot {
    let elapsed = warmup.context.elapsed();
    warmup.with(|state, rules| {
        state.tick(elapsed, rules);
        Snapshot::of(state, state.origin + elapsed)
    })
}
