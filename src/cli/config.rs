//! `sandboxd config`.

use std::{fs::File, io::Write, path::PathBuf};

use anyhow::{Context, Result};
use clap::Subcommand;
use serde_json::json;

use super::{Global, client::Client, locations, print};
use crate::{
    config::{Config, TEMPLATE},
    proto::ReloadConfigRequest,
};

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Write a configuration with every default and a comment on each
    Init {
        /// A file that does not exist yet [default: stdout]
        file: Option<PathBuf>,
    },
    /// Check a configuration file
    Check {
        /// [default: the one that `serve` would read]
        file: Option<PathBuf>,
    },
    /// Have the daemon read its file again; an invalid one changes nothing
    Reload,
}

impl ConfigCommand {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let (file, done) = match self {
            Self::Reload => return reload(global).await,
            Self::Init { file: None } if global.json => return print::json(&json!({ "text": TEMPLATE })),
            Self::Init { file: None } => return print::line(TEMPLATE.trim_end()),
            Self::Init { file: Some(file) } => {
                let written = File::create_new(&file).and_then(|mut new| new.write_all(TEMPLATE.as_bytes()));
                written.with_context(|| format!("create {}", file.display()))?;
                (file, "written")
            }
            Self::Check { file } => {
                let file = file.or_else(locations::config).context("there is no default file; name one")?;
                Config::load(Some(&file))?;
                (file, "valid")
            }
        };
        match global.json {
            true => print::json(&json!({ "file": file.to_string_lossy(), done: true })),
            false => print::line(format_args!("{} is {done}", file.display())),
        }
    }
}

async fn reload(global: &Global) -> Result<()> {
    let answer = Client::connect(global).await?.admin().reload_config(ReloadConfigRequest {}).await?.into_inner();
    let mut changes: Vec<_> = answer.changes.clone().into_iter().map(<[String; 2]>::from).collect();
    changes.sort();
    let text = if changes.is_empty() { "nothing has changed".into() } else { print::columns([""; 2], changes) };
    print::outcome(global.json, &answer, text)
}
