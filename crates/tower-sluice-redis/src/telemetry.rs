//! The fleet's metrics and logs. They are made per call to Redis, never per request.

const CALLS: &str = "sluice_redis_calls_total";
const BUCKET_UP: &str = "sluice_redis_bucket_up";

/// Runs the statements once for each version of the facade, which they know as `$facade`.
macro_rules! with_each_facade {
    (|$facade:ident| $statements:block) => {{
        {
            use metrics as $facade;
            $statements
        }
        #[cfg(feature = "metrics-024")]
        {
            use metrics_024 as $facade;
            $statements
        }
    }};
}

pub(crate) fn called(succeeded: bool) {
    with_each_facade!(|facade| {
        facade::describe_counter!(CALLS, facade::Unit::Count, "Scripts run on Redis, by result");
        facade::counter!(CALLS, "result" => if succeeded { "ok" } else { "error" }).increment(1);
    });
}

/// `was_up` is what the bucket's last lease said, over all keys.
pub(crate) fn bucket_leased(name: &str, error: Option<&str>, was_up: bool, has_fallback: bool) {
    with_each_facade!(|facade| {
        facade::describe_gauge!(
            BUCKET_UP,
            facade::Unit::Count,
            "1 while a fleet's bucket gets its leases, else 0"
        );
        facade::gauge!(BUCKET_UP, "name" => name.to_owned()).set(u8::from(error.is_none()));
    });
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
