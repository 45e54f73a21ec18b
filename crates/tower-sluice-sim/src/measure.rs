//! Figures from a recording.

use std::time::Duration;

use crate::{
    backend::{BACKLOG_IN_BURSTS, Conditions},
    rollout::Window,
    run::{Recording, Sample},
    scenario::{Scenario, values::words},
    traffic::Ending,
};

words!(Measure {
    Goodput = "goodput",
    Latency = "latency",
    Refused = "refused",
    Rejected = "rejected",
    Wait = "wait",
    Time = "time",
    P99 = "p99",
    TimeVsUnlimited = "time_vs_unlimited",
    P99VsUnlimited = "p99_vs_unlimited",
    GoodputVsExpert = "goodput_vs_expert",
    LatencyVsExpert = "latency_vs_expert",
    Served = "served",
    Sent = "sent",
    Drain = "drain",
    Fairness = "fairness",
    Ramp = "ramp",
    LowestLimit = "lowest_limit",
    Drift = "drift",
    Fill = "fill",
    Gap = "gap",
    Overshoot = "overshoot",
    Dedicated = "dedicated",
    BusiestMinute = "busiest_minute",
    Stages = "stages",
    PeakShare = "peak_share",
    Finished = "finished",
    RolledBack = "rolled_back",
});

/// Another run of the same scenario, to compare with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    Unlimited,
    Expert,
}

impl Measure {
    /// For a ratio between two runs: what is measured in both, and the other run.
    pub fn comparison(self) -> Option<(Self, Reference)> {
        match self {
            Self::TimeVsUnlimited => Some((Self::Time, Reference::Unlimited)),
            Self::P99VsUnlimited => Some((Self::P99, Reference::Unlimited)),
            Self::GoodputVsExpert => Some((Self::Served, Reference::Expert)),
            Self::LatencyVsExpert => Some((Self::Latency, Reference::Expert)),
            _ => None,
        }
    }

    pub fn format(self, value: f64) -> String {
        match self {
            Self::Latency
            | Self::TimeVsUnlimited
            | Self::P99VsUnlimited
            | Self::LatencyVsExpert
            | Self::Drain => format!("x{value:.2}"),
            Self::Time | Self::P99 => format!("{:.2?}", Duration::from_secs_f64(value)),
            Self::Served | Self::Sent => format!("{value:.2}/s"),
            Self::Fairness => format!("{value:.3}"),
            Self::Ramp => format!("{value:.0} RTTs"),
            Self::LowestLimit | Self::Overshoot | Self::Stages => {
                format!("{}", (value * 100.0).round() / 100.0)
            }
            _ => format!("{:.1}%", 100.0 * value),
        }
    }

    /// One figure for several seeds.
    pub fn combine(self, mut values: Vec<f64>) -> Option<f64> {
        values.sort_by(f64::total_cmp);
        match self {
            Self::Overshoot | Self::PeakShare => values.last().copied(),
            Self::BusiestMinute => values.get(values.len() / 2).copied(),
            _ => ratio(values.iter().sum(), values.len() as f64),
        }
    }
}

pub fn ratio(numerator: f64, denominator: f64) -> Option<f64> {
    (denominator > 0.0).then(|| numerator / denominator)
}

/// A part of a run.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    scenario: &'a Scenario,
    recording: &'a Recording,
    samples: &'a [Sample],
}

impl<'a> Stretch<'a> {
    /// From the first sample at or after `from`, to the last at or before `to`.
    pub fn new(
        scenario: &'a Scenario,
        recording: &'a Recording,
        from: Duration,
        to: Duration,
    ) -> Self {
        let all = &recording.samples;
        let first = all.partition_point(|it| it.at < from).min(all.len() - 1);
        let end = all.partition_point(|it| it.at <= to).max(first + 1);
        Self { scenario, recording, samples: &all[first..end] }
    }

