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
    leaky_bucket: "docs/leaky-bucket.md",
    warmup: "docs/warmup.md",
}
