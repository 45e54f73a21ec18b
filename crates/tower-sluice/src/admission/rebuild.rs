//! Applying a whole config to a running layer.

use super::{
    builder::BuilderSettings,
    keys::Limiters,
    settings::{Draft, Limit},
};
use crate::{
    class::Weight,
    error::{InvalidSetting, require_unchanged},
};

impl<L: Limit> Limiters<L> {
    /// Has `change` work on the running settings as if they were a builder's. It takes effect whole,
    /// or on an error not at all. What is fixed at `build()` must stay as it is.
    pub(crate) fn rebuild(
        &self,
        change: impl FnOnce(
            &mut BuilderSettings<L::Settings, L::Override>,
        ) -> Result<(), InvalidSetting>,
    ) -> Result<(), InvalidSetting> {
        let (identity, keys, classes) =
            (self.classes().identity(), self.key_settings, self.classes());
        let mut weights = Default::default();
        self.reconfigure(|draft| {
            let mut new = BuilderSettings::new(draft.settings.clone());
            (new.identity, new.keys, new.options) = (identity.clone(), keys, draft.options);
            new.classes.label_tenants = classes.labels_tenants();
            change(&mut new)?;
            require_unchanged("name", &identity.name, &new.identity.name)?;
            require_unchanged("labels", identity.sorted_labels(), new.identity.sorted_labels())?;
            require_unchanged("max_keys", keys.max_keys, new.keys.max_keys)?;
            require_unchanged("key_idle_timeout", keys.idle_timeout, new.keys.idle_timeout)?;
            require_unchanged("label_keys", keys.label, new.keys.label)?;
            require_unchanged(
                "label_tenants",
                classes.labels_tenants(),
                new.classes.label_tenants,
            )?;
            require_unchanged("grace", draft.options.grace, new.options.grace)?;
            for (tenant, &weight) in &new.classes.weights {
                Weight::new(tenant, weight)?;
            }
            weights = new.classes;
            *draft = Draft { settings: new.own, options: new.options, overrides: new.overrides };
            Ok(())
        })?;
        classes.set_weights(&weights)
    }
}
