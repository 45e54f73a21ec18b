//! The router's metrics and logs.

use std::{
    sync::{Once, OnceLock},
    time::Duration,
};

use metrics::{Counter, Gauge, Unit};

use super::{Backend, Plan, progress::Progress, stage::DAY, store::StoreError, window::whole};
use crate::{BoxError, classify::MisuseWarning, telemetry::Identity};

/// A stage has stalled when it has had this many more days of traffic than its minimum length.
const STALL_DAYS: u64 = 3;

struct Counters {
    shared: Counter,
    dedicated: Counter,
    store_errors: Counter,
}

pub(super) struct Telemetry {
    pub(super) identity: Identity,
    pub(super) misuse: MisuseWarning,
    label_keys: bool,
    /// Registered at the first request, so that a recorder may be installed after `build()`.
    counters: OnceLock<Counters>,
    out_of_keys: Once,
}

impl Telemetry {
    pub(super) fn new(identity: Identity, label_keys: bool) -> Self {
        let misuse = MisuseWarning::default();
        Self { identity, misuse, label_keys, counters: OnceLock::new(), out_of_keys: Once::new() }
    }

    /// Marks the first request. Returns whether this is it.
    #[inline]
    pub(super) fn start(&self) -> bool {
        self.counters.get().is_none() && self.register()
    }

    #[cold]
    fn register(&self) -> bool {
        let mut is_first = false;
        self.counters.get_or_init(|| {
            is_first = true;
            let requests = |backend: Backend| {
                let identity = self.identity.with("backend", backend.as_str());
                identity.counter("warmup_requests_total", "Requests sent, by backend")
            };
            Counters {
                shared: requests(Backend::Shared),
                dedicated: requests(Backend::Dedicated),
                store_errors: self
                    .identity
                    .counter("warmup_store_errors_total", "Failed exchanges with the store"),
            }
        });
        is_first
    }

    #[inline]
    pub(super) fn routed(&self, backend: Backend) {
        match (self.counters.get(), backend) {
            (Some(counters), Backend::Shared) => counters.shared.increment(1),
            (Some(counters), Backend::Dedicated) => counters.dedicated.increment(1),
            (None, _) => {}
        }
    }

    pub(super) fn dedicated_broke(&self, error: &BoxError) {
        let name = self.name();
        tracing::warn!(name, %error, "the dedicated backend's poll_ready failed; traffic goes to shared");
    }

    pub(super) fn dedicated_mended(&self) {
        tracing::info!(name = self.name(), "the dedicated backend is ready again");
    }

    pub(super) fn out_of_keys(&self, max_keys: usize) {
        self.out_of_keys.call_once(|| {
            tracing::warn!(
                name = self.name(),
                max_keys,
                "no room for more keys; new ones go to shared"
            );
        });
    }

    /// `is_news` is set for the first failure after a success, over all keys.
    pub(super) fn store_failed(&self, error: &StoreError, is_news: bool) {
        if let Some(counters) = self.counters.get() {
            counters.store_errors.increment(1);
        }
        if is_news {
            tracing::error!(name = self.name(), %error, "the warm-up store fails; traffic goes to shared");
        }
    }

    pub(super) fn store_recovered(&self) {
        tracing::info!(name = self.name(), "the warm-up store works again");
    }

    pub(super) fn store_lost_progress(&self) {
        tracing::warn!(
            name = self.name(),
            "the store lost a warm-up's progress; restored it, with its current windows spent"
        );
    }

    fn name(&self) -> &str {
        &self.identity.name
    }
}

struct WindowGauges {
    length: Duration,
    cap: Gauge,
    sent: Gauge,
}

struct Gauges {
    stage: Gauge,
    probability: Gauge,
    unhealthy: Gauge,
    windows: Vec<WindowGauges>,
}

#[derive(Clone, Copy, PartialEq)]
struct Milestones {
    stage: usize,
    paused: bool,
    unhealthy: bool,
    stalled: bool,
}

/// What one track has told its telemetry so far.
#[derive(Default)]
pub(super) struct Reported {
    /// A key has gauges only if it has a label: stages and probabilities don't add up.
    gauges: Option<Box<Gauges>>,
    logged: Option<Milestones>,
}

