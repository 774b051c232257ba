//! `sandboxd images`.

mod build;

use std::{collections::BTreeMap, io, path::Path};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use crate::{
    cli::{
        options::Global,
        render::{print, report::Sheet},
    },
    client::{
        images::{local, registry},
        json,
    },
    model::escape,
    proto::*,
};

#[derive(Subcommand)]
pub enum Images {
    /// Build a Debian image with mmdebstrap, and import it
    Build(build::Build),
    /// Import an image; it is unusable until its digest is approved
    Import {
        /// What profiles will call it
        name: String,
        /// A registry reference, an OCI layout, an archive from `docker save`, or a tarball of a root
        source: String,
        /// Which image of a layout or an archive that holds several
        #[arg(long)]
        tag: Option<String>,
        #[command(flatten)]
        access: Access,
    },
    /// Let new sessions start from a digest
    Approve {
        /// The whole digest, or its first 12 digits or more
        digest: String,
    },
    /// Start no new session from an image, and remove it once none uses it
    Retire {
        /// A name or a digest
        image: String,
    },
    /// List images, newest first
    List,
    /// Show an image, with what it needs, its environment and its packages
    Show {
        /// A name or a digest
        image: String,
    },
}

#[derive(Args)]
pub struct Access {
    /// The registry's user; the password or token is read from stdin [default: Docker's saved login]
    #[arg(long)]
    username: Option<String>,
    /// Reach the registry without TLS
    #[arg(long)]
    plain_http: bool,
}

impl Access {
    fn check_unused(&self) -> Result<()> {
        ensure!(
            self.username.is_none() && !self.plain_http,
            "--username and --plain-http are for a registry, not a file"
        );
        Ok(())
    }

    /// The registry's user, and the password from stdin.
    fn login(&self) -> Result<Option<(String, String)>> {
        let Some(user) = &self.username else { return Ok(None) };
        let password = io::stdin().lines().next().context("--username needs a password on stdin")??;
        Ok(Some((user.clone(), password.trim_start_matches('\u{feff}').into())))
    }
}

impl Images {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        let mut admin = client.admin();
        let is_import = matches!(self, Self::Build(_) | Self::Import { .. });
        let image = match self {
            Self::Build(build) => build.run().await?.import(&client, build.name()).await?,
            Self::Import { name, source, tag, access } if is_path(&source) => {
                access.check_unused()?;
                local::read(source.as_ref(), tag.as_deref())?.import(&client, name).await?
            }
            Self::Import { name, source, tag, access } => {
                ensure!(tag.is_none(), "--tag is for a layout or an archive; put it in the reference");
                registry::read(&client, &source, access.plain_http, || access.login())
                    .await?
                    .import(&client, name)
                    .await?
            }
            Self::Approve { digest } => admin.approve_image(ApproveImageRequest { digest }).await?.into_inner(),
            Self::Retire { image } => admin.retire_image(RetireImageRequest { image }).await?.into_inner(),
            Self::List => {
                return list(global.json, &admin.list_images(ListImagesRequest {}).await?.into_inner().images);
            }
            Self::Show { image } => {
                let image = admin.get_image(GetImageRequest { image }).await?.into_inner();
                return print::outcome(global.json, &image, describe(&image));
            }
        };
        let state = json::word("ImageState", image.state);
        print::outcome(global.json, &image, format_args!("{} {} is {state}", image.name, image.digest))?;
        if is_import && !global.json {
            image.needs.iter().for_each(|need| print::note(escape(need)));
        }
        if image.state() == ImageState::Unapproved && !global.json {
            let digest = short(&image.digest);
            print::note(format_args!(
                "look it over with `sandboxd images show {digest}`, then `sandboxd images approve {digest}`"
            ));
        }
        Ok(())
    }
}

/// Whether `source` looks like a local path, so that a mistyped file name is not sent to a registry.
fn is_path(source: &str) -> bool {
    let is_archive = [".tar", ".gz", ".tgz", ".zst", ".xz"].iter().any(|ending| source.ends_with(ending));
    is_archive || source.starts_with(['/', '.']) || Path::new(source).exists()
}

fn short(digest: &str) -> String {
    digest.trim_start_matches("sha256:").chars().take(12).collect()
}

fn list(as_json: bool, images: &[Image]) -> Result<()> {
    print::listing(as_json, images, ["NAME", "DIGEST", "STATE", "SIZE", "SESSIONS", "IMPORTED", "SOURCE"], |it| {
        let state = json::word("ImageState", it.state);
        let size = print::size(it.size_bytes);
        let sessions = it.session_count.to_string();
        let imported = print::time(it.import_time);
        [it.name.clone(), short(&it.digest), state, size, sessions, imported, it.source.clone()]
    })
}

fn describe(image: &Image) -> String {
    let mut sheet = Sheet::default();
    sheet.add("Image", format!("{} ({})", image.name, json::word("ImageState", image.state)));
    sheet.add("Digest", &image.digest);
    sheet.add("Source", &image.source);
    if image.import_time.is_some() {
        sheet.add("Size", format!("{} in {} files", print::size(image.size_bytes), image.file_count));
    }
    sheet.add("Imported", print::time(image.import_time));
    sheet.add("Approved", print::time(image.approve_time));
    sheet.add("Sessions", image.session_count.to_string());
    sheet.add("User", &image.user);
    sheet.add("WorkingDir", &image.working_dir);
    image.needs.iter().for_each(|need| sheet.add("Needs", need));
    let env: BTreeMap<_, _> = image.env.iter().collect();
    env.into_iter().for_each(|(name, value)| sheet.add("Variable", format!("{name}={value}")));
    match image.packages.iter().cloned().map(|it| [it.name, it.version]).collect::<Vec<_>>() {
        none if none.is_empty() => sheet.add("Packages", "unknown: it has no dpkg or apk database"),
        packages => sheet.add_lines("Packages", &print::columns([""; 2], packages)),
    }
    sheet.text()
}
