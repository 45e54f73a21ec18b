//! Real clients and servers on loopback, in real time. These assert counts, never speed.

mod axum_server;
mod connections;
mod examples;
mod grpc;
mod hyper_client;
mod middleware;
mod reqwest_client;
mod retry;
mod streaming;
mod support;
mod tenants;
mod tower_stack;
