//! Measures tower-sluice beside its peers. Compare only figures from one run.

mod sockets;
mod speed;

use clap::{Parser, Subcommand};
use tower::BoxError;

/// Measures tower-sluice beside its peers. Build it with --release.
#[derive(Debug, Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// What a call, a release and a waiter cost.
    Speed(speed::Options),
    /// Adaptive limits against axum backends on loopback.
    Sockets(sockets::Options),
}

fn main() -> Result<(), BoxError> {
    match Cli::parse().command {
        Command::Speed(options) => speed::run(&options),
        Command::Sockets(options) => sockets::run(&options),
    }
}
