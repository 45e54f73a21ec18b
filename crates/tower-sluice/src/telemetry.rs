//! What the layers' telemetry has in common: labels, and registering described metrics.

use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Unit, with_recorder};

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
        with_recorder(|recorder| {
            recorder.describe_counter(name.into(), Some(Unit::Count), help.into());
            recorder.register_counter(&self.key(name), &METADATA)
        })
    }

    pub(crate) fn gauge(&self, name: &'static str, unit: Unit, help: &'static str) -> Gauge {
        with_recorder(|recorder| {
            recorder.describe_gauge(name.into(), Some(unit), help.into());
            recorder.register_gauge(&self.key(name), &METADATA)
        })
    }

    pub(crate) fn histogram(
        &self,
        name: &'static str,
        unit: Unit,
        help: &'static str,
    ) -> Histogram {
        with_recorder(|recorder| {
            recorder.describe_histogram(name.into(), Some(unit), help.into());
            recorder.register_histogram(&self.key(name), &METADATA)
        })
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
