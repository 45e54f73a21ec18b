//! The fleet's metrics and logs. They are made per call to Redis, never per request.

use metrics::{Unit, counter, describe_counter, describe_gauge, gauge};

const CALLS: &str = "sluice_redis_calls_total";
const BUCKET_UP: &str = "sluice_redis_bucket_up";

pub(crate) fn called(succeeded: bool) {
    describe_counter!(CALLS, Unit::Count, "Scripts run on Redis, by result");
    counter!(CALLS, "result" => if succeeded { "ok" } else { "error" }).increment(1);
}

/// `was_up` is what the bucket's last lease said, over all keys.
pub(crate) fn bucket_leased(name: &str, error: Option<&str>, was_up: bool, has_fallback: bool) {
    describe_gauge!(BUCKET_UP, Unit::Count, "1 while a fleet's bucket gets its leases, else 0");
    gauge!(BUCKET_UP, "name" => name.to_owned()).set(u8::from(error.is_none()));
    match (error, was_up) {
        (Some(error), true) => {
            tracing::error!(name, error, has_fallback, "the fleet's bucket can't get leases")
        }
        (None, false) => tracing::info!(name, "the fleet's bucket gets leases again"),
        _ => {}
    }
}

pub(crate) fn rates_adopted(name: &str, revision: u64, rates: &str) {
    tracing::info!(name, revision, rates, "the fleet's bucket has newer rates");
}
