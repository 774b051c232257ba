//! End-to-end tests: the real binary, real gRPC and the real kernel. One binary, so that it links once.

mod approval;
mod confinement;
mod governance;
mod harness;
mod images;
mod operation;
mod undo;
mod workspace;
