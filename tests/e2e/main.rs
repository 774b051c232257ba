//! End-to-end tests: the real binary, real gRPC and the real kernel. One binary, so that it links once.

mod approvals;
mod cli;
mod commands;
mod egress;
mod files;
mod harness;
mod isolation;
mod lifecycle;
mod limits;
mod ordinary;
mod teardown;
