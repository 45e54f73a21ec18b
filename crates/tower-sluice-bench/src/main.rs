//! Measures tower-sluice beside its peers. Compare only figures from one run.

mod fleet;
mod server;
mod soak;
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
    /// Adaptive limits against axum and nginx on loopback. It needs nginx on the PATH.
    Sockets(sockets::Options),
    /// An axum server at twice its capacity, bare and with `.http_server()`. It opens 5,000 files.
    Server,
    /// Many nodes on one Redis. It needs redis-server on the PATH, and opens 2,000 files.
    #[command(subcommand)]
    Fleet(fleet::Part),
    /// The full stack under random faults. It fails if a request is lost, memory grows or the pool is idle.
    Soak(soak::Options),
}

fn main() -> Result<(), BoxError> {
    match Cli::parse().command {
        Command::Speed(options) => speed::run(&options),
        Command::Fleet(part) => fleet::run(&part),
        Command::Server => server::run(),
        Command::Soak(options) => soak::run(&options),
        Command::Sockets(options) => sockets::run(&options),
    }
}
