//! The files in the state directory that hold what a call brings and its record does not.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tempfile::TempPath;

use super::{
    call::Job,
    function::{Binds, function_of},
};
use crate::{
    model::*,
    resources::{Reservation, Work},
    store::format,
    supervisor::shared::StateDir,
};

/// A temporary file in the spool, with its room.
pub struct Spooled {
    pub path: TempPath,
    pub room: Reservation,
}

impl Spooled {
    /// Moves the file to where it stays.
    pub fn keep_at(self, place: &Path) -> Result<()> {
        self.path.persist(place).map_err(Error::provider)?;
        self.room.keep();
        Ok(())
    }
}

/// The bytes that a review shows: a command's stdin, an upload, or frozen copies. Files lie one after another.
pub fn content_of(dir: &StateDir, call: &ToolCall) -> Option<PathBuf> {
    match function_of(&call.request).binds() {
        Binds::Workspace(command) => matches!(command.stdin, Stdin::Bytes { .. }).then(|| dir.input(&call.id)),
        Binds::Upload => Some(dir.input(&call.id)),
        Binds::FrozenCopies => Some(dir.frozen(&call.session_id, &call.id)),
        Binds::Nothing | Binds::Paths(_) => None,
    }
}

pub fn all_of(dir: &StateDir, call: &ToolCall) -> Vec<PathBuf> {
    content_of(dir, call).into_iter().chain(exact_request_path(dir, call)).collect()
}

/// Makes a call's inputs outlast a crash of the host, as its pending record will.
pub async fn sync(dir: &StateDir, Job { session, call }: &Job) -> Result<()> {
    let record = call.current();
    let paths = all_of(dir, &record);
    let exact = exact_request_path(dir, &record).map(|path| (path, format::encode(&call.request)));
    if paths.is_empty() {
        return Ok(());
    }
    let room = session.account.reserve(exact.as_ref().map_or(0, |(_, json)| json.len() as u64))?;
    let sync = move || {
        if let Some((path, json)) = exact {
            fs::write(path, json)?;
            room.keep();
        }
        let mut with_folders = paths.iter().flat_map(|path| path.ancestors().take(2));
        with_folders.try_for_each(|path| fs::File::open(path)?.sync_all())
    };
    session.account.run(Work::Long, sync).await?.map_err(Error::provider)
}

/// A stored call's request as it was sent, unless that has been lost.
pub fn exact_request(dir: &StateDir, call: &ToolCall) -> Option<Request> {
    match exact_request_path(dir, call) {
        Some(path) => format::decode(&fs::read_to_string(path).ok()?).ok(),
        None => Some(call.request.clone()),
    }
}

/// Where the request is kept as it was sent, if the record has it masked.
fn exact_request_path(dir: &StateDir, call: &ToolCall) -> Option<PathBuf> {
    let is_masked = match function_of(&call.request).binds() {
        Binds::Nothing | Binds::Workspace(_) | Binds::Paths(_) => !call.credentials.is_empty(),
        // These calls can hold credentials only in their files, so their requests are not masked.
        Binds::Upload | Binds::FrozenCopies => false,
    };
    is_masked.then(|| dir.exact_request(&call.id))
}
