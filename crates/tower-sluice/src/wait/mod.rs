//! The wait list under both limiters.
//!
//! A [`Gate`] says when requests may leave. A [`Limiter`] puts a line in front of it, and an
//! [`Entrance`] is one service's way in, by back-pressure or by queue.

mod alarm;
mod door;
mod entrance;
mod gate;
mod limiter;
mod limiters;
mod line;
mod list;
mod mode;
mod queue;
mod telemetry;
mod turns;
mod waiter;

pub(crate) use self::{
    door::{Door, MAX_LIMIT},
    entrance::Entrance,
    gate::{Gate, Observer},
    limiter::Limiter,
    limiters::{Limiters, Scope},
    line::{DEFAULT_GRACE, Line, QueueLimits, validate_grace},
    queue::{Dispatch, poll_guarded, poll_holding},
    telemetry::{LineMetricNames, LineMetrics},
};
pub use self::{
    gate::{Demand, NextSlot},
    mode::{Backpressure, Mode, Queue},
};
