//! End-to-end tests: the real binary, real gRPC and the real kernel. One binary, so that it links once.

mod approvals;
mod audit;
mod built_image;
mod cli;
mod commands;
mod credentials;
mod egress;
mod files;
mod forwarding;
mod governance;
mod harness;
mod identity;
mod images;
mod interactive;
mod isolation;
mod lifecycle;
mod limits;
mod moving;
mod operation;
mod ordinary;
mod policy;
mod programs;
mod publishing;
mod secrets;
mod teardown;
mod verify;
