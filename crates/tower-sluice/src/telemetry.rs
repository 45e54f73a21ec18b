//! What the layers' telemetry has in common: labels, and registering described metrics.

#[cfg(not(feature = "metrics-024"))]
pub(crate) use metrics::{Counter, Gauge, Histogram};
use metrics::{Key, Label, Level, Metadata, Unit, with_recorder};

#[cfg(feature = "metrics-024")]
pub(crate) use self::both_versions::{Counter, Gauge, Histogram};
use crate::error::{InvalidSetting, require};

const METADATA: Metadata<'static> = Metadata::new("tower_sluice", Level::INFO, None);

/// The labels that the layers set themselves.
const RESERVED_LABELS: [&str; 5] = ["name", "key", "reason", "backend", "window"];
/// For those that later releases add.
const RESERVED_PREFIX: &str = "sluice_";

/// A layer's name and its user's labels.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(crate) name: String,
    labels: Vec<Label>,
}

impl Default for Identity {
    fn default() -> Self {
        Self { name: "default".into(), labels: Vec::new() }
    }
}

impl Identity {
    pub(crate) fn set_label(&mut self, key: String, value: String) {
        self.labels.retain(|label| label.key() != key);
        self.labels.push(Label::new(key, value));
    }

    #[cfg(feature = "serde")]
    pub(crate) fn sorted_labels(&self) -> std::collections::BTreeMap<&str, &str> {
        self.labels.iter().map(|label| (label.key(), label.value())).collect()
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.labels.iter().find(|label| label.key() == key).map(Label::value)
    }

    pub(crate) fn with(&self, key: &str, value: impl Into<String>) -> Self {
        let mut identity = self.clone();
        identity.set_label(key.into(), value.into());
        identity
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidSetting> {
        require(!self.name.is_empty(), "name", &self.name, "at least one character long")?;
        self.labels.iter().map(Label::key).try_for_each(|key| {
            let is_reserved = RESERVED_LABELS.contains(&key) || key.starts_with(RESERVED_PREFIX);
            let allowed =
                format_args!("a name other than {RESERVED_LABELS:?} and {RESERVED_PREFIX}*");
            require(!key.is_empty() && !is_reserved, "label", key, allowed)
        })
    }

    pub(crate) fn counter(&self, name: &'static str, help: &'static str) -> Counter {
        let key = self.key(name);
        let counter = with_recorder(|recorder| {
            recorder.describe_counter(name.into(), Some(Unit::Count), help.into());
            recorder.register_counter(&key, &METADATA)
        });
        #[cfg(feature = "metrics-024")]
        let counter = Counter::register(counter, &key, Unit::Count, help);
        counter
    }

    pub(crate) fn gauge(&self, name: &'static str, unit: Unit, help: &'static str) -> Gauge {
        let key = self.key(name);
        let gauge = with_recorder(|recorder| {
            recorder.describe_gauge(name.into(), Some(unit), help.into());
            recorder.register_gauge(&key, &METADATA)
        });
        #[cfg(feature = "metrics-024")]
        let gauge = Gauge::register(gauge, &key, unit, help);
        gauge
    }

    pub(crate) fn histogram(
        &self,
        name: &'static str,
        unit: Unit,
        help: &'static str,
    ) -> Histogram {
        let key = self.key(name);
        let histogram = with_recorder(|recorder| {
            recorder.describe_histogram(name.into(), Some(unit), help.into());
            recorder.register_histogram(&key, &METADATA)
        });
        #[cfg(feature = "metrics-024")]
        let histogram = Histogram::register(histogram, &key, unit, help);
        histogram
    }

    fn key(&self, metric: &'static str) -> Key {
        let mut labels = vec![Label::new("name", self.name.clone())];
        labels.extend_from_slice(&self.labels);
        Key::from_parts(metric, labels)
    }
}

/// The builder methods that fill in `self.settings.identity`.
macro_rules! identity_methods {
    () => {
        /// Names the layer in logs, and in the `name` label of its metrics. Default: `default`.
        pub fn name(mut self, name: impl Into<String>) -> Self {
            self.settings.identity.name = name.into();
            self
        }

        /// Adds a label to all of the layer's metrics.
        pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
            self.settings.identity.set_label(key.into(), value.into());
            self
        }
    };
}
pub(crate) use identity_methods;

/// Handles that report to the recorders of both `metrics` 0.25 and 0.24.
///
/// Each version has its own global recorder, and neither tells whether one is installed. So every
/// metric is registered with both, and a missing recorder costs one branch per update.
#[cfg(feature = "metrics-024")]
mod both_versions {
    use metrics::{IntoF64, Key, Unit};
    use metrics_024 as old;

    const METADATA: old::Metadata<'static> =
        old::Metadata::new("tower_sluice", old::Level::INFO, None);

    fn old_key(key: &Key) -> old::Key {
        let labels =
            key.labels().map(|it| old::Label::new(it.key().to_owned(), it.value().to_owned()));
        old::Key::from_parts(key.name().to_owned(), labels.collect::<Vec<_>>())
    }

    macro_rules! handle {
        ($kind:ident, $describe:ident, $register:ident) => {
            pub(crate) struct $kind {
                new: metrics::$kind,
                old: old::$kind,
            }

            impl $kind {
                /// Registers with 0.24 the metric that `new` is the handle of in 0.25.
                pub(super) fn register(
                    new: metrics::$kind,
                    key: &Key,
                    unit: Unit,
                    help: &'static str,
                ) -> Self {
                    let (key, unit) = (old_key(key), old::Unit::from_string(unit.as_str()));
                    let old = old::with_recorder(|recorder| {
                        recorder.$describe(key.name().to_owned().into(), unit, help.into());
                        recorder.$register(&key, &METADATA)
                    });
                    Self { new, old }
                }
            }
        };
    }

    handle!(Counter, describe_counter, register_counter);
    handle!(Gauge, describe_gauge, register_gauge);
    handle!(Histogram, describe_histogram, register_histogram);

    impl Counter {
        #[inline]
        pub(crate) fn increment(&self, value: u64) {
            self.new.increment(value);
            self.old.increment(value);
        }
    }

    impl Gauge {
        #[inline]
        pub(crate) fn increment(&self, value: impl IntoF64) {
            let value = value.into_f64();
            self.new.increment(value);
            self.old.increment(value);
        }

        #[inline]
        pub(crate) fn decrement(&self, value: impl IntoF64) {
            let value = value.into_f64();
            self.new.decrement(value);
            self.old.decrement(value);
        }

        #[inline]
        pub(crate) fn set(&self, value: impl IntoF64) {
            let value = value.into_f64();
            self.new.set(value);
            self.old.set(value);
        }
    }

    impl Histogram {
        #[inline]
        pub(crate) fn record(&self, value: impl IntoF64) {
            let value = value.into_f64();
            self.new.record(value);
            self.old.record(value);
        }
    }
}
