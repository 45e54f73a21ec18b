//! Reading a scenario, and the checks that span several keys.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::de::{DeTable, DeValue};

use super::{Pattern, Priority, Scenario, builtin};
use crate::{backend::Conditions, stack};

/// A run with more requests than this is refused. That many take a few minutes.
pub const MAX_REQUESTS: u64 = 200_000_000;
const MAX_CLIENTS: usize = 1_000;
const MAX_CLASSES: usize = 1_000;
const MAX_REPLICAS: usize = 1_000;
/// The most callers, and so the most requests that wait or are in flight at once.
pub const MAX_CALLERS: usize = 2_000_000;

/// A key, and what is wrong with it.
type Fault = (String, String);

impl Scenario {
    /// Reads a file, or else the built-in scenario of that name.
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let text = match path
            .to_str()
            .and_then(|name| builtin::text(name).ok())
            .filter(|_| !path.exists())
        {
            Some(text) => text.into(),
            None => read_text(path, 1).with_context(|| {
                format!(
                    "can't read {}; `sluice-sim list` shows the built-in scenarios",
                    path.display()
                )
            })?,
        };
        let scenario = Self::parse(&name, &text);
        let mut scenario = scenario.with_context(|| format!("in {}", path.display()))?;
        if let Some(trace) = &mut scenario.traffic.trace {
            trace.load(path.parent().unwrap_or(path))?;
        }
        Ok(scenario)
    }

    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let scenario = Self { name: name.into(), ..toml::from_str(text)? };
        match scenario.check() {
            Ok(()) => Ok(scenario),
            Err((key, problem)) => Err(anyhow!("line {}: `{key}` {problem}", line_of(text, &key))),
        }
    }

    fn check(&self) -> Result<(), Fault> {
        let need = |holds: bool, key: &str, problem: &str| {
            if holds { Ok(()) } else { Err((key.into(), problem.into())) }
        };
        let (traffic, end) = (&self.traffic, self.duration.0);
        let is_saturating = traffic.pattern == Pattern::Saturating;
        let has_rate = matches!(traffic.pattern, Pattern::Poisson | Pattern::Bursts);
        need(
            self.backend.is_some() || self.warmup.is_some(),
            "backend",
            "is missing; only a warm-up can do without",
        )?;
        need(
            !has_rate || traffic.rate.is_some(),
            "traffic.pattern",
            "needs a `rate`, such as \"100/s\"",
        )?;
        need(
            has_rate || traffic.rate.is_none(),
            "traffic.rate",
            "needs the pattern poisson or bursts",
        )?;
        need(
            !is_saturating || self.warmup.is_none(),
            "warmup",
            "needs the traffic pattern poisson or bursts",
        )?;
        let has_bursts = traffic.pattern == Pattern::Bursts;
        need(
            has_bursts == traffic.bursts.is_some(),
            "traffic.bursts",
            "must be set for the pattern bursts, and only then",
        )?;
        let fits =
            traffic.bursts.is_none_or(|it| it.at.unwrap_or_default().0 + it.length.0 <= it.every.0);
        need(fits, "traffic.bursts", "must have `at` + `length` no longer than `every`")?;
        need(
            (traffic.pattern == Pattern::Trace) == traffic.trace.is_some(),
            "traffic.trace",
            "must be set for the pattern trace, and only then",
        )?;
        need(
            traffic
                .surges
                .is_none_or(|it| traffic.pattern == Pattern::Poisson && it.length <= it.every),
            "traffic.surges",
            "needs the pattern poisson, and a `length` no longer than `every`",
        )?;
        need(
            traffic.fan_out.is_none() || !is_saturating,
            "traffic.fan_out",
            "needs the pattern poisson, bursts or trace",
        )?;
        need(traffic.classes.len() <= MAX_CLASSES, "traffic.classes", "may have at most 1,000")?;
        need(
            traffic.classes.is_empty() || (!is_saturating && self.backend.is_some()),
            "traffic.classes",
            "needs a [backend], and the pattern poisson, bursts or trace",
        )?;
        let has_queue = self.limit.is_some_and(|it| it.queue.is_some())
            || self.bucket.as_ref().is_some_and(stack::queues);
        for (index, class) in traffic.classes.iter().enumerate() {
            let key = format!("traffic.classes.{index}");
            need(
                class.weight.is_none() || class.tenant.is_some(),
                &key,
                "needs a `tenant` for its `weight`",
            )?;
            need(
                has_queue || (class.tenant.is_none() && class.priority == Priority::Normal),
                &key,
                "has a `tenant` or a `priority`, which needs a [limit] or a [bucket] with a queue",
            )?;
        }
        for (table, backend) in [("backend", &self.backend), ("shared", &self.shared)] {
            let Some(backend) = backend else { continue };
            let key = |key: &str| format!("{table}.{key}");
            need(backend.replicas.0 <= MAX_REPLICAS, &key("replicas"), "must be from 1 to 1,000")?;
            need(
                backend.cache.is_none_or(|it| it.hits.0 < 1.0),
                &key("cache"),
                "must have `hits` below 100%",
            )?;
            need(
                backend.pauses.is_none_or(|it| it.length < it.every),
                &key("pauses"),
                "must have a `length` shorter than `every`",
            )?;
            need(
                backend
                    .rate_limit
                    .is_none_or(|it| it.burst.is_some() != it.window.is_some() && it.size() >= 1.0),
                &key("rate_limit"),
                "needs either a `burst`, or a `window` that allows at least one request",
            )?;
        }
        need(traffic.clients.0 <= MAX_CLIENTS, "traffic.clients", "must be from 1 to 1,000")?;
        let callers = traffic.clients.0 * traffic.callers.0 * usize::from(is_saturating)
            + traffic.greedy_neighbour.0;
        need(
            callers <= MAX_CALLERS,
            "traffic.callers",
            "must be at most 2,000,000, over all clients",
        )?;
        need(self.shared.is_none() || self.warmup.is_some(), "shared", "needs a [warmup]")?;
        need(
            self.shared.as_ref().is_none_or(|it| it.autoscale.is_none()),
            "shared.autoscale",
            "is only for the [backend]",
        )?;
        need(self.store.is_none() || self.warmup.is_some(), "store", "needs a [warmup]")?;
        need(
            self.store.is_some() || self.warmup.is_none() || traffic.clients.0 == 1,
            "traffic.clients",
            "needs a [store] to share a warm-up",
        )?;
        for (index, target) in self.targets.iter().enumerate() {
            let (key, to) = (format!("targets.{index}"), target.to.map_or(end, |to| to.0));
            need(
                target.at_least.is_some() || target.at_most.is_some(),
                &key,
                "needs `at_least` or `at_most`",
            )?;
            need(
                target.from.0 < to && to <= end,
                &key,
                "must have `from` before `to`, within the duration",
            )?;
        }
        stack::check(self).map_err(|(table, error)| {
            (format!("{table}.{}", error.setting()), format!("is not allowed: {error}"))
        })?;
        let events = self.estimated_events();
        let problem =
            format!("makes about {events:.1e} requests; a run may have at most {MAX_REQUESTS}");
        need(events <= MAX_REQUESTS as f64, "duration", &problem)
    }

    fn estimated_events(&self) -> f64 {
        let (traffic, seconds) = (&self.traffic, self.duration.0.as_secs_f64());
        let per = |span: Duration| seconds / span.as_secs_f64();
        let requests = match &self.backend {
            _ if traffic.is_open_loop() => traffic.expected_requests(self.duration.0),
            Some(backend) => {
                let served = Conditions::total_capacity(backend, Duration::ZERO, self.duration.0);
                let bucket = self.bucket.as_ref().and_then(|bucket| bucket.rate);
                served.min(bucket.map_or(f64::MAX, |it| {
                    it.quota() as f64 * per(it.period()) * traffic.clients.0 as f64
                }))
            }
            None => 0.0,
        };
        // Bursts, restarts and warm-up windows each cost about as much as so many requests.
        let periods = [
            traffic.bursts.map(|it| it.every),
            traffic.surges.map(|it| it.every),
            traffic.fan_out.map(|it| it.every),
        ];
        let bursts =
            periods.iter().flatten().map(|it| per(it.0)).sum::<f64>() * traffic.clients.0 as f64;
        let steps = self
            .backend
            .iter()
            .chain(&self.shared)
            .map(|it| {
                it.batching.map_or(0.0, |batching| per(batching.step.0) * it.replicas.0 as f64)
                    + it.autoscale.map_or(0.0, |autoscale| 100.0 * per(autoscale.after.0))
            })
            .sum::<f64>();
        let restarts =
            self.store.iter().flat_map(|it| [it.restart_every, it.crash_every]).flatten();
        let stages = self.warmup.iter().flat_map(|it| &it.plan).flat_map(|plan| plan.stages());
        let windows =
            stages.flat_map(|stage| stage.caps()).map(|cap| per(cap.window)).fold(0.0, f64::max);
        requests + bursts + steps + 100.0 * (windows + restarts.map(|it| per(it.0)).sum::<f64>())
    }
}

pub(super) fn read_text(path: &Path, max_mib: u64) -> Result<String> {
    ensure!(path.metadata()?.len() <= max_mib << 20, "it may be at most {max_mib} MiB");
    let bytes = std::fs::read(path)?;
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = bytes[..] {
        bail!("it is UTF-16; save it as UTF-8");
    }
    String::from_utf8(bytes).context("save it as UTF-8")
}

/// The line of the dotted `key`, or of as much of it as the file has.
fn line_of(text: &str, key: &str) -> usize {
    let Ok(document) = DeTable::parse(text) else { return 1 };
    let root = DeValue::Table(document.into_inner());
    let (mut value, mut offset) = (&root, 0);
    for part in key.split('.') {
        let next = part.parse::<usize>().map_or_else(|_| value.get(part), |index| value.get(index));
        // The limit's keys are the library's, shortened: `max` for `max_concurrency_limit`.
        let next = next.or_else(|| value.get(part.split_once('_')?.0));
        let Some(next) = next else { break };
        (value, offset) = (next.get_ref(), next.span().start);
    }
    text[..offset].matches('\n').count() + 1
}
