//! Reads images from files and registries, and sends them to the daemon. The daemon thus needs no registry's
//! credentials and no caller's files.

pub mod local;
mod login;
pub mod registry;
pub mod source;
