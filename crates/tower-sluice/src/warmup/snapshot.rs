//! What a handle shows.

use std::{collections::BTreeMap, time::Duration};

use super::{
    model::{Advance, Cap, Plan, Progress},
    state::State,
};

/// The state of a warm-up at one moment.
///
/// For a layer with keys or a pool, it sums up the warm-ups that are in memory. The stage and the
/// percentage are those of the one that is furthest behind. Windows of one length are added up, and
/// the probability is the mean. The status is the worst.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The current stage, from 0. It equals `stage_count` once the plan has ended.
    pub stage: usize,
    /// The number of stages in the plan.
    pub stage_count: usize,
    /// The percentage of requests that is in force, if there is one.
    pub percent: Option<f64>,
    /// The caps in force, shortest window first.
    pub windows: Vec<WindowSnapshot>,
    /// The same for the [cap over all keys](super::Builder::overall_cap).
    pub overall: Vec<WindowSnapshot>,
    /// The probability that the next request goes to the dedicated backend.
    pub probability: f64,
    /// What the plan is waiting for.
    pub status: Status,
    /// The setbacks that count toward [a rollback](super::Health::roll_back_after).
    pub setbacks: u32,
    /// The evidence so far, if dedicated is [judged against shared](super::Health::judge_against_shared).
    pub comparison: Option<Comparison>,
    /// Whether users are kept on one side, by [`sticky_by`](super::Builder::sticky_by).
    pub sticky: bool,
    /// Whether [`watch_after_end`](super::Health::watch_after_end) is on.
    pub watch_after_end: bool,
}

/// One cap, in its current window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct WindowSnapshot {
    /// The limit, and the length of the window.
    pub cap: Cap,
    /// The units sent in this window. With a store, it includes what other processes have leased.
    pub sent: u64,
    /// The units that the cap still allows.
    pub remaining: u64,
    /// The time to the end of this window.
    pub ends_in: Duration,
}

/// How dedicated compares with shared. The counts are weighted, and old ones fade.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Comparison {
    /// The dedicated backend's failures.
    pub failures: f64,
    /// How many it may have, going by those of both backends.
    pub tolerated_failures: f64,
    /// How often it was slower than is tolerated, from 0 to 1. Up to a half is fine.
    pub slower_share: f64,
}

/// Why a warm-up is not at its next stage.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Status {
    /// No window has yet had successful sends of 90% of its cap.
    NeedsVolume,
    /// Only time is missing: the stage's minimum length, and the end of its longest window.
    AdvancesIn(Duration),
    /// The plan has ended.
    Finished,
    /// It was paused through a handle. All traffic goes to shared.
    Paused,
    /// The dedicated backend is being rested or probed.
    Unhealthy,
    /// It stepped back for being idle, or the layer was paused, and it waits for traffic.
    Idle,
    /// Its progress has not yet been read from the store. All traffic goes to shared.
    Loading,
    /// The store fails with this message. Once the quota in hand is spent, traffic goes to shared.
    StoreFailing(String),
    /// It was shut down through a handle. All traffic goes to shared.
    ShutDown,
    /// A stage with a percentage needs this many more successes.
    NeedsSuccesses(u64),
    /// Dedicated looks worse than shared, and the stage is held until that is settled.
    WorseThanShared,
    /// It kept failing. All traffic goes to shared until it is [restarted](super::Handle::restart).
    RolledBack,
}

impl Status {
    pub(super) fn of(progress: &Progress, plan: &Plan) -> Self {
        if progress.rolled_back {
            Self::RolledBack
        } else if progress.paused {
            Self::Paused
        } else if progress.rest.is_some() {
            Self::Unhealthy
        } else if progress.stage >= plan.stages().len() {
            Self::Finished
        } else if progress.dormant {
            Self::Idle
        } else if progress.is_doubtful() {
            Self::WorseThanShared
        } else if progress.met || plan.advance == Advance::Calendar {
            let at = progress.next_stage_at(plan).unwrap_or(Duration::MAX);
            Self::AdvancesIn(at.saturating_sub(progress.now))
        } else if progress.percent.is_some() {
            Self::NeedsSuccesses(plan.min_successes.saturating_sub(progress.successes))
        } else {
            Self::NeedsVolume
        }
    }

