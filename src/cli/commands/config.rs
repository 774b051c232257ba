//! `sandboxd config`.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::{Subcommand, ValueEnum};
use serde_json::json;

use crate::{
    cli::{locations, options::Global, render::print},
    config::{Config, TEMPLATE},
    model::escape,
    proto::ReloadConfigRequest,
};

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Write a configuration with every default and a comment on each
    Init {
        /// A file that does not exist yet [default: stdout]
        file: Option<PathBuf>,
        /// Write this starting policy instead
        #[arg(long, value_name = "NAME")]
        preset: Option<Preset>,
    },
    /// Check a configuration file, and warn of command rules that are risky or can never match
    Check {
        /// [default: the one that `serve` would read]
        file: Option<PathBuf>,
    },
    /// Have the daemon read its file again; an invalid one changes nothing
    Reload,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Preset {
    /// Every command is reviewed
    Strict,
    /// Offline work is free; hosts and publishing are reviewed
    Coding,
    /// The user approves their own agent
    SelfService,
}

impl Preset {
    fn text(self) -> &'static str {
        match self {
            Self::Strict => include_str!("../../../examples/strict.toml"),
            Self::Coding => include_str!("../../../examples/coding.toml"),
            Self::SelfService => include_str!("../../../examples/self-service.toml"),
        }
    }
}

impl ConfigCommand {
    pub async fn execute(self, global: &Global) -> Result<()> {
        match self {
            Self::Reload => reload(global).await,
            Self::Init { file, preset } => init(file.as_deref(), preset.map_or(TEMPLATE, Preset::text), global),
            Self::Check { file } => {
                check(&file.or_else(locations::config).context("there is no default file; name one")?, global)
            }
        }
    }
}

fn init(file: Option<&Path>, text: &str, global: &Global) -> Result<()> {
    let Some(file) = file else {
        return if global.json { print::json(&json!({ "text": text })) } else { print::line(text.trim_end()) };
    };
    let written = File::create_new(file).and_then(|mut new| new.write_all(text.as_bytes()));
    written.with_context(|| format!("create {}", file.display()))?;
    match global.json {
        true => print::json(&json!({ "file": file.to_string_lossy(), "written": true })),
        false => print::line(format_args!("{} is written", file.display())),
    }
}

fn check(file: &Path, global: &Global) -> Result<()> {
    let warnings = Config::load(Some(file))?.warnings();
    if global.json {
        return print::json(&json!({ "file": file.to_string_lossy(), "valid": true, "warnings": warnings }));
    }
    warnings.iter().for_each(|warning| print::note(format_args!("warning: {}", escape(warning))));
    print::line(format_args!("{} is valid", file.display()))
}

async fn reload(global: &Global) -> Result<()> {
    let answer = global.connect().await?.admin().reload_config(ReloadConfigRequest {}).await?.into_inner();
    let mut changes: Vec<_> = answer.changes.clone().into_iter().map(<[String; 2]>::from).collect();
    changes.sort();
    let text = if changes.is_empty() { "nothing has changed".into() } else { print::columns([""; 2], changes) };
    print::outcome(global.json, &answer, text)
}
