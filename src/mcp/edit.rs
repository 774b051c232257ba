//! The tool `edit_file`: a read, an exact replacement, and a write that fails if the file has changed meanwhile.

use anyhow::{Context, Result};
use memchr::memmem;
use rmcp::model::CallToolResult;

use super::{Turn, arguments::EditFile};
use crate::{
    client::{Failure, new_request_id},
    model::Digest,
    proto::*,
};

const MAX_FILE_BYTES: u64 = 8 << 20;
/// A model may send many edits to one file at once. In each round one of them wins, and the others start again.
const ATTEMPTS: usize = 32;

impl Turn<'_> {
    pub async fn edit_file(&self, mut edit: EditFile) -> Result<CallToolResult> {
        for _ in 1..ATTEMPTS {
            match self.try_edit(&edit).await {
                Err(error) if Failure::of(&error).reason == "FILE_CHANGED" => edit.read_id = None,
                outcome => return outcome,
            }
        }
        self.try_edit(&edit).await
    }

    async fn try_edit(&self, edit: &EditFile) -> Result<CallToolResult> {
        let request = ReadFileRequest {
            session: self.server.workspace().await?,
            request_id: match &edit.read_id {
                Some(id) => self.server.client.call(id).await?.request_id,
                None => new_request_id(),
            },
            path: edit.path.clone(),
            length: Some(MAX_FILE_BYTES),
            ..Default::default()
        };
        let mut read = self.receive(request.clone(), MAX_FILE_BYTES).await?;
        if read.call.state() != CallState::Finished {
            let (settled, mut report) = self.wait_for(&read.call.id).await?;
            if settled.outcome() != Outcome::Succeeded {
                if settled.state() != CallState::Finished {
                    let advice = "The file has not been read yet. Tell the user, then send this edit again with this id as read_id.";
                    report.next = Some(advice.into());
                }
                return Ok(report.into());
            }
            read = self.receive(request, MAX_FILE_BYTES).await?;
        }
        if read.call.files.first().context("the read has no file")?.size > MAX_FILE_BYTES {
            return Err(Failure::invalid("the file is over 8 MiB; change it with a command").into());
        }
        let replaces_sha256 = Digest::of(&read.data).to_string();
        let edited = replace(&read.data, edit)?;
        drop(read);
        let _room = self.server.room_for(edited.len()).await?;
        self.write(FilePart { path: edit.path.clone(), replaces_sha256, ..Default::default() }, &edited).await
    }
}

fn replace(content: &[u8], EditFile { old_string, new_string, replace_all, .. }: &EditFile) -> Result<Vec<u8>> {
    // A model writes plain line ends, whatever the file has.
    let has_only_crlf = memmem::find_iter(content, b"\r\n").count() == memchr::memchr_iter(b'\n', content).count();
    let [old, new] = [old_string, new_string].map(|text| match has_only_crlf && content.contains(&b'\n') {
        true => text.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => text.clone(),
    });
    let count = memmem::find_iter(content, &old).count();
    let problem: String = match count {
        _ if old.is_empty() => "old_string is empty; to make a file, use write_file".into(),
        0 => "old_string is not in the file; read it, and copy the text exactly, with its spaces".into(),
        2.. if !replace_all => format!("old_string occurs {count} times; add the lines around it, or set replace_all"),
        _ if (content.len() + count * new.len()) as u64 > 2 * MAX_FILE_BYTES => {
            "the result would be over 16 MiB".into()
        }
        _ => {
            let mut edited = Vec::new();
            let mut copied = 0;
            for start in memmem::find_iter(content, &old) {
                edited.extend_from_slice(&content[copied..start]);
                edited.extend_from_slice(new.as_bytes());
                copied = start + old.len();
            }
            edited.extend_from_slice(&content[copied..]);
            return Ok(edited);
        }
    };
    Err(Failure::invalid(problem).into())
}
