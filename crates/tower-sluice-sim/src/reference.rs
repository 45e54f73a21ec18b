//! The runs that a scenario is compared with: no limit, and an expert's fixed one.

use std::{cell::Cell, collections::HashMap, time::Duration};

use anyhow::Result;

use crate::{
    backend::Conditions,
    measure::Reference,
    run::{Recording, run},
    scenario::{
        Algorithm, Limit, Scenario, Traffic,
        values::{Count, Span},
    },
};

/// The expert stops where this much more concurrency gives less than this much more goodput.
const STEP: f64 = 1.1;
const WORTHWHILE_GAIN: f64 = 1.03;

/// The search for the expert runs a steady backend for only this many requests, or this many RTTs
/// if that is longer.
const TRIAL_REQUESTS: f64 = 60_000.0;
const TRIAL_RTTS: f64 = 300.0;

/// Only those that were asked for.
#[derive(Debug, Default)]
pub struct References {
    pub unlimited: Option<Recording>,
    pub expert: Option<(usize, Recording)>,
}

impl References {
    /// Runs those that the targets need, and with `compare` the one that suits the traffic.
    pub fn run(scenario: &Scenario, seed: u64, compare: bool) -> Result<Self> {
        let suited =
            if scenario.traffic.is_open_loop() { Reference::Unlimited } else { Reference::Expert };
        let is_needed = |reference| {
            let mut measures = scenario.targets.iter().filter_map(|it| it.measure.comparison());
            scenario.backend.is_some()
                && (compare && reference == suited || measures.any(|(_, it)| it == reference))
        };
        let unlimited = || run(&Scenario { limit: None, ..scenario.clone() }, seed);
        let expert = || {
            let limit = expert_limit(scenario, seed)?;
            anyhow::Ok((limit, run(&with_fixed_limit(scenario, limit), seed)?))
        };
        Ok(Self {
            unlimited: is_needed(Reference::Unlimited).then(unlimited).transpose()?,
            expert: is_needed(Reference::Expert).then(expert).transpose()?,
        })
    }

    pub fn get(&self, reference: Reference) -> Option<&Recording> {
        match reference {
            Reference::Unlimited => self.unlimited.as_ref(),
            Reference::Expert => self.expert.as_ref().map(|(_, recording)| recording),
        }
    }
}

/// The expert has one limit for all clients together.
fn with_fixed_limit(scenario: &Scenario, limit: usize) -> Scenario {
    let callers = Count(scenario.traffic.callers.0 * scenario.traffic.clients.0);
    Scenario {
        limit: Some(Limit {
            algorithm: Algorithm::Fixed,
            max: Some(Count(limit)),
            ..Limit::default()
        }),
        traffic: Traffic { clients: Count(1), callers, ..scenario.traffic.clone() },
        ..scenario.clone()
    }
}

/// The lowest limit past which more concurrency isn't worthwhile, to within a step.
fn expert_limit(scenario: &Scenario, seed: u64) -> Result<usize> {
    let Some(backend) = &scenario.backend else { return Ok(1) };
    let whole = scenario.duration.0;
    let rate = Conditions::total_capacity(backend, Duration::ZERO, whole) / whole.as_secs_f64();
    let rtt = Conditions::at(backend, Duration::ZERO).unloaded_rtt(backend);
    let mut trial = Scenario { targets: Vec::new(), ..scenario.clone() };
    if backend.changes.is_empty() && backend.autoscale.is_none() {
        let enough = (TRIAL_REQUESTS / rate).max(TRIAL_RTTS * rtt);
        trial.duration = Span(Duration::from_secs_f64(enough.min(whole.as_secs_f64())));
    }

    let mut known = HashMap::new();
    let has_flooded = Cell::new(false);
    let mut goodput = |limit: usize| -> Result<f64> {
        if let Some(&goodput) = known.get(&limit) {
            return Ok(goodput);
        }
        let recording = run(&with_fixed_limit(&trial, limit), seed)?;
        let last = recording.samples.last().expect("a run has samples");
        has_flooded.set(last.at < trial.duration.0);
        let goodput = last.backend.successes[0] as f64 / last.at.as_secs_f64();
        Ok(*known.entry(limit).or_insert(goodput))
    };
    let mut is_worthwhile = |from: usize, to: usize| -> Result<bool> {
        // Small limits can't move by a tenth, so the gain is scaled to the step that they take.
        let steps = (to as f64 / from as f64).ln() / STEP.ln();
        Ok(goodput(to)? >= WORTHWHILE_GAIN.powf(steps) * goodput(from)?)
    };

    let most = scenario.limit.and_then(|it| it.max).map_or(Limit::DEFAULT_MAX, |it| it.0);
    let most = (most * scenario.traffic.clients.0).min(1_000_000);
    let above = |limit: usize| ((limit as f64 * STEP).round() as usize).max(limit + 1).min(most);
    let below = |limit: usize| ((limit as f64 / STEP).round() as usize).min(limit - 1);
    // By Little's law, this many in flight fill a backend that doesn't slow down.
    let full_batch = backend.batching.map(|_| backend.workers.0 * backend.replicas.0);
    let start = full_batch.unwrap_or((rate * rtt).round() as usize).clamp(1, most);
    let mut limit = start;
    while limit < most && is_worthwhile(limit, above(limit))? {
        // If even a flood of refusals pays, as for cache hits, so does any larger one. Each trial
        // of one takes seconds.
        limit = if has_flooded.get() { most } else { above(limit) };
    }
    while (2..=start).contains(&limit) && !is_worthwhile(below(limit), limit)? {
        limit = below(limit);
    }
    Ok(limit)
}
