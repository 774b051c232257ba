//! Builds a Debian root from a recipe, with mmdebstrap.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufReader, Seek},
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;
use serde_json::json;

use crate::{
    client::images::{local::Extent, source::Source},
    model::{Hasher, is_image_name},
};

const BUILT_IN: [(&str, &str); 2] = [
    ("minimal", include_str!("../../../../images/minimal.toml")),
    ("data", include_str!("../../../../images/data.toml")),
];

/// Undoes what mmdebstrap takes from the host: its name, its resolver and the apt mirror. `$1` is the root.
const FORGET_THE_HOST: &str = r#"cd "$1" && rm -f etc/hostname etc/resolv.conf etc/apt/sources.list.d/* &&
    rm -f etc/dpkg/dpkg.cfg.d/99mmdebstrap &&
    echo "deb http://deb.debian.org/debian $SUITE main" >etc/apt/sources.list"#;

#[derive(Args)]
pub struct Build {
    /// minimal, data, or a recipe's file
    recipe: String,
    /// What profiles will call it [default: the recipe's name]
    #[arg(long)]
    name: Option<String>,
    /// A Debian mirror, in any form that mmdebstrap takes; may be repeated [default: Debian's, with security updates]
    #[arg(long)]
    mirror: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recipe {
    suite: String,
    packages: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
}

impl Build {
    pub fn name(&self) -> String {
        self.name
            .clone()
            .unwrap_or_else(|| Path::new(&self.recipe).file_stem().unwrap_or_default().display().to_string())
    }

    pub async fn run(&self) -> Result<Source> {
        let recipe = self.read_recipe().with_context(|| format!("read the recipe {}", self.recipe))?;
        ensure!(is_image_name(&self.name()), "an image's name is lower-case letters, digits, ., _ and -; pass --name");
        let mut tarball = tempfile::tempfile()?;
        let mut tool = tokio::process::Command::new("mmdebstrap");
        // The tree is thrown away once it is packed, so dpkg need not sync it.
        tool.args(["--variant=essential", "--format=tar", "--dpkgopt=force-unsafe-io"]);
        tool.arg(format!("--customize-hook={FORGET_THE_HOST}"));
        tool.args(recipe.packages.iter().map(|package| format!("--include={package}")));
        tool.args(["--", &recipe.suite, "-"]).args(&self.mirror).env("SUITE", &recipe.suite);
        let status = tool.stdin(Stdio::null()).stdout(tarball.try_clone()?).status().await;
        let status = status.context("run mmdebstrap; `apt-get install mmdebstrap` provides it")?;
        ensure!(status.success(), "mmdebstrap failed ({status})");

        let mut hasher = Hasher::default();
        tarball.rewind()?;
        io::copy(&mut BufReader::with_capacity(256 << 10, &tarball), &mut hasher)?;
        let env: Vec<_> = recipe.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let config =
            json!({ "config": { "Env": env }, "rootfs": { "diff_ids": [format!("sha256:{}", hasher.finish())] } });
        Ok(Source {
            label: format!("mmdebstrap {}", recipe.suite),
            config: config.to_string().into(),
            layers: vec![Extent::whole(tarball)?.layer()],

            ..Source::default()
        })
    }

    fn read_recipe(&self) -> Result<Recipe> {
        let built_in = BUILT_IN.iter().find(|(name, _)| *name == self.recipe).map(|(_, text)| text.to_string());
        Ok(toml::from_str(&built_in.map_or_else(|| fs::read_to_string(&self.recipe), Ok)?)?)
    }
}
