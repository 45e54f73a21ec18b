//! What a handle shows.

use std::time::Duration;

use super::{Cap, Plan, progress::Progress};

/// The state of a warm-up at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The current stage, from 0. It equals `stage_count` once the plan has ended.
    pub stage: usize,
    /// The number of stages in the plan.
    pub stage_count: usize,
    /// The caps in force, shortest window first.
    pub windows: Vec<WindowSnapshot>,
    /// The probability that the next request goes to the dedicated backend.
    pub probability: f64,
    /// What the plan is waiting for.
    pub status: Status,
}

/// One cap, in its current window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// Why a warm-up is not at its next stage.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// It stepped back for being idle, and waits for traffic.
    Idle,
    /// Its progress has not yet been read from the store. All traffic goes to shared.
    Loading,
    /// The store fails with this message. Once the quota in hand is spent, traffic goes to shared.
    StoreFailing(String),
    /// It was shut down through a handle. All traffic goes to shared.
    ShutDown,
}

impl Status {
    pub(super) fn of(progress: &Progress, plan: &Plan) -> Self {
        if progress.paused {
            Self::Paused
        } else if progress.rest.is_some() {
            Self::Unhealthy
        } else if progress.stage >= plan.stages().len() {
            Self::Finished
        } else if progress.dormant {
            Self::Idle
        } else if progress.met || plan.advance == super::Advance::Calendar {
            let at = progress.next_stage_at(plan).unwrap_or(Duration::MAX);
            Self::AdvancesIn(at.saturating_sub(progress.now))
        } else {
            Self::NeedsVolume
        }
    }
}

pub(super) fn windows(progress: &Progress, unspent: u64) -> impl Iterator<Item = WindowSnapshot> {
    progress.windows.iter().map(move |window| WindowSnapshot {
        cap: window.cap,
        sent: window.used.saturating_sub(unspent),
        remaining: window.cap.limit.saturating_sub(window.counted().saturating_sub(unspent)),
        ends_in: window.end().saturating_sub(progress.now),
    })
}
