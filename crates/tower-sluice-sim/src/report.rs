//! The figures of one or more runs of a scenario, and how they compare with its targets.

use std::{fmt::Write, time::Duration};

use serde::{Serialize, Serializer};

use crate::{
    classes::ClassFigures,
    measure::{Measure, Stretch, ratio},
    reference::References,
    rollout::Rollout,
    run::Recording,
    scenario::{Algorithm, Scenario, Target},
    table::table,
};

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub scenario: String,
    pub algorithm: Option<Algorithm>,
    #[serde(serialize_with = "as_map")]
    figures: Vec<(Measure, Option<f64>)>,
    /// The fixed limit that it was compared with, for the first seed.
    #[serde(skip_serializing_if = "Option::is_none")]
    expert_limit: Option<usize>,
    pub targets: Vec<Verdict>,
    /// The run was stopped by a flood of refusals, and the figures are for the time until then.
    pub stopped_early: bool,
    /// Of the first seed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    classes: Vec<ClassFigures>,
    /// For a warm-up, of the first seed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warmup: Option<Preview>,
    /// In place of `warmup`, if the plan has a stage with a share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    #[serde(skip)]
    pub target: Target,
    pub goal: String,
    pub value: Option<f64>,
    pub met: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Preview {
    /// From 1. `None` if the plan had not ended when the run did.
    pub finishing_day: Option<u64>,
    pub stages: Vec<StageRow>,
}

/// A stage, by the windows of its longest cap.
#[derive(Clone, Debug, Serialize)]
pub struct StageRow {
    pub stage: usize,
    pub first_day: u64,
    pub windows: usize,
    pub window_seconds: f64,
    pub cap: u64,
    pub best_sent: f64,
    pub total_sent: f64,
}

