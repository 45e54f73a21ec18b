//! A real `redis-server`, and real processes as nodes. These assert counts, never speed.

mod bucket;
mod connection;
mod faults;
mod node;
mod server;
mod warmup;
