//! Everything that the command line prints.

pub mod failure;
pub mod print;
pub mod report;
