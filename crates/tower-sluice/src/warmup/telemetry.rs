//! The router's metrics and logs.

use std::{
    sync::{Once, OnceLock},
    time::Duration,
};

use metrics::Unit;

use super::{
    hook::Backend,
    model::{DAY, Plan, Progress, whole},
    snapshot::Status,
    state::State,
    store::StoreError,
};
use crate::{
    BoxError,
    classify::MisuseWarning,
    telemetry::{Counter, Gauge, Identity},
};

/// A stage has stalled when it has had this many more days of traffic than its minimum length.
const STALL_DAYS: u64 = 3;

const MEMBER_LABEL: &str = "sluice_member";

/// What a warm-up is of.
pub(super) enum Subject {
    /// A dedicated backend, or a whole pool.
    Backend,
    Key(Box<str>),
    /// The cap over all of a backend's keys.
    Overall,
}

impl Subject {
    pub(super) fn key(&self) -> Option<&str> {
        match self {
            Self::Key(key) => Some(key),
            Self::Backend | Self::Overall => None,
        }
    }
}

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

    pub(super) fn for_member(&self, member: &str) -> Self {
        Self::new(self.identity.with(MEMBER_LABEL, member), self.label_keys)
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
        let (name, member) = (self.name(), self.member());
        tracing::warn!(name, member, %error, "the dedicated backend's poll_ready failed; traffic goes to shared");
    }

    pub(super) fn dedicated_mended(&self) {
        tracing::info!(
            name = self.name(),
            member = self.member(),
            "the dedicated backend is ready again"
        );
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

    fn member(&self) -> Option<&str> {
        self.identity.label(MEMBER_LABEL)
    }
}

struct WindowGauges {
    length: Duration,
    cap: Gauge,
    sent: Gauge,
}

struct PlanGauges {
    stage: Gauge,
    probability: Gauge,
    unhealthy: Gauge,
    worse_than_shared: Gauge,
    rolled_back: Gauge,
}

struct Gauges {
    /// The overall cap has none.
    plan: Option<PlanGauges>,
    windows: Vec<WindowGauges>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Milestones {
    stage: usize,
    paused: bool,
    unhealthy: bool,
    doubtful: bool,
    rolled_back: bool,
    stalled: bool,
}

/// What one warm-up has told its telemetry so far.
#[derive(Default)]
pub(super) struct Reported {
    /// A key has gauges only if it has a label: stages and probabilities don't add up.
    gauges: Option<Box<Gauges>>,
    logged: Option<Milestones>,
}

impl Reported {
    pub(super) fn catch_up(&mut self, telemetry: &Telemetry, subject: &Subject, state: &State) {
        let key = subject.key().filter(|_| telemetry.label_keys);
        if telemetry.counters.get().is_some() && key == subject.key() {
            self.set_gauges(telemetry, subject, state);
        }
        if !matches!(subject, Subject::Overall) {
            self.log(telemetry, key, &state.progress, &state.plan);
        }
    }

    #[inline]
    pub(super) fn sent(&self, state: &State) {
        let windows = self.gauges.iter().flat_map(|it| &it.windows).zip(&state.progress.windows);
        for (gauges, window) in windows {
            gauges.sent.set(window.used.saturating_sub(state.unspent()) as f64);
        }
    }

    fn set_gauges(&mut self, telemetry: &Telemetry, subject: &Subject, state: &State) {
        let (progress, is_overall) = (&state.progress, matches!(subject, Subject::Overall));
        let identity = || match subject.key() {
            Some(key) => telemetry.identity.with("key", key),
            None => telemetry.identity.clone(),
        };
        let gauges = self.gauges.get_or_insert_with(|| {
            let plan = (!is_overall).then(|| PlanGauges::new(&identity()));
            Box::new(Gauges { plan, windows: Vec::new() })
        });
        let lengths = || progress.windows.iter().map(|window| window.cap.window);
        if !gauges.windows.iter().map(|it| it.length).eq(lengths()) {
            for old in &gauges.windows {
                old.cap.set(0);
                old.sent.set(0);
            }
            let register = |length| WindowGauges::new(&identity(), length, is_overall);
            gauges.windows = lengths().map(register).collect();
        }
        if let Some(gauges) = &gauges.plan {
            gauges.stage.set(progress.stage as f64);
            gauges.probability.set(state.probability());
            gauges.unhealthy.set(u8::from(progress.rest.is_some()));
            gauges.worse_than_shared.set(u8::from(progress.is_doubtful()));
            gauges.rolled_back.set(u8::from(progress.rolled_back));
        }
        for (gauges, window) in gauges.windows.iter().zip(&progress.windows) {
            gauges.cap.set(window.cap.limit as f64);
        }
        self.sent(state);
    }

