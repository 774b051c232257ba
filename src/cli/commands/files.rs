//! `sandboxd files`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use crate::{
    cli::{
        options::{Conversation, Global},
        render::{print, report},
    },
    client::{Fetch, Stage, StageOptions, json, new_request_id},
    model::escape,
    proto::{MoveFileRequest, RemoveFileRequest},
};

#[derive(Subcommand)]
pub enum Files {
    /// Copy files and folders into a workspace
    Put {
        #[command(flatten)]
        whose: Conversation,
        /// SRC, SRC DEST, or SRC... FOLDER. A DEST that ends in / is a folder to put SRC in
        #[arg(required = true)]
        paths: Vec<String>,
        #[command(flatten)]
        options: StageOptions,
    },
    /// Copy a file or folder out of a workspace
    Get {
        #[command(flatten)]
        whose: Conversation,
        path: String,
        /// Where to put it; - is stdout [default: its name, here]
        dest: Option<PathBuf>,
    },
    /// List a folder
    Ls {
        #[command(flatten)]
        whose: Conversation,
        #[arg(default_value = ".")]
        path: String,
        #[arg(long, short = 'R')]
        recursive: bool,
    },
    /// Move or rename a file or folder
    Mv {
        #[command(flatten)]
        whose: Conversation,
        path: String,
        /// The new path; one that ends in / is a folder to put it in
        dest: String,
        /// Replace what is there
        #[arg(long, short)]
        force: bool,
    },
    /// Remove a file or an empty folder
    Rm {
        #[command(flatten)]
        whose: Conversation,
        path: String,
        /// Remove a folder with all that it holds
        #[arg(long, short)]
        recursive: bool,
    },
}

impl Files {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        match self {
            Self::Put { whose, paths, options } => {
                let stages = match paths.as_slice() {
                    [only] => vec![only.parse()?],
                    [source, dest] => vec![Stage::new(source, dest)?],
                    [sources @ .., folder] => {
                        sources.iter().map(|it| Stage::new(it, &format!("{folder}/"))).collect::<Result<_>>()?
                    }
                    [] => Vec::new(),
                };
                let call = client.open(whose.opening()).await?.stage(stages, options, new_request_id()).await?;
                print::transferred(global.json, "staged", &client.whole(call).await?.files)
            }
            Self::Get { whose, path, dest } => {
                let to_stdout = dest.as_ref().is_some_and(|dest| dest == "-");
                let files = client.open(whose.opening()).await?.fetch(&Fetch { path, dest }).await?;
                if to_stdout { Ok(()) } else { print::transferred(global.json, "fetched", &files) }
            }
            Self::Mv { whose, path, mut dest, force } => {
                if dest.ends_with('/') {
                    dest += path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
                }
                let session = client.open(whose.opening()).await?.session;
                let request_id = new_request_id();
                let request = MoveFileRequest { session, request_id, path, destination: dest, overwrite: force };
                let call = client.finished(client.sandbox().move_file(request).await?.into_inner().call).await?;
                print::outcome(global.json, &call, format_args!("moved {}", escape(&call.path)))
            }
            Self::Rm { whose, path, recursive } => {
                let request = RemoveFileRequest {
                    session: client.open(whose.opening()).await?.session,
                    request_id: new_request_id(),
                    path,
                    recursive,
                };
                let call = client.finished(client.sandbox().remove_file(request).await?.into_inner().call).await?;
                print::outcome(global.json, &call, format_args!("removed {}", escape(&call.path)))
            }
            Self::Ls { whose, path, recursive } => {
                let files = client.open(whose.opening()).await?.list(&path, recursive).await?;
                print::listing(global.json, &files, ["KIND", "MODE", "SIZE", "MODIFIED", "PATH"], |file| {
                    let kind = json::word("FileKind", file.kind);
                    let mode = format!("{:04o}", file.mode);
                    [kind, mode, print::size(file.size), print::time(file.modify_time), report::file_name(file)]
                })
            }
        }
    }
}
