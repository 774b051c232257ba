//! The service `filesystem.Filesystem`, apart from watching.

use futures::stream::iter;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Sandbox;
use crate::{
    client::new_request_id,
    e2b::{
        body::Intake,
        problem::{Answer, Kind},
    },
    model::USER,
    proto::*,
};

/// The size limit of a listing, which E2B does not page. It is some 30,000 entries.
const MAX_LISTING_BYTES: usize = 8 << 20;
const ENTRY_BYTES: usize = 200;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AtPath {
    #[serde(default)]
    path: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListFolder {
    #[serde(default)]
    path: String,
    #[serde(default)]
    depth: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rename {
    source: String,
    destination: String,
}

impl Sandbox {
    pub(super) async fn stat(&self, AtPath { path }: AtPath) -> Answer<Value> {
        Ok(json!({ "entry": self.entry(&self.describe(path).await?) }))
    }

    pub(super) async fn list_folder(
        &self,
        ListFolder { path, depth }: ListFolder,
        intake: &mut Intake,
    ) -> Answer<Value> {
        let mut request = ListFilesRequest { path, depth: Some(depth.max(1)), ..Default::default() };
        let mut entries = Vec::new();
        let mut size = 0;
        loop {
            let page = self.list(request.clone()).await?;
            let folder = page.call.unwrap_or_default().path;
            if page.files.first().is_some_and(|file| file.path == folder) {
                return Err(Kind::Invalid.because(format_args!("{folder} is not a directory")));
            }
            size += page.files.iter().map(|file| ENTRY_BYTES + file.path.len() + file.link_target.len()).sum::<usize>();
            if size > MAX_LISTING_BYTES {
                return Err(Kind::Invalid.because(format_args!("{folder} holds too much to list; use a smaller depth")));
            }
            intake.take_room(size).await?;
            entries.extend(page.files);
            if page.next_page_token.is_empty() {
                return Ok(json!({ "entries": entries.iter().map(|file| self.entry(file)).collect::<Value>() }));
            }
            request.page_token = page.next_page_token;
        }
    }

    pub(super) async fn make_folder(&self, AtPath { path }: AtPath) -> Answer<Value> {
        match self.describe(path.clone()).await {
            Ok(file) if [file.kind(), file.target_kind()].contains(&FileKind::Directory) => {
                return Err(Kind::Exists.because(format_args!("{} exists", file.path)));
            }
            Ok(file) => return Err(Kind::Invalid.because(format_args!("{} exists, and is no directory", file.path))),
            Err(problem) if problem.kind == Kind::NotFound => {}
            Err(problem) => return Err(problem),
        }
        let parts = vec![FilePart { path, kind: FileKind::Directory.into(), ..Default::default() }];
        let request = StageFilesRequest { session: self.reference(), parts, complete: true, ..Default::default() };
        let call = self.client.sandbox().stage_files(iter([request])).await?.into_inner().call;
        self.finished(call).await.map(|_| json!({}))
    }

    pub(super) async fn rename(&self, Rename { source, destination }: Rename) -> Answer<Value> {
        let request = MoveFileRequest {
            session: self.reference(),
            path: source,
            destination: destination.clone(),
            overwrite: true,
            ..Default::default()
        };
        self.finished(self.client.sandbox().move_file(request).await?.into_inner().call).await?;
        self.stat(AtPath { path: destination }).await
    }

    /// It is no error if nothing is there.
    pub(super) async fn remove(&self, AtPath { path }: AtPath) -> Answer<Value> {
        let request = RemoveFileRequest { session: self.reference(), path, recursive: true, ..Default::default() };
        let removed =
            async { self.finished(self.client.sandbox().remove_file(request).await?.into_inner().call).await };
        match removed.await {
            Err(problem) if problem.kind != Kind::NotFound => Err(problem),
            _ => Ok(json!({})),
        }
    }

    async fn describe(&self, path: String) -> Answer<File> {
        match self.list(ListFilesRequest { path, depth: Some(0), ..Default::default() }).await {
            Ok(mut page) => page.files.pop().ok_or_else(|| Kind::Failed.because("the listing is empty")),
            Err(problem) if problem.kind == Kind::NotAFolder => Err(Kind::NotFound.because(problem.message)),
            Err(problem) => Err(problem),
        }
    }

    async fn list(&self, request: ListFilesRequest) -> Answer<ListFilesResponse> {
        let request = ListFilesRequest { session: self.reference(), request_id: new_request_id(), ..request };
        loop {
            let page = self.client.sandbox().list_files(request.clone()).await?.into_inner();
            if page.call.as_ref().is_some_and(|call| call.state() == CallState::Finished) {
                return Ok(page);
            }
            self.finished(page.call).await?;
        }
    }

    /// A link has the type of what it leads to.
    fn entry(&self, file: &File) -> Value {
        let is_link = file.kind() == FileKind::Symlink;
        let kind = match if is_link { file.target_kind() } else { file.kind() } {
            FileKind::File => "FILE_TYPE_FILE",
            FileKind::Directory => "FILE_TYPE_DIRECTORY",
            _ if is_link => "FILE_TYPE_SYMLINK",
            _ => "FILE_TYPE_UNSPECIFIED",
        };
        let name_of = |id| match id {
            0 => "root".into(),
            USER => self.own_user().into(),
            id => id.to_string(),
        };
        let mut entry = json!({
            "name": name_in(&file.path),
            "path": file.path,
            "type": kind,
            "size": file.size.to_string(),
            "mode": file.mode & 0o777,
            "permissions": permissions(file),
            "owner": name_of(file.uid()),
            "group": name_of(file.gid()),
            "modifiedTime": file.modify_time.unwrap_or_default().to_string(),
        });
        if is_link {
            entry["symlinkTarget"] = file.link_target.clone().into();
            entry["isSymlink"] = true.into();
        }
        entry
    }
}

pub fn name_in(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// Such as `drwxr-xr-x`.
fn permissions(file: &File) -> String {
    let kind = match file.kind() {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        _ => '-',
    };
    let letters = "rwxrwxrwx".chars().zip((0..9).rev());
    [kind]
        .into_iter()
        .chain(letters.map(|(letter, bit)| if file.mode >> bit & 1 == 1 { letter } else { '-' }))
        .collect()
}
