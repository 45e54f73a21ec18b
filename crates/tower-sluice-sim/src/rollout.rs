//! A warm-up's windows, and the steps of one whose stages are shares of the traffic.

use std::time::Duration;

use serde::Serialize;
use tower_sluice::warmup::{Snapshot, Status};

use crate::table::table;

/// One window of one of a warm-up's caps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub start: Duration,
    pub length: Duration,
    pub cap: u64,
    pub stage: usize,
}

/// A stretch of time in one stage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Step {
    pub stage: usize,
    pub from_second: u64,
    /// `None` in a stage that has only caps, and after the end.
    pub percent: Option<f64>,
    /// The requests that reached the dedicated backend. Counted when the run is over.
    pub sent: usize,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Rollout {
    pub steps: Vec<Step>,
    pub finished_at_second: Option<u64>,
    pub rolled_back_at_second: Option<u64>,
}

impl Rollout {
    /// Notes a snapshot from the time `now`, and adds its caps to `windows`.
    pub fn note(&mut self, snapshot: &Snapshot, now: Duration, windows: &mut Vec<Window>) {
        let Snapshot { stage, percent, .. } = *snapshot;
        if self.steps.last().is_none_or(|last| last.stage != stage) {
            self.steps.push(Step { stage, from_second: now.as_secs(), percent, sent: 0 });
        }
        if snapshot.status == Status::RolledBack {
            self.rolled_back_at_second.get_or_insert(now.as_secs());
        } else if stage == snapshot.stage_count {
            self.finished_at_second.get_or_insert(now.as_secs());
        }
        // Such a stage can end in the middle of a window, which then has the higher of two caps.
        for it in &snapshot.windows {
            let (length, cap) = (it.cap.window, it.cap.limit);
            let start = (now + it.ends_in).saturating_sub(length);
            match windows.iter_mut().rev().take(64).find(|old| old.length == length) {
                Some(old) if start < old.start + length / 2 => old.cap = old.cap.max(cap),
                _ => windows.push(Window { start, length, cap, stage }),
            }
        }
    }

    /// Fills in what each step sent, from the time of each send.
    pub fn count(&mut self, sends: &[Duration]) {
        let mut later = sends.len();
        for step in self.steps.iter_mut().rev() {
            let first = sends.partition_point(|at| at.as_secs() < step.from_second);
            (step.sent, later) = (later - first, first);
        }
    }

    /// From 0 to 1. A stage with only caps, or the end of the plan, counts as all.
    pub fn peak_share(&self) -> Option<f64> {
        self.steps.iter().map(|step| step.percent.map_or(1.0, |it| it / 100.0)).reduce(f64::max)
    }

    pub fn to_text(&self) -> String {
        let time = |second| humantime::format_duration(Duration::from_secs(second));
        let rows = self.steps.iter().map(|step| {
            let share = step.percent.map_or("-".into(), |percent| format!("{percent}%"));
            vec![
                step.stage.to_string(),
                time(step.from_second).to_string(),
                share,
                step.sent.to_string(),
            ]
        });
        let ending = match (self.rolled_back_at_second, self.finished_at_second) {
            (Some(second), _) => format!("The rollout is rolled back after {}.", time(second)),
            (None, Some(second)) => format!("The plan finishes after {}.", time(second)),
            (None, None) => "The plan has not finished by the end of the run.".into(),
        };
        format!("{}\n{ending}\n", table(&["stage", "from", "share", "requests sent"], rows))
    }
}