    fn log(&mut self, telemetry: &Telemetry, key: Option<&str>, progress: &Progress, plan: &Plan) {
        let stage = progress.stage;
        let stalled = plan.min_length(stage).is_some_and(|length| {
            let length = length.max(progress.windows.last().map_or(DAY, |it| it.cap.window));
            u64::from(progress.active_days) >= STALL_DAYS + whole(length, DAY).0.max(1)
        });
        let now = Milestones {
            stage,
            paused: progress.paused,
            unhealthy: progress.rest.is_some(),
            doubtful: progress.is_doubtful(),
            rolled_back: progress.rolled_back,
            stalled,
        };
        let before =
            self.logged.replace(now).unwrap_or(Milestones { stage, ..Milestones::default() });
        if now == before {
            return;
        }

        let (name, member) = (telemetry.name(), telemetry.member());
        macro_rules! log {
            ($level:ident, $($rest:tt)*) => { tracing::$level!(name, member, key, stage, $($rest)*) };
        }
        if stage < before.stage {
            log!(warn, from = before.stage, "the warm-up stepped back");
        } else if stage > before.stage {
            log!(info, finished = stage >= plan.stages().len(), "the warm-up advanced");
        }
        if now.paused != before.paused {
            log!(info, paused = now.paused, "the warm-up was paused or resumed");
        }
        match (before.unhealthy, now.unhealthy) {
            (false, true) => log!(warn, "the dedicated backend is unhealthy, and rests"),
            (true, false) if !before.rolled_back => {
                log!(info, "the dedicated backend has recovered")
            }
            _ => {}
        }
        if now.doubtful && !before.doubtful {
            log!(info, "the dedicated backend looks worse than shared; the stage is held");
        }
        match (before.rolled_back, now.rolled_back) {
            (false, true) => log!(error, "the rollout was rolled back, until it is restarted"),
            (true, false) => log!(info, "the rollout was restarted"),
            _ => {}
        }
        if stalled && !before.stalled {
            let status = Status::of(progress, plan);
            log!(warn, ?status, "the stage has stalled for three days of traffic");
        }
    }
}

impl PlanGauges {
    fn new(identity: &Identity) -> Self {
        let gauge = |name, help| identity.gauge(name, Unit::Count, help);
        Self {
            stage: gauge("warmup_stage", "The current stage, from 0"),
            probability: gauge("warmup_probability", "The coin's bias, from 0 to 1"),
            unhealthy: gauge(
                "warmup_unhealthy",
                "1 while the dedicated backend is rested or probed",
            ),
            worse_than_shared: gauge(
                "warmup_worse_than_shared",
                "1 while the stage is held because dedicated looks worse than shared",
            ),
            rolled_back: gauge("warmup_rolled_back", "1 from a rollback until the restart"),
        }
    }
}

impl WindowGauges {
    fn new(identity: &Identity, length: Duration, is_overall: bool) -> Self {
        let identity = identity.with("window", format!("{length:?}"));
        let gauge = |name, help| identity.gauge(name, Unit::Count, help);
        let (cap, sent) = if is_overall {
            (
                gauge("warmup_overall_cap", "The cap over all keys"),
                gauge("warmup_overall_sent", "Units that all keys sent in the current window"),
            )
        } else {
            (
                gauge("warmup_cap", "The cap of the current window"),
                gauge("warmup_sent", "Units sent in the current window"),
            )
        };
        Self { length, cap, sent }
    }
}
