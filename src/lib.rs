//! Isolated Linux workspaces for AI agents, with approval decided on the server.
//!
//! The library exists for the binary, and for Rust clients, which need only [`proto`].

mod api;
mod cli;
mod client;
mod cluster;
mod config;
mod console;
mod e2b;
mod egress;
mod images;
mod links;
mod mcp;
mod mcp_client;
mod model;
mod policy;
mod proxy;
mod resources;
mod sandbox;
mod server;
mod store;
mod supervisor;
mod sys;

pub use cli::main;

/// The messages and clients of the `sandboxd.v1` gRPC API.
pub mod proto {
    tonic::include_proto!("sandboxd.v1");

    /// The encoded `FileDescriptorSet` that reflection serves.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}
