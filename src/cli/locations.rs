//! Where the daemon keeps its state and its socket, unless told otherwise.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

const SYSTEM_SOCKET: &str = "/run/sandboxd/sandboxd.sock";

pub fn state_dir() -> Result<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Ok("/var/lib/sandboxd".into());
    }
    let base = variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
    Ok(base.context("this user has no home directory; pass --state-dir")?.join("sandboxd"))
}

/// The configuration file of a daemon that is given none, if it exists.
pub fn config() -> Option<PathBuf> {
    let dir = match rustix::process::geteuid().is_root() {
        true => "/etc".into(),
        false => variable("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config")))?,
    };
    Some(dir.join("sandboxd/sandboxd.toml")).filter(|file| file.exists())
}

/// Where this user's own daemon listens.
pub fn socket() -> Result<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Ok(SYSTEM_SOCKET.into());
    }
    let dir = variable("XDG_RUNTIME_DIR").map_or_else(state_dir, |runtime| Ok(runtime.join("sandboxd")))?;
    Ok(dir.join("sandboxd.sock"))
}

pub fn default_addr() -> String {
    format!("unix:{}", socket().ok().filter(|own| own.exists()).unwrap_or(SYSTEM_SOCKET.into()).display())
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}
