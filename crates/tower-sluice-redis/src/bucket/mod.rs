//! One rate for many processes.
//!
//! Redis keeps a timeline for the bucket: just the time from which it is free. A process leases
//! the next span of it, and releases its waiters evenly over that span. It tells Redis how long they
//! will wait, and gets no slot that would come too late for them.

mod common;
mod member;
mod schedule;
mod state;
mod terms;
mod waiters;
mod wallet;

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use tower_sluice::{
    InvalidSetting,
    leaky_bucket::{
        Rate,
        source::{Feature, Schedule, Setup, SlotSource},
    },
};

use self::{
    common::{Common, Settings},
    schedule::FleetSchedule,
    terms::Terms,
};
use crate::Fleet;

/// Shares a bucket's rates between processes. From [`Fleet::bucket`].
///
/// Each process keeps its own queue, in order, and the busy ones take turns. If requests have keys,
/// each key has one rate in the whole fleet.
#[derive(Debug)]
#[must_use]
pub struct FleetBucket {
    settings: Settings,
    common: OnceLock<Arc<Common>>,
}

impl FleetBucket {
    pub(crate) fn new(fleet: Fleet, name: String) -> Self {
        Self {
            settings: Settings { fleet, name, revision: 0, fallback: None },
            common: OnceLock::new(),
        }
    }

    /// Numbers this version of the rates. Default: 0.
    ///
    /// The highest revision wins, and other processes adopt its rates. Different rates under one
    /// revision are an error, and the process that comes second acts as if Redis were down. A
    /// change through the bucket's handle takes the next revision.
    pub fn revision(mut self, revision: u64) -> Self {
        self.settings.revision = revision;
        self
    }

    /// The rate of this process alone while Redis is down or slow, such as the fleet's rate over
    /// the number of processes. Default: none, so requests are refused, or wait in back-pressure.
    pub fn fallback(mut self, quota: u64, period: Duration) -> Self {
        self.settings.fallback = Some(Rate::new(quota, period));
        self
    }
}

/// A clone is for another layer, and shares only the settings.
impl Clone for FleetBucket {
    fn clone(&self) -> Self {
        Self { settings: self.settings.clone(), common: OnceLock::new() }
    }
}

impl SlotSource for FleetBucket {
    fn open(&self, setup: Setup<'_>) -> Box<dyn Schedule> {
        let common = self.common.get_or_init(|| {
            let terms = Terms::new(self.settings.revision, setup.rates);
            Arc::new(Common {
                settings: self.settings.clone(),
                given: Mutex::new(terms.rates.clone()),
                terms: Mutex::new(terms),
                is_unannounced: false.into(),
                is_up: true.into(),
                probers: Mutex::default(),
            })
        });
        Box::new(FleetSchedule::new(common.clone(), setup))
    }

    fn validate(&self) -> Result<(), InvalidSetting> {
        self.settings.fallback.map_or(Ok(()), Rate::validate)
    }

    fn supports(&self, feature: Feature) -> bool {
        matches!(feature, Feature::Burst | Feature::RatesPerKey)
    }
}
