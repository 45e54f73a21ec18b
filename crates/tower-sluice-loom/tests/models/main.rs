//! Interleavings of a few threads, through the public API. A lost wake-up shows as a deadlock.
//!
//! `LOOM_MAX_PREEMPTIONS` widens the search.

extern crate tower_sluice_loom as tower_sluice;

mod bucket;
mod keys;
mod limit;
#[path = "../../../tower-sluice/tests/behaviour/one_record.rs"]
mod one_record;
mod quota;
mod stack;
mod support;