    /// Whether it is the state of everything below this warm-up too.
    pub(super) fn stops_all(&self) -> bool {
        matches!(self, Self::ShutDown | Self::StoreFailing(_) | Self::Loading | Self::Paused)
    }

    /// How much it needs an operator.
    fn severity(&self) -> u8 {
        match self {
            Self::StoreFailing(_) => 4,
            Self::RolledBack => 3,
            Self::Unhealthy => 2,
            Self::WorseThanShared => 1,
            _ => 0,
        }
    }
}

impl Snapshot {
    /// Of a warm-up that is in memory, at the wall time `now`.
    pub(super) fn of(state: &State, now: Duration) -> Self {
        let stored = Self::of_progress(&state.progress, &state.plan, state.unspent(), now);
        let status = match state.lease.as_deref() {
            _ if state.shut_down => Status::ShutDown,
            Some(lease) if lease.error.is_some() => {
                Status::StoreFailing(lease.error.as_deref().unwrap_or_default().into())
            }
            Some(lease) if !lease.is_loaded() => Status::Loading,
            _ => stored.status,
        };
        Self { probability: state.probability(), status, ..stored }
    }

    /// `unspent` of what the windows have used is still in this process's hand.
    pub(super) fn of_progress(
        progress: &Progress,
        plan: &Plan,
        unspent: u64,
        now: Duration,
    ) -> Self {
        let windows = progress.windows.iter().map(|window| WindowSnapshot {
            cap: window.cap,
            sent: window.used.saturating_sub(unspent),
            remaining: window.cap.limit.saturating_sub(window.counted().saturating_sub(unspent)),
            ends_in: window.end().saturating_sub(now.max(progress.now)),
        });
        let comparison = progress.evidence.as_deref().map(|(evidence, _)| Comparison {
            failures: evidence.failures,
            tolerated_failures: evidence.tolerated(),
            slower_share: evidence.slower_pairs / evidence.pairs.max(1.0),
        });
        Self {
            stage: progress.stage,
            stage_count: plan.stages().len(),
            percent: progress.percent,
            windows: windows.collect(),
            overall: Vec::new(),
            probability: 0.0,
            status: Status::of(progress, plan),
            setbacks: progress.setbacks.count,
            comparison,
            sticky: false,
            watch_after_end: false,
        }
    }

    /// Shows that something above this warm-up keeps all traffic from it.
    pub(super) fn stop(&mut self, status: Status) {
        if !matches!(status, Status::StoreFailing(_)) {
            self.probability = 0.0;
        }
        self.status = status;
    }

    /// `None` if there are no parts.
    pub(super) fn sum(parts: &[Self]) -> Option<Self> {
        let done = |part: &&Self| part.stage as f64 / part.stage_count as f64;
        let behind = parts.iter().min_by(|a, b| done(a).total_cmp(&done(b)))?;
        // Of equals the last is taken, which is the one that is furthest behind.
        let worst = parts.iter().chain([behind]).max_by_key(|part| part.status.severity())?;
        Some(Self {
            stage: behind.stage,
            stage_count: behind.stage_count,
            percent: behind.percent,
            windows: add_up(parts.iter().flat_map(|part| &part.windows)),
            overall: add_up(parts.iter().flat_map(|part| &part.overall)),
            probability: parts.iter().map(|part| part.probability).sum::<f64>()
                / parts.len() as f64,
            status: worst.status.clone(),
            setbacks: parts.iter().map(|part| part.setbacks).max()?,
            comparison: worst.comparison,
            sticky: behind.sticky,
            watch_after_end: behind.watch_after_end,
        })
    }
}

fn add_up<'a>(windows: impl Iterator<Item = &'a WindowSnapshot>) -> Vec<WindowSnapshot> {
    let mut by_length = BTreeMap::new();
    for window in windows {
        let add = |sum: &mut WindowSnapshot| {
            sum.cap.limit = sum.cap.limit.saturating_add(window.cap.limit);
            sum.sent = sum.sent.saturating_add(window.sent);
            sum.remaining = sum.remaining.saturating_add(window.remaining);
            sum.ends_in = sum.ends_in.min(window.ends_in);
        };
        by_length.entry(window.cap.window).and_modify(add).or_insert(*window);
    }
    by_length.into_values().collect()
}
