//! The command line, and running the daemon.

mod cli;
mod daemon;
