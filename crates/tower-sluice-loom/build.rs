//! Sets the flag for this crate alone. `--cfg loom` would also change tokio, and rebuild everything.

fn main() {
    println!("cargo::rustc-cfg=sluice_loom");
    println!("cargo::rustc-check-cfg=cfg(feature, values(any()))");
}
