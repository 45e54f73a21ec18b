//! Makes the code in the README and the manual into doctests.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )*
    };
}

pages! {
    readme: "README.md",
    adaptive_limit: "docs/adaptive-limit.md",
    clients: "docs/clients.md",
    configuration: "docs/configuration.md",
    fairness: "docs/fairness.md",
    fleet: "docs/fleet.md",
    leaky_bucket: "docs/leaky-bucket.md",
    observing: "docs/observing.md",
    overview: "docs/overview.md",
    permits: "docs/permits.md",
    pools: "docs/pools.md",
    quotas: "docs/quotas.md",
    retries: "docs/retries.md",
    rollouts: "docs/rollouts.md",
    servers: "docs/servers.md",
    stacks: "docs/stacks.md",
    tenants: "docs/tenants.md",
    warmup: "docs/warmup.md",
    warmup_state: "docs/warmup-state.md",
}