    /// `None` where the measure has no meaning, like latency with no successes, or needs two runs.
    pub fn measure(self, measure: Measure) -> Option<f64> {
        let (first, last) = (self.samples.first()?, self.samples.last()?);
        let change = |read: fn(&Sample) -> f64| read(last) - read(first);
        let backend = self.recording.backend.as_ref();
        let seconds = (last.at - first.at).as_secs_f64();
        let rollout = self.recording.rollout.as_ref();
        let has_come =
            |second: Option<u64>| f64::from(second.is_some_and(|it| it <= last.at.as_secs()));
        match measure {
            Measure::Goodput => ratio(
                self.successes().sum(),
                Conditions::total_capacity(backend?, first.at, last.at),
            ),
            Measure::Latency => {
                ratio(change(|it| it.backend.rtt), change(|it| it.backend.unloaded_rtt))
            }
            Measure::Refused => ratio(
                change(|it| it.backend.refused as f64),
                change(|it| it.backend.arrived as f64),
            ),
            Measure::Rejected => {
                ratio(change(|it| it.rejected as f64), change(|it| it.offered as f64))
            }
            Measure::Wait => {
                ratio(change(|it| it.backend.waited), change(|it| it.backend.unloaded_rtt))
            }
            Measure::Time => measure.combine(self.whole_times().collect()),
            Measure::P99 => {
                let mut times: Vec<_> = self.whole_times().collect();
                let rank = times.len().checked_sub(1)? * 99 / 100;
                Some(*times.select_nth_unstable_by(rank, f64::total_cmp).1)
            }
            Measure::TimeVsUnlimited
            | Measure::P99VsUnlimited
            | Measure::GoodputVsExpert
            | Measure::LatencyVsExpert => None,
            Measure::Served => ratio(self.successes().sum(), seconds),
            Measure::Sent => ratio(change(|it| it.backend.arrived as f64), seconds),
            Measure::Drain => {
                let limit = backend?.rate_limit?;
                let ideal = (BACKLOG_IN_BURSTS - 1.0) * limit.size() / limit.rate.0
                    + Conditions::at(backend?, Duration::ZERO).unloaded_rtt(backend?);
                Some(last.backend.drained_at?.as_secs_f64() / ideal)
            }
            Measure::Fairness => {
                let traffic = &self.scenario.traffic;
                let all_joined = traffic.join_every.0 * (traffic.clients.0 as u32 - 1);
                let shared = self.part(first.at.max(all_joined), last.at);
                let squares: f64 = shared.successes().map(|it| it * it).sum();
                ratio(shared.successes().sum::<f64>().powi(2), traffic.clients.0 as f64 * squares)
            }
            Measure::Ramp => {
                let rtt = Conditions::at(backend?, Duration::ZERO).unloaded_rtt(backend?);
                Some(last.backend.busy_at?.as_secs_f64() / rtt)
            }
            Measure::LowestLimit => self.samples.iter().map(|it| it.limit as f64).reduce(f64::min),
            Measure::Drift => {
                let sixth = (last.at - first.at) / 6;
                let (early, late) =
                    (self.part(first.at, first.at + sixth), self.part(last.at - sixth, last.at));
                let drift =
                    |measure| Some((late.measure(measure)? / early.measure(measure)? - 1.0).abs());
                Some(drift(Measure::Goodput)?.max(drift(Measure::Latency)?))
            }
            Measure::Fill => {
                let windows = || self.longest_windows();
                ratio(
                    windows().map(|it| self.sent_in(it)).sum(),
                    windows().map(|it| it.cap as f64).sum(),
                )
            }
            Measure::Gap => {
                Measure::Gap.combine(self.longest_windows().map(|it| self.gap(it)).collect())
            }
            Measure::Overshoot => {
                let windows = self
                    .recording
                    .windows
                    .iter()
                    .filter(|it| (first.at..last.at).contains(&it.start));
                windows.map(|it| (self.sent_in(it) - it.cap as f64).max(0.0)).reduce(f64::max)
            }
            Measure::Dedicated => {
                self.scenario.warmup.as_ref()?;
                ratio(self.sends(first.at, last.at).len() as f64, change(|it| it.offered as f64))
            }
            Measure::BusiestMinute => {
                measure.combine(self.longest_windows().map(|it| self.busiest_minute(it)).collect())
            }
            Measure::Stages => self.scenario.warmup.as_ref().map(|_| change(|it| it.stage as f64)),
            Measure::PeakShare => rollout?.peak_share(),
            Measure::Finished => Some(has_come(rollout?.finished_at_second)),
            Measure::RolledBack => Some(has_come(rollout?.rolled_back_at_second)),
        }
    }

