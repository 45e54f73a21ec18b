//! Real clients and servers on loopback, in real time. These assert counts, never speed.

mod axum_server;
mod hyper_client;
mod support;
