//! Leases, with no runtime and no store.
