//! One file for each command.

pub mod agents;
pub mod artifacts;
pub mod audit;
pub mod calls;
pub mod config;
pub mod connections;
pub mod console;
pub mod doctor;
pub mod drain;
pub mod files;
pub mod forward;
pub mod generate;
pub mod images;
pub mod mcp;
pub mod migrate;
pub mod nodes;
pub mod policy;
pub mod publish;
pub mod review;
pub mod run;
pub mod serve;
pub mod sessions;
pub mod shell;
pub mod tokens;
pub mod verify;
