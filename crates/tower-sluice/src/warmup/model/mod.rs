//! The rules of a warm-up, as pure state machines that are handed the time.
//!
//! A [`Plan`] says what each stage allows. [`Progress`] says where one warm-up stands, and moves by
//! time and by [`Change`]s. [`Steering`] turns that into the probability of the next request.

mod campaigns;
mod change;
mod comparison;
mod controller;
mod health;
mod pid;
mod plan;
mod presets;
mod progress;
mod stage;
mod steering;
mod sticky;
mod window;

#[cfg(feature = "serde")]
pub(crate) use self::{
    campaigns::Campaigns,
    comparison::Evidence,
    health::{Rest, Setbacks, Signals},
    plan::DEFAULT_MIN_SUCCESSES,
    progress::LastUse,
    window::{Lull, SLICES, Slices, Window},
};
pub(crate) use self::{
    change::Change,
    comparison::{Observed, Sampler},
    controller::response_time,
    health::RecentOutcomes,
    progress::Progress,
    stage::DAY,
    steering::Steering,
    sticky::StableHash,
    window::whole,
};
pub use self::{
    controller::Controller,
    health::{Health, Signal},
    pid::{Gains, Pid},
    plan::{Advance, Ending, Plan, Windows},
    stage::{Cap, Stage},
};

/// The settings that are the same for all the warm-ups of a layer, and are not stored.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    pub(crate) controller: Controller,
    pub(crate) health: Health,
}
