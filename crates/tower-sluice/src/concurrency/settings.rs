//! An adaptive limit's settings, and the defaults that follow from them.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    Algorithm, Auto,
    control::Bounds,
    server::{self, ServerAlgorithm},
};
use crate::{
    InvalidSetting, admission::QueueLimits, clock::wall_origin, error::require, sync::Mutex,
};

pub(super) type MakeAlgorithm = Arc<dyn Fn() -> Box<dyn Algorithm> + Send + Sync>;

/// What the user has set.
#[derive(Clone)]
pub(crate) struct Given {
    algorithm: MakeAlgorithm,
    /// The algorithm's `Debug` text, if a config chose it. Applying the same again restarts nothing.
    configured: Option<String>,
    pub(crate) initial: Option<usize>,
    pub(crate) min: Option<usize>,
    pub(crate) max: Option<usize>,
    pub(crate) queue: Option<QueueLimits>,
    pub(super) is_server: bool,
    pub(super) wall_time: Option<SystemTime>,
}

/// With the defaults filled in.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) given: Given,
    pub(super) wall_origin: Duration,
    pub(super) initial: usize,
    pub(super) bounds: Bounds,
    /// Whether the bounds are one key's own.
    pub(super) is_override: bool,
    /// Whether the algorithm starts at its maximum, as `Fixed` does, and so has been told its limit.
    pub(super) is_fixed: bool,
}

fn copies_of(algorithm: impl Algorithm + Clone) -> MakeAlgorithm {
    let prototype = Mutex::new(algorithm);
    Arc::new(move || Box::new(prototype.lock().clone()))
}

impl Default for Given {
    fn default() -> Self {
        Self {
            algorithm: copies_of(Auto::default()),
            configured: Some(format!("{:?}", Auto::default())),
            initial: None,
            min: None,
            max: None,
            queue: None,
            is_server: false,
            wall_time: None,
        }
    }
}

impl Given {
    pub(super) fn set_algorithm(&mut self, algorithm: impl Algorithm + Clone) {
        (self.algorithm, self.configured) = (copies_of(algorithm), None);
    }

    #[cfg(feature = "serde")]
    pub(crate) fn configure_algorithm(
        &mut self,
        algorithm: impl Algorithm + Clone + std::fmt::Debug,
    ) {
        let text = Some(format!("{algorithm:?}"));
        if text != self.configured {
            (self.algorithm, self.configured) = (copies_of(algorithm), text);
        }
    }

    pub(super) fn check(self) -> Result<Settings, InvalidSetting> {
        let Self { initial, min, max, .. } = self;
        let prototype = (self.algorithm)();
        prototype.validate()?;
        let (own_initial, own_max) =
            (prototype.default_initial_limit(), prototype.default_max_limit());
        let is_fixed = own_initial >= own_max;
        let (usual_initial, usual) = match self.is_server && !is_fixed {
            true => (server::INITIAL_LIMIT, server::BOUNDS),
            false => (own_initial, Bounds { min: 1, max: own_max }),
        };
        let max = max.unwrap_or(usual.max);
        let min = min.unwrap_or(usual.min.min(max).min(initial.unwrap_or(max)).max(1));
        let bounds = Bounds::new(min, max)?;
        if let Some(initial) = initial {
            let range = format_args!("from the minimum, {min}, to the maximum, {max}");
            require((min..=max).contains(&initial), "initial_concurrency", initial, range)?;
        }
        let (wall_origin, initial) =
            (wall_origin(self.wall_time)?, initial.unwrap_or(usual_initial));
        Ok(Settings { given: self, wall_origin, initial, bounds, is_override: false, is_fixed })
    }
}

impl Settings {
    pub(super) fn new_algorithm(&self) -> Box<dyn Algorithm> {
        let algorithm = (self.given.algorithm)();
        if self.given.is_server && !self.is_fixed {
            Box::new(ServerAlgorithm::new(algorithm))
        } else {
            algorithm
        }
    }

    pub(super) fn has_algorithm_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.given.algorithm, &other.given.algorithm)
    }

    pub(super) fn set_bounds(&mut self, bounds: Bounds) {
        let Self { given, .. } = self;
        (self.bounds, given.min, given.max) = (bounds, Some(bounds.min), Some(bounds.max));
        given.initial = given.initial.map(|initial| initial.clamp(bounds.min, bounds.max));
    }

    /// Works out the defaults again, after a change to what is given.
    #[cfg(feature = "serde")]
    pub(crate) fn refresh(&mut self) -> Result<(), InvalidSetting> {
        *self = Self { wall_origin: self.wall_origin, ..self.given.clone().check()? };
        Ok(())
    }
}