fn as_map<S: Serializer>(
    figures: &[(Measure, Option<f64>)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(figures.iter().map(|(measure, value)| (measure, value)))
}

impl Verdict {
    fn new(target: Target, value: Option<f64>) -> Self {
        let Target { measure, from, to, at_least, at_most } = target;
        let mut goal = measure.word().to_owned();
        if !from.0.is_zero() {
            let _ = write!(goal, " from {}", humantime::format_duration(from.0));
        }
        if let Some(to) = to {
            let _ = write!(goal, " to {}", humantime::format_duration(to.0));
        }
        for (sign, bound) in [(">=", at_least), ("<=", at_most)] {
            goal.extend(bound.map(|bound| format!(" {sign} {}", measure.format(bound.0))));
        }
        let is_within = |value| {
            at_least.is_none_or(|it| value >= it.0) && at_most.is_none_or(|it| value <= it.0)
        };
        Self { target, goal, value, met: value.is_some_and(is_within) }
    }

    pub fn cells(&self) -> Vec<String> {
        vec![
            self.goal.clone(),
            cell(self.target.measure, self.value),
            if self.met { "met" } else { "MISSED" }.into(),
        ]
    }
}

pub fn cell(measure: Measure, value: Option<f64>) -> String {
    value.map_or("-".into(), |value| measure.format(value))
}

impl Report {
    pub fn new(scenario: &Scenario, recording: &Recording, references: &References) -> Self {
        use Measure::*;

        let end = scenario.duration.0;
        let whole = Stretch::new(scenario, recording, Duration::ZERO, end);
        let (traffic, has_backend) = (&scenario.traffic, scenario.backend.is_some());
        let groups: [(bool, &[Measure]); 7] = [
            (has_backend, &[Goodput, Latency, Refused, Rejected]),
            (has_backend && traffic.is_open_loop(), &[Wait, Time, P99]),
            (references.unlimited.is_some(), &[TimeVsUnlimited, P99VsUnlimited]),
            (references.expert.is_some(), &[GoodputVsExpert, LatencyVsExpert]),
            (has_backend && traffic.clients.0 > 1, &[Fairness]),
            (scenario.warmup.is_some(), &[Fill, Gap, Overshoot, Dedicated]),
            (recording.rollout.is_some(), &[PeakShare, Finished, RolledBack]),
        ];
        let measures =
            groups.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, measures)| measures);
        let figure = |measure: Measure, from, to| {
            let of =
                |recording, measure| Stretch::new(scenario, recording, from, to).measure(measure);
            match measure.comparison() {
                Some((base, other)) => {
                    ratio(of(recording, base)?, of(references.get(other)?, base)?)
                }
                None => of(recording, measure),
            }
        };
        let verdict = |&target: &Target| {
            let to = target.to.map_or(end, |to| to.0);
            Verdict::new(target, figure(target.measure, target.from.0, to))
        };
        Self {
            scenario: scenario.name.clone(),
            algorithm: scenario.limit.map(|limit| limit.algorithm),
            figures: measures
                .map(|&measure| (measure, figure(measure, Duration::ZERO, end)))
                .collect(),
            expert_limit: references.expert.as_ref().map(|&(limit, _)| limit),
            stopped_early: recording.samples.last().is_some_and(|last| last.at < end),
            targets: scenario.targets.iter().map(verdict).collect(),
            classes: ClassFigures::all(scenario, recording),
            warmup: (scenario.warmup.is_some() && recording.rollout.is_none())
                .then(|| Preview::new(whole, recording)),
            rollout: recording.rollout.clone(),
        }
    }

    /// Combines the reports of several seeds, of which there is at least one.
    pub fn combine(reports: &[Self]) -> Self {
        let mut combined = reports[0].clone();
        let all = |measure: Measure, read: &dyn Fn(&Self) -> Option<f64>| {
            measure.combine(reports.iter().map(read).collect::<Option<_>>()?)
        };
        for (index, (measure, value)) in combined.figures.iter_mut().enumerate() {
            *value = all(*measure, &|report| report.figures[index].1);
        }
        for (index, verdict) in combined.targets.iter_mut().enumerate() {
            *verdict = Verdict::new(
                verdict.target,
                all(verdict.target.measure, &|report| report.targets[index].value),
            );
        }
        combined
    }

    pub fn figure(&self, measure: Measure) -> Option<f64> {
        self.figures.iter().find(|(it, _)| *it == measure)?.1
    }

    /// Over the stretch of the first target that has this measure.
    pub fn judged(&self, measure: Measure) -> Option<f64> {
        self.targets.iter().find(|it| it.target.measure == measure)?.value
    }

    pub fn to_text(&self) -> String {
        let figures = self
            .figures
            .iter()
            .map(|&(measure, value)| vec![measure.word().into(), cell(measure, value)]);
        let mut parts =
            vec![table(&[&self.scenario, self.algorithm.map_or("", Algorithm::word)], figures)];
        parts.extend(self.expert_limit.map(|it| format!("The expert's limit is {it}.\n")));
        parts.extend(self.stopped_early.then(|| "Stopped early, by a flood of refusals.\n".into()));
        if !self.classes.is_empty() {
            parts.push(table(&ClassFigures::HEADER, self.classes.iter().map(ClassFigures::cells)));
        }
        parts.extend(self.warmup.as_ref().map(Preview::to_text));
        parts.extend(self.rollout.as_ref().map(Rollout::to_text));
        if !self.targets.is_empty() {
            parts.push(table(&["target", "measured", ""], self.targets.iter().map(Verdict::cells)));
        }
        parts.join("\n")
    }
}

impl Preview {
    fn new(whole: Stretch<'_>, recording: &Recording) -> Self {
        let windows: Vec<_> = whole.longest_windows().collect();
        let stages = windows.chunk_by(|a, b| a.stage == b.stage).map(|windows| StageRow {
            stage: windows[0].stage,
            first_day: windows[0].start.as_secs() / 86_400 + 1,
            windows: windows.len(),
            window_seconds: windows[0].length.as_secs_f64(),
            cap: windows[0].cap,
            best_sent: windows.iter().map(|it| whole.sent_in(it)).fold(0.0, f64::max),
            total_sent: windows.iter().map(|it| whole.sent_in(it)).sum(),
        });
        let finishing_day = recording.finished_at.map(|at| at.as_secs().div_ceil(86_400).max(1));
        Self { finishing_day, stages: stages.collect() }
    }

    fn to_text(&self) -> String {
        let rows = self.stages.iter().map(|row| {
            let window = humantime::format_duration(Duration::from_secs_f64(row.window_seconds));
            let cap = format!("{} per {window}", row.cap);
            [
                &row.stage as &dyn ToString,
                &row.first_day,
                &row.windows,
                &cap,
                &row.best_sent,
                &row.total_sent,
            ]
            .map(ToString::to_string)
            .into()
        });
        let ending = match self.finishing_day {
            Some(day) => format!("The plan finishes at the end of day {day}."),
            None => "The plan has not finished by the end of the run.".into(),
        };
        format!(
            "{}\n{ending}\n",
            table(&["stage", "first day", "windows", "cap", "best window", "total sent"], rows)
        )
    }
}
