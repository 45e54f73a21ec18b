//! What a layer knows of tenants and priorities: the weights, and the metrics by class.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        OnceLock, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::Unit;

use super::telemetry::MetricNames;
use crate::{
    class::{Class, Priority, TenantId, Weight},
    error::{InvalidSetting, RejectReason},
    key_text::with_key,
    request::Inspect,
    telemetry::{Counter, Gauge, Histogram, Identity},
};

/// So many tenants get a label of their own, as a recorder never forgets a series.
const MAX_LABELLED_TENANTS: usize = 1_000;

/// The label of all other requests.
const OTHER_TENANTS: &str = "(other)";

#[derive(Clone, Debug, Default)]
pub(crate) struct ClassSettings {
    pub(crate) weights: BTreeMap<String, f64>,
    pub(crate) label_tenants: bool,
}

pub(crate) struct Classes {
    names: MetricNames,
    weights: RwLock<HashMap<TenantId, (Weight, f64)>>,
    /// Saves most layers the lock.
    has_weights: AtomicBool,
    /// `None` unless tenants are labels.
    by_tenant: Option<RwLock<HashMap<TenantId, Series>>>,
    unlabelled: Series,
    identity: Identity,
    depths: [OnceLock<Gauge>; Priority::ALL.len()],
}

/// The metrics of one tenant, or of all. Those of a priority are registered when it is first seen.
struct Series {
    identity: Identity,
    by_priority: [OnceLock<Metrics>; Priority::ALL.len()],
}

struct Metrics {
    released: Counter,
    wait: Histogram,
    rejected: [Counter; RejectReason::ALL.len()],
}

impl Series {
    fn new(identity: Identity) -> Self {
        Self { identity, by_priority: Default::default() }
    }

    fn get(&self, priority: Priority, names: &MetricNames) -> &Metrics {
        self.by_priority[priority as usize].get_or_init(|| {
            let identity = self.identity.with("sluice_priority", priority.as_str());
            let help = "Time that sent requests waited, by class";
            Metrics {
                released: identity.counter(names.class_released, "Requests sent, by class"),
                wait: identity.histogram(names.class_wait, Unit::Seconds, help),
                rejected: RejectReason::ALL.map(|reason| {
                    let identity = identity.with("reason", reason.as_str());
                    identity.counter(names.class_rejected, "Requests refused, by class and reason")
                }),
            }
        })
    }
}

impl Classes {
    pub(super) fn new(
        settings: &ClassSettings,
        identity: &Identity,
        names: MetricNames,
    ) -> Result<Self, InvalidSetting> {
        let unlabelled = match settings.label_tenants {
            true => identity.with("sluice_tenant", OTHER_TENANTS),
            false => identity.clone(),
        };
        let classes = Self {
            names,
            weights: RwLock::default(),
            has_weights: AtomicBool::new(false),
            by_tenant: settings.label_tenants.then(RwLock::default),
            unlabelled: Series::new(unlabelled),
            identity: identity.clone(),
            depths: Default::default(),
        };
        classes.set_weights(settings).map(|()| classes)
    }

    pub(super) fn set_weights(&self, settings: &ClassSettings) -> Result<(), InvalidSetting> {
        let mut weights = settings.weights.iter();
        weights.try_for_each(|(tenant, &weight)| with_key(tenant, |it| self.set_weight(it, weight)))
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.identity
    }

    #[cfg(feature = "serde")]
    pub(super) fn labels_tenants(&self) -> bool {
        self.by_tenant.is_some()
    }

    pub(crate) fn set_weight(&self, tenant: &str, value: f64) -> Result<(), InvalidSetting> {
        let (id, weight) = (TenantId::of(tenant), Weight::new(tenant, value)?);
        let mut weights = self.weights.write().unwrap_or_else(PoisonError::into_inner);
        if weight == Weight::ONE {
            weights.remove(&id);
        } else {
            weights.insert(id, (weight, value));
        }
        self.has_weights.store(!weights.is_empty(), Relaxed);
        Ok(())
    }

    pub(crate) fn weight(&self, tenant: &str) -> f64 {
        self.weight_of(TenantId::of(tenant)).1
    }

    /// The class of `request`, as far as `inspect` reads that.
    #[inline]
    pub(crate) fn of_request<Req>(&self, inspect: &Inspect<Req>, request: &Req) -> Class {
        let named = inspect.with_tenant(request, |tenant| self.of_tenant(tenant));
        Class { priority: inspect.priority(request), ..named.unwrap_or(Class::NONE) }
    }

    pub(crate) fn of_tenant(&self, tenant: &str) -> Class {
        let id = TenantId::of(tenant);
        if let Some(labelled) = &self.by_tenant {
            let needs_label = |labelled: &HashMap<_, _>| {
                labelled.len() < MAX_LABELLED_TENANTS && !labelled.contains_key(&id)
            };
            if needs_label(&labelled.read().unwrap_or_else(PoisonError::into_inner)) {
                let mut labelled = labelled.write().unwrap_or_else(PoisonError::into_inner);
                if needs_label(&labelled) {
                    labelled.insert(id, Series::new(self.identity.with("sluice_tenant", tenant)));
                }
            }
        }
        Class { tenant: Some(id), weight: self.weight_of(id).0, ..Class::NONE }
    }

    pub(super) fn released(&self, class: Class, waited: Duration) {
        self.record(class, |metrics| {
            metrics.released.increment(1);
            metrics.wait.record(waited);
        });
    }

    pub(super) fn rejected(&self, class: Class, reason: RejectReason) {
        self.record(class, |metrics| metrics.rejected[reason as usize].increment(1));
    }

    /// Gauges move by differences, so that the limiters of many keys add up in one series.
    pub(super) fn depth_changed(&self, priority: Priority, by: f64) {
        let register = || {
            let identity = self.identity.with("sluice_priority", priority.as_str());
            identity.gauge(self.names.class_depth, Unit::Count, "Requests waiting, by priority")
        };
        self.depths[priority as usize].get_or_init(register).increment(by);
    }

    fn weight_of(&self, id: TenantId) -> (Weight, f64) {
        let look_up =
            || self.weights.read().unwrap_or_else(PoisonError::into_inner).get(&id).copied();
        self.has_weights.load(Relaxed).then(look_up).flatten().unwrap_or((Weight::ONE, 1.0))
    }

    fn record(&self, class: Class, record: impl FnOnce(&Metrics)) {
        let labelled =
            self.by_tenant.as_ref().map(|it| it.read().unwrap_or_else(PoisonError::into_inner));
        let own = class.tenant.and_then(|id| labelled.as_ref()?.get(&id));
        record(own.unwrap_or(&self.unlabelled).get(class.priority(), &self.names));
    }
}
