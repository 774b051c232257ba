//! `sandboxd generate`, for packagers.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::Cli;

/// Write the manual pages, and the completions for bash, zsh and fish
#[derive(Args)]
pub struct Generate {
    dir: PathBuf,
}

impl Generate {
    pub fn execute(self) -> Result<()> {
        let write = || {
            fs::create_dir_all(&self.dir)?;
            for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
                clap_complete::generate_to(shell, &mut Cli::command(), "sandboxd", &self.dir)?;
            }
            clap_mangen::generate_to(Cli::command(), &self.dir)
        };
        write().with_context(|| format!("write in {}", self.dir.display()))
    }
}