impl Reported {
    pub(super) fn catch_up(
        &mut self,
        telemetry: &Telemetry,
        key: Option<&str>,
        progress: &Progress,
        plan: &Plan,
    ) {
        let key = match key {
            Some(_) if !telemetry.label_keys => None,
            key => {
                if telemetry.counters.get().is_some() {
                    self.set_gauges(telemetry, key, progress);
                }
                key
            }
        };
        self.log(telemetry.name(), key, progress, plan);
    }

    #[inline]
    pub(super) fn sent(&self, progress: &Progress, unspent: u64) {
        for (gauges, window) in self.gauges.iter().flat_map(|it| &it.windows).zip(&progress.windows)
        {
            gauges.sent.set(window.used.saturating_sub(unspent) as f64);
        }
    }

    pub(super) fn probability(&self, probability: f64) {
        if let Some(gauges) = &self.gauges {
            gauges.probability.set(probability);
        }
    }

    fn set_gauges(&mut self, telemetry: &Telemetry, key: Option<&str>, progress: &Progress) {
        let identity = || {
            key.map_or_else(
                || telemetry.identity.clone(),
                |key| telemetry.identity.with("key", key),
            )
        };
        let gauges = self.gauges.get_or_insert_with(|| {
            let id = identity();
            Box::new(Gauges {
                stage: id.gauge("warmup_stage", Unit::Count, "The current stage, from 0"),
                probability: id.gauge(
                    "warmup_probability",
                    Unit::Count,
                    "The coin's bias, from 0 to 1",
                ),
                unhealthy: id.gauge(
                    "warmup_unhealthy",
                    Unit::Count,
                    "1 while the dedicated backend is rested or probed",
                ),
                windows: Vec::new(),
            })
        });
        let lengths = || progress.windows.iter().map(|window| window.cap.window);
        if !gauges.windows.iter().map(|it| it.length).eq(lengths()) {
            for old in &gauges.windows {
                old.cap.set(0);
                old.sent.set(0);
            }
            let register = |length: Duration| {
                let id = identity().with("window", format!("{length:?}"));
                let cap = id.gauge("warmup_cap", Unit::Count, "The cap of the current window");
                let sent = id.gauge("warmup_sent", Unit::Count, "Units sent in the current window");
                WindowGauges { length, cap, sent }
            };
            gauges.windows = lengths().map(register).collect();
        }
        gauges.stage.set(progress.stage as f64);
        gauges.unhealthy.set(u8::from(progress.rest.is_some()));
        for (gauges, window) in gauges.windows.iter().zip(&progress.windows) {
            gauges.cap.set(window.cap.limit as f64);
        }
    }

    fn log(&mut self, name: &str, key: Option<&str>, progress: &Progress, plan: &Plan) {
        let stage = progress.stage;
        let stalled = plan.min_length(stage).is_some_and(|length| {
            let length = length.max(progress.windows.last().map_or(DAY, |it| it.cap.window));
            u64::from(progress.active_days) >= STALL_DAYS + whole(length, DAY).0.max(1)
        });
        let now = Milestones {
            stage,
            paused: progress.paused,
            unhealthy: progress.rest.is_some(),
            stalled,
        };
        let quiet = Milestones { stage, paused: false, unhealthy: false, stalled: false };
        let before = self.logged.replace(now).unwrap_or(quiet);

        if stage < before.stage {
            tracing::warn!(name, key, from = before.stage, stage, "the warm-up stepped back");
        } else if stage > before.stage {
            let finished = stage >= plan.stages().len();
            tracing::info!(name, key, stage, finished, "the warm-up advanced");
        }
        if now.paused != before.paused {
            tracing::info!(
                name,
                key,
                stage,
                paused = now.paused,
                "the warm-up was paused or resumed"
            );
        }
        match (before.unhealthy, now.unhealthy) {
            (false, true) => {
                tracing::warn!(name, key, stage, "the dedicated backend is unhealthy, and rests")
            }
            (true, false) => {
                tracing::info!(name, key, stage, "the dedicated backend has recovered")
            }
            _ => {}
        }
        if stalled && !before.stalled {
            let status = super::Status::of(progress, plan);
            tracing::warn!(
                name,
                key,
                stage,
                ?status,
                "the stage has stalled for three days of traffic"
            );
        }
    }
}
