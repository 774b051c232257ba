//! `sandboxd generate`, for packagers.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;

/// Write the manual pages, and the completions for bash, zsh and fish
#[derive(Args)]
pub struct Generate {
    dir: PathBuf,
}

impl Generate {
    /// `describe` gives the whole command line.
    pub fn execute(self, describe: fn() -> Command) -> Result<()> {
        let write = || {
            fs::create_dir_all(&self.dir)?;
            for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
                clap_complete::generate_to(shell, &mut describe(), "sandboxd", &self.dir)?;
            }
            clap_mangen::generate_to(describe(), &self.dir)
        };
        write().with_context(|| format!("write in {}", self.dir.display()))
    }
}
