//! Watching and steering a running warm-up.

use std::{fmt::Display, sync::Arc};

use tokio::task::JoinSet;

use super::{
    Cap, Plan, Signal, Snapshot,
    change::Change,
    router::Router,
    store::{StoreError, sync},
    track::Track,
};
use crate::{InvalidSetting, key_text::with_key, macros::debug_fields};

/// Watches and steers a warm-up while traffic flows. Cheap to clone.
///
/// A change applies in this process at once, and reaches the store in the background;
/// [`sync`](Self::sync) waits for that. If requests have keys, [`for_key`](Self::for_key) gives
/// the handle of one, and the layer's own handle steers them all.
#[derive(Clone)]
pub struct Handle {
    router: Arc<Router>,
    track: Arc<Track>,
}

debug_fields!(Handle {});

impl Handle {
    pub(super) fn new(router: Arc<Router>) -> Self {
        Self { track: router.main.clone(), router }
    }

    /// The handle of one key's warm-up, which stays in memory while the handle lives.
    ///
    /// A key that is new starts now, or gives `None` if there is no room for it.
    pub fn for_key(&self, key: impl Display) -> Option<Self> {
        let track = with_key(key, |key| self.router.track_for(key))?;
        Some(Self { router: self.router.clone(), track })
    }

    /// How many keys are in memory.
    pub fn key_count(&self) -> usize {
        self.router.table.lock().keyed().map_or(0, |keyed| keyed.len())
    }

    /// The current state.
    pub fn snapshot(&self) -> Snapshot {
        self.track.snapshot()
    }

    /// Sends all traffic to shared, and holds the stage. On the layer's handle it stops every key.
    pub fn pause(&self) {
        for track in self.tracks() {
            let is_own = Arc::ptr_eq(&track, &self.track);
            track.command(if is_own { Change::Pause(true) } else { Change::StandStill });
        }
    }

    /// Ends a pause, at the same stage.
    pub fn resume(&self) {
        self.track.apply(Change::Pause(false));
    }

    /// Starts `stage` now. What the current windows have sent counts against its caps.
    ///
    /// On the layer's handle, it applies to the keys that are in memory.
    pub fn set_stage(&self, stage: usize) -> Result<(), InvalidSetting> {
        let plan = self.track.access(|state| state.plan.clone());
        plan.check_stage("stage", stage)?;
        self.apply_to_all(Change::SetStage { stage, pace: Cap::pace(plan.caps(stage)) });
        Ok(())
    }

    /// Ends the plan now, with its [`Ending`](super::Ending).
    pub fn finish(&self) {
        self.apply_to_all(Change::Finish);
    }

    /// Carries on under another plan, for the whole layer.
    ///
    /// The warm-up goes to the last stage of `plan` that allows no more than its current one, or
    /// else the first; one that has ended stays so. What the current windows have sent still
    /// counts. With a store that processes share, `plan` needs a higher [`Plan::revision`].
    pub fn replace_plan(&self, plan: Plan) -> Result<(), InvalidSetting> {
        plan.validate()?;
        let main = &self.router.main;
        let current = main.access(|state| state.plan.clone());
        let needs_higher =
            main.context.store_is_multi_process == Some(true) && !plan.has_same_rules(&current);
        if plan.revision < current.revision || (needs_higher && plan.revision == current.revision) {
            let allowed = format_args!("above the current one, {}", current.revision);
            return Err(InvalidSetting::new("revision", plan.revision, allowed));
        }
        let plan = Arc::new(plan);
        self.router.table.lock().plan = plan.clone();
        for track in Self::new(self.router.clone()).tracks() {
            track.update(|state| state.replace_plan(plan.clone(), &track.context));
        }
        Ok(())
    }

    /// Reports `count` late signals about units that went to the dedicated backend.
    ///
    /// Too many, by the layer's [`Health`](super::Health), rest the backend and make the stage
    /// start over. If they go on, the plan steps back. If requests have keys, use the key's handle.
    pub fn report(&self, signal: Signal, count: u64) {
        self.track.apply(Change::Signal(signal, count));
    }

    /// Reads the stored progress and writes this process's changes. With no store it does nothing.
    ///
    /// Call it at start-up to see a store's error early, and to have quota for the first request.
    pub async fn sync(&self) -> Result<(), StoreError> {
        let mut syncs: JoinSet<_> = self.tracks().into_iter().map(sync).collect();
        let mut result = Ok(());
        while let Some(ended) = syncs.join_next().await {
            result = result.and(ended.unwrap_or_else(|error| Err(StoreError::new(error))));
        }
        result
    }

    /// Stops the whole layer from using the dedicated backend, gives unspent quota back to the
    /// store, and lets go of the store. After an error it can be called again.
    pub async fn shutdown(&self) -> Result<(), StoreError> {
        let layer = Self::new(self.router.clone());
        self.router.table.lock().shut_down = true;
        for track in layer.tracks() {
            track.update(|state| {
                state.shut_down = true;
                state.return_lease(&track.context);
            });
        }
        layer.sync().await?;
        self.track.context.store.lock().take();
        Ok(())
    }

    fn apply_to_all(&self, change: Change) {
        self.tracks().iter().for_each(|track| track.command(change));
    }

    /// This handle's track, and for the layer's handle those of the keys.
    fn tracks(&self) -> Vec<Arc<Track>> {
        let table = self.router.table.lock();
        let keyed = table.keyed().filter(|_| self.track.key.is_none());
        keyed.into_iter().flat_map(|keyed| keyed.values()).chain([self.track.clone()]).collect()
    }
}
