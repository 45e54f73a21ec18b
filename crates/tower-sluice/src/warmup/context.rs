//! What all the warm-ups of one dedicated backend have in common.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::sync::Notify;

use super::{hook::MemberName, model::Rules, store::Store, telemetry::Telemetry};
use crate::{
    clock::{Clock, LONGEST_SPAN, Stamp},
    sync::Mutex,
};

/// If the system's clock gains this much on tokio's, the machine has been asleep.
const MIN_SLEEP: Duration = Duration::from_secs(1);

/// The names that this process's layers have in each store.
static NAMES_IN_USE: std::sync::Mutex<BTreeSet<(usize, Arc<str>)>> =
    std::sync::Mutex::new(BTreeSet::new());

pub(super) struct Context {
    pub(super) clock: Clock,
    /// The wall time at `build()`, from the Unix epoch.
    pub(super) origin: Duration,
    pub(super) rules: Rules,
    pub(super) telemetry: Telemetry,
    pub(super) storage: Option<Box<Storage>>,
    pub(super) membership: Option<Box<Membership>>,
    /// Wakes the callers that wait for a warm dedicated backend, when shared is needed again.
    pub(super) no_longer_warm: Arc<Notify>,
}

/// A backend's place in a pool.
pub(super) struct Membership {
    pub(super) name: MemberName,
    /// Raised to make the pool sort its members into warm and warming again.
    pub(super) pool_version: Arc<AtomicU64>,
}

impl Context {
    /// The time since `build()`.
    #[inline(always)]
    pub(super) fn elapsed(&self) -> Duration {
        let elapsed = self.clock.now();
        match self.storage.as_ref().and_then(|storage| storage.slept.as_ref()) {
            Some(slept) => elapsed + self.time_asleep(elapsed, slept),
            None => elapsed,
        }
    }

    /// Tokio's clock stands still while the machine sleeps. The next process goes by the wall
    /// clock, so it would open a new window on top of what this one had just spent.
    fn time_asleep(&self, elapsed: Duration, slept: &AtomicU64) -> Duration {
        let wall_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let gain = wall_time.saturating_sub(self.origin + elapsed).min(LONGEST_SPAN);
        if gain >= Duration::from_nanos(slept.load(Relaxed)) + MIN_SLEEP {
            slept.fetch_max(Stamp::of(gain).nanos(), Relaxed);
        }
        Duration::from_nanos(slept.load(Relaxed))
    }

    pub(super) fn store(&self) -> Option<(&Storage, Arc<dyn Store>)> {
        let storage = self.storage.as_deref()?;
        Some((storage, storage.store.lock().as_ref()?.store.clone()))
    }

    pub(super) fn is_multi_process(&self) -> bool {
        self.storage.as_ref().is_some_and(|storage| storage.is_multi_process)
    }

    /// The name in the store of a pool's member.
    pub(super) fn stored_name_of(&self, member: &str) -> String {
        format!("{}/{member}", self.telemetry.identity.name)
    }

    pub(super) fn for_member(&self, membership: Membership) -> Self {
        let storage = self.store().map(|(storage, store)| {
            let name = self.stored_name_of(&membership.name);
            Box::new(Storage::new(store, &name, storage.slept.is_some()))
        });
        Self {
            clock: self.clock,
            origin: self.origin,
            rules: self.rules.clone(),
            telemetry: self.telemetry.for_member(&membership.name),
            storage,
            membership: Some(Box::new(membership)),
            no_longer_warm: self.no_longer_warm.clone(),
        }
    }
}

/// A store, and this backend's name in it.
pub(super) struct Storage {
    pub(super) name: Arc<str>,
    pub(super) is_multi_process: bool,
    pub(super) is_failing: AtomicBool,
    /// Let go of at shutdown, so that a file's lock is released.
    store: Mutex<Option<ClaimedStore>>,
    /// In nanoseconds. There is none if the user has set the wall time.
    slept: Option<AtomicU64>,
}

impl Storage {
    pub(super) fn new(store: Arc<dyn Store>, name: &str, uses_system_time: bool) -> Self {
        let name: Arc<str> = name.into();
        Self {
            is_multi_process: store.is_multi_process(),
            is_failing: false.into(),
            store: Mutex::new(Some(ClaimedStore::new(store, name.clone()))),
            slept: uses_system_time.then(AtomicU64::default),
            name,
        }
    }

    pub(super) fn release(&self) {
        self.store.lock().take();
    }
}

/// The name in the store of the cap over all the keys of `name`.
pub(super) fn overall_name(name: &str) -> String {
    format!("overall:{name}")
}

struct ClaimedStore {
    store: Arc<dyn Store>,
    /// `None` if another layer had the name first.
    claim: Option<(usize, Arc<str>)>,
}

impl ClaimedStore {
    fn new(store: Arc<dyn Store>, name: Arc<str>) -> Self {
        let claim = (store.instance_id(), name);
        let is_free =
            NAMES_IN_USE.lock().unwrap_or_else(PoisonError::into_inner).insert(claim.clone());
        if !is_free {
            tracing::error!(
                name = &*claim.1,
                "another warm-up layer has this name in the same store, so they share their \
                 progress and caps; give each its own `.name(..)`, or clone one layer"
            );
        }
        Self { store, claim: is_free.then_some(claim) }
    }
}

impl Drop for ClaimedStore {
    fn drop(&mut self) {
        if let Some(claim) = &self.claim {
            NAMES_IN_USE.lock().unwrap_or_else(PoisonError::into_inner).remove(claim);
        }
    }
}
