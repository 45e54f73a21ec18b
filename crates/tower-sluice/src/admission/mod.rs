//! Admission: who may send a request now, who waits, and who is refused. Both limiters run on it.
//!
//! ```text
//! backpressure, dispatch   acquire   chain     tower in both modes; permits; stacks
//!                  \          |       /
//!                          waiter              one request's way through a limiter
//!               keys  ->  limiter  ->  timer   a limiter for each key; the lock; the timers
//!                          queue               pure: admit, wait or reject, and whom to wake
//!                    policy   discipline       pure: when one may leave; who is next
//! ```
//!
//! A *turn* is the right to send one request now. A request's *route* is whatever it has to pass
//! after this limiter: an inner service, or the later limits of a stack.
//!
//! # A waiter's states
//!
//! | From | To | When |
//! |---|---|---|
//! | | `Queued` | it joins |
//! | `Queued`, `Returned` | `Offered` | the policy has room for it, and it is woken |
//! | `Offered` | admitted | it polls, and its route is ready |
//! | `Offered` | `Returned` | the policy no longer has room, as after a cut or a pause |
//! | `Offered` | `Returned` | its route isn't ready, and a more urgent waiter is next |
//! | `Offered` | `Blocked` | its route isn't ready, and waiters with other routes could go |
//! | `Blocked` | `Returned` | its route is ready |
//! | `Queued`, `Returned` | `Following` | its turn comes while another with its route is blocked |
//! | `Following` | `Returned` | the one before it has gone |
//! | any | `Lapsed` | it was woken, and has not polled for a grace; if it does, it joins again |
//! | any | `Expired` | its deadline or `max_wait` has passed |
//! | `Queued`, `Following` | `Displaced` | a newcomer takes its place |
//!
//! # Invariants
//!
//! Whenever a limiter's lock is free, these hold. Debug builds check them.
//!
//! 1. Each waiter is in the list of its state, and the totals are the sums over those lists.
//! 2. A route has one leader exactly while it has a list of followers.
//! 3. Each waiter with no turn has its expiry tracked.
//! 4. The timers are wanted for a time in the future, and never for an empty queue.
//! 5. A waiter is charged only while it has a turn, when it takes it with its route ready. That is
//!    why a stall releases no clump, and why a refused or cancelled request costs nothing.
//!
//! # Lock order
//!
//! 1. A layer's overflow, then its key table's rotation, then one of the table's shards.
//! 2. A limiter. Only a stack holds several, in the order that `chain` gives. A new key's is
//!    also locked under that of its overflow, before anyone else can reach it.
//! 3. A layer's latest settings, its subscribers, or its tenants' weights or metrics.
//!
//! Tasks are woken, their wakers dropped and timers set only after the locks are released.

mod acquire;
mod backpressure;
mod builder;
mod chain;
mod classes;
mod discipline;
mod dispatch;
mod keys;
mod limiter;
mod list;
mod mode;
mod observe;
mod overrides;
mod policy;
mod queue;
#[cfg(feature = "serde")]
mod rebuild;
mod rules;
mod service;
mod settings;
mod telemetry;
mod timer;
mod waiter;

#[cfg(feature = "serde")]
pub(crate) use self::overrides::OverrideTable;
pub(crate) use self::{
    acquire::{Acquiring, Wanted},
    backpressure::unreserve,
    builder::{BuilderSettings, handle_methods, limiter_methods, queue_methods},
    chain::{Chain, Destination, InnerFailed, MAX_STAGES, Stage, Terms},
    classes::Classes,
    dispatch::Dispatch,
    keys::Limiters,
    limiter::{Limiter, LimiterRef, Time},
    observe::Forecast,
    policy::{ClockUse, Kind, Policy},
    rules::{MaxCost, QueueLimits, Request, Route, Rules},
    service::ServiceState,
    settings::{Limit, Setup},
    telemetry::{LayerMetrics, MetricNames, Telemetry, metric_names},
    waiter::{Failure, Pass},
};
pub use self::{
    mode::{Backpressure, Mode, Queue},
    observe::Observation,
    policy::{Demand, NextSlot},
};
