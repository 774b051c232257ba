//! Sets up the process that a daemon runs in.

use std::io::IsTerminal;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

use crate::sandbox;

/// Prepares the process for running a daemon. Call it before any thread starts.
pub fn prepare_process() -> Result<()> {
    sandbox::ensure_delegated();
    // After the daemon has re-executed itself, its process name would otherwise be "exe".
    rustix::thread::set_name(c"sandboxd")?;
    rustix::process::umask(0o022.into());
    crate::sys::keep_one_heap_per_core();
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

pub fn start_logging(json: bool, default_level: &str) {
    // rmcp logs what other servers say, which may hold their credential.
    let filter = EnvFilter::new(format!("rmcp=off,{}", std::env::var("SANDBOXD_LOG").unwrap_or(default_level.into())));
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    // A log that cannot be written is no reason to stop.
    let logger = logger.log_internal_errors(false);
    match json {
        true => logger.json().flatten_event(true).with_span_list(false).init(),
        false => logger.with_ansi(std::io::stderr().is_terminal()).init(),
    }
}