    /// The units that reached the dedicated backend in `window`.
    pub fn sent_in(self, window: &Window) -> f64 {
        self.sends(window.start, window.start + window.length).len() as f64 * self.cost()
    }

    /// The whole windows of each stage's longest cap.
    pub fn longest_windows(self) -> impl Iterator<Item = &'a Window> {
        let (from, to) = (self.samples[0].at, self.samples[self.samples.len() - 1].at);
        self.recording.windows.chunk_by(|a, b| a.stage == b.stage).flat_map(move |stage| {
            let longest = stage.iter().map(|it| it.length).max();
            stage.iter().filter(move |it| {
                Some(it.length) == longest && it.start >= from && it.start + it.length <= to
            })
        })
    }

    fn part(self, from: Duration, to: Duration) -> Self {
        Self::new(self.scenario, self.recording, from, to)
    }

    fn successes(self) -> impl Iterator<Item = f64> {
        let (first, last) =
            (&self.samples[0].backend, &self.samples[self.samples.len() - 1].backend);
        last.successes.iter().zip(&first.successes).map(|(after, before)| (after - before) as f64)
    }

    /// Of the calls that were made in this stretch and didn't fail, in seconds. One that is open
    /// when the run ends counts with its time so far.
    fn whole_times(self) -> impl Iterator<Item = f64> {
        let Recording { calls, samples, .. } = self.recording;
        let [from, to, end] = [self.samples.first(), self.samples.last(), samples.last()]
            .map(|it| it.map_or(0.0, |it| it.at.as_secs_f32()));
        let [first, last] = [from, to].map(|time| calls.partition_point(|it| it.made_at < time));
        calls[first..last].iter().filter_map(move |call| match call.ending {
            Ending::Served(time) => Some(time.into()),
            Ending::Open => Some((end - call.made_at).into()),
            Ending::Failed => None,
        })
    }

    fn cost(self) -> f64 {
        self.scenario.traffic.cost.0 as f64
    }

    fn sends(self, from: Duration, to: Duration) -> &'a [Duration] {
        let all = &self.recording.dedicated;
        &all[all.partition_point(|&at| at < from)..all.partition_point(|&at| at < to)]
    }

    /// The largest distance of the running total from the straight line, as a share of the cap.
    fn gap(self, window: &Window) -> f64 {
        let (sends, step) = (
            self.sends(window.start, window.start + window.length),
            self.cost() / window.cap as f64,
        );
        let distances = sends.iter().enumerate().map(|(before, &at)| {
            let ahead = before as f64 * step - (at - window.start).div_duration_f64(window.length);
            ahead.abs().max((ahead + step).abs())
        });
        distances.fold((1.0 - sends.len() as f64 * step).abs(), f64::max)
    }

    fn busiest_minute(self, window: &Window) -> f64 {
        let sends = self.sends(window.start, window.start + window.length);
        let counts = sends.iter().enumerate().map(|(index, &at)| {
            sends.partition_point(|&later| later < at + Duration::from_secs(60)) - index
        });
        counts.max().unwrap_or(0) as f64 * self.cost() / window.cap as f64
    }
}
