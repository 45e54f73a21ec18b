//! What each class of the traffic got.

use serde::Serialize;

use crate::{
    measure::{Measure, ratio},
    report::cell,
    run::Recording,
    scenario::Scenario,
    traffic::Ending,
};

/// Over the whole run. Times are in seconds, of the calls that were served, with their wait.
#[derive(Clone, Debug, Serialize)]
pub struct ClassFigures {
    name: String,
    /// Calls a second.
    offered: Option<f64>,
    served: Option<f64>,
    /// The share that was refused, by our layers or by the backend, or that timed out.
    failed: Option<f64>,
    median: Option<f64>,
    p99: Option<f64>,
}

impl ClassFigures {
    pub const HEADER: [&str; 6] = ["class", "offered", "served", "failed", "median", "p99"];

    pub fn all(scenario: &Scenario, recording: &Recording) -> Vec<Self> {
        let classes = &scenario.traffic.classes;
        let mut endings = vec![Vec::new(); classes.len()];
        for call in &recording.calls {
            if let Some(endings) = endings.get_mut(usize::from(call.class)) {
                endings.push(call.ending);
            }
        }
        let seconds = recording.samples.last().map_or(0.0, |it| it.at.as_secs_f64());
        classes
            .iter()
            .zip(endings)
            .map(|(it, endings)| Self::new(&it.name, &endings, seconds))
            .collect()
    }

    fn new(name: &str, endings: &[Ending], seconds: f64) -> Self {
        let served = endings.iter().filter_map(|ending| match ending {
            Ending::Served(time) => Some(f64::from(*time)),
            Ending::Open | Ending::Failed => None,
        });
        let mut times: Vec<_> = served.collect();
        times.sort_by(f64::total_cmp);
        let percentile = |percent: usize| times.get(times.len() * percent / 100).copied();
        let failed = endings.iter().filter(|it| matches!(it, Ending::Failed)).count();
        Self {
            name: name.into(),
            offered: ratio(endings.len() as f64, seconds),
            served: ratio(times.len() as f64, seconds),
            failed: ratio(failed as f64, endings.len() as f64),
            median: percentile(50),
            p99: percentile(99),
        }
    }

    pub fn cells(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            cell(Measure::Sent, self.offered),
            cell(Measure::Served, self.served),
            cell(Measure::Rejected, self.failed),
            cell(Measure::Time, self.median),
            cell(Measure::P99, self.p99),
        ]
    }
}
