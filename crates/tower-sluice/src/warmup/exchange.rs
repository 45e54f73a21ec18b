//! One exchange with the store: load, propose and swap, again and again until no race is lost.

use std::time::Duration;

use tokio::time::sleep;

use super::{
    context::Context,
    lease::{Draft, Record},
    model::Rules,
    state::State,
    store::{Store, StoreError, StoreKey},
};

/// Each lost race means that another process got through, so this many is a crowd, not a fault.
const MAX_ATTEMPTS: u32 = 32;

/// After these, attempts are spaced so that they outlast another process's priority. Unlike the
/// back-off, that holds for a command too.
const QUICK_ATTEMPTS: u32 = 6;
const SLOW_ATTEMPT: Duration = Duration::from_millis(50);

/// While it backs off, an exchange looks this often for a command that must not wait.
const COMMAND_CHECK: Duration = Duration::from_millis(100);

/// Ids stay below this, so that JSON and Lua can hold them exactly.
const ID_RANGE: u64 = 1 << 53;

/// What an exchange needs of the warm-up that it is for.
pub(super) trait LendState {
    fn context(&self) -> &Context;

    fn with_state<R>(&self, access: impl FnOnce(&mut State, &Rules) -> R) -> R;
}

/// Who wants an exchange.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Initiator {
    Background,
    User,
}

/// An exchange that is under way. If it fails or is dropped, its journal goes back.
pub(super) struct Exchange<'a, W: LendState> {
    warmup: &'a W,
    initiator: Initiator,
    draft: Option<Draft>,
    /// The store may or may not have the draft's changes.
    is_swapping: bool,
}

impl<'a, W: LendState> Exchange<'a, W> {
    pub(super) fn new(warmup: &'a W, initiator: Initiator, draft: Draft) -> Self {
        Self { warmup, initiator, draft: Some(draft), is_swapping: false }
    }

    pub(super) async fn run(
        mut self,
        store: &dyn Store,
        key: StoreKey<'_>,
    ) -> Result<(), StoreError> {
        let (warmup, context) = (self.warmup, self.warmup.context());
        for attempt in 0..MAX_ATTEMPTS {
            let Some(draft) = &self.draft else { break };
            let asked_at = context.elapsed();
            // Not at first: a process whose plan conflicts would hold the others up for nothing.
            let is_pressing = draft.has_command() || self.initiator == Initiator::User;
            let loaded = match is_pressing && attempt > 0 {
                true => store.load_with_priority(key).await?,
                false => store.load(key).await?,
            };
            let expected = loaded.record.as_ref().map(Record::id);
            let store_time = loaded.store_time();
            let proposal = draft.propose(loaded.record, store_time, asked_at, &context.rules);
            let mut proposal = proposal.map_err(|conflict| {
                StoreError::new(format!(
                    "warm-up `{}` is stored with a different plan under the same revision, {}; \
                     give the newer plan a higher revision",
                    key.name, conflict.revision
                ))
            })?;
            if proposal.needs_swap {
                proposal.record.id = fastrand::u64(1..ID_RANGE);
            }
            // In a crowd the swap can take many tries, and a pause must not wait for that.
            warmup.with_state(|state, rules| {
                state.learn_of_stop(&proposal, context.elapsed(), rules)
            });
            self.is_swapping = true;
            if !proposal.needs_swap || store.swap(key, expected, &proposal.record).await? {
                if proposal.restores {
                    context.telemetry.store_lost_progress();
                }
                warmup.with_state(|state, rules| {
                    state.commit(draft, proposal, context.elapsed(), rules)
                });
                self.draft = None;
                return Ok(());
            }
            self.is_swapping = false;
            let can_wait = proposal.granted == 0 && self.initiator == Initiator::Background;
            if let Some(draft) = self.draft.as_mut().filter(|_| can_wait) {
                warmup.with_state(|state, _| {
                    state.lease.as_mut().map(|lease| lease.stand_back(draft))
                });
            }
            // Backing off by a random part of the time taken thins out a crowd.
            let share = warmup.with_state(|state, _| state.steering.random());
            let taken = context.elapsed().saturating_sub(asked_at);
            self.back_off(taken.mul_f64(share * f64::from(attempt))).await;
            if attempt >= QUICK_ATTEMPTS {
                sleep(SLOW_ATTEMPT).await;
            }
        }
        Err(StoreError::new("too many processes are writing this warm-up at once"))
    }

    /// Waits, unless there is a command to send. That is then added to the draft.
    async fn back_off(&mut self, mut wait: Duration) {
        let Some(draft) = &mut self.draft else { return };
        loop {
            self.warmup.with_state(|State { lease, plan, progress, .. }, _| {
                lease.as_mut().map(|lease| lease.add_commands(draft, plan, progress))
            });
            if wait.is_zero() || draft.has_command() {
                return;
            }
            sleep(wait.min(COMMAND_CHECK)).await;
            wait = wait.saturating_sub(COMMAND_CHECK);
        }
    }
}

impl<W: LendState> Drop for Exchange<'_, W> {
    fn drop(&mut self) {
        let Some(mut draft) = self.draft.take() else { return };
        if self.is_swapping {
            draft.drop_credits();
        }
        let elapsed = self.warmup.context().elapsed();
        self.warmup.with_state(|state, _| {
            let now = state.origin + elapsed;
            state.lease.as_mut().map(|lease| lease.abort(draft, now))
        });
    }
}
