//! A real `redis-server`, and real processes as nodes. These assert counts, never speed.

mod bucket;
mod connection;
mod faults;
mod leasing;
#[path = "../../../tower-sluice/tests/behaviour/logs.rs"]
mod logs;
mod node;
mod rollout;
mod server;
mod servers;
mod warmup;
