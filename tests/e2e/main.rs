//! End-to-end tests: the real binary, real gRPC and the real kernel. One binary, so that it links once.

mod approvals;
mod audit;
mod cli;
mod commands;
mod credentials;
mod egress;
mod files;
mod governance;
mod harness;
mod identity;
mod images;
mod isolation;
mod lifecycle;
mod limits;
mod operation;
mod ordinary;
mod policy;
mod publishing;
mod teardown;
mod verify;
