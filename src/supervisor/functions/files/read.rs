//! The function `read_file`.

use std::{fs::File, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::read_folder::{self, FolderContent};
use crate::{
    model::*,
    policy::guard::Field,
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Content, Function, Gate, Needs, ReadOnlyFiles, Target, WorkspaceReader},
    },
};

pub enum Download {
    File(Content),
    Folder(FolderContent),
}

/// A workspace file or folder, with the sandbox that must outlast the reading.
struct Opened {
    reader: WorkspaceReader,
    info: FileInfo,
    /// Absent for a folder.
    file: Option<File>,
}

/// The first request that finds the call finished takes the file.
type Handover = Mutex<Option<Opened>>;

/// A pending call comes with no content.
pub async fn read_file(
    gate: &Arc<Gate>,
    target: Target<rights::ReadFile>,
    request: ReadRequest,
) -> Result<(Arc<ToolCall>, Option<Download>)> {
    let call = gate.call(target, request.clone()).await?;
    let record = call.settled().await?;
    let (true, Some(as_read)) = (record.is_finished(), record.files.first()) else { return Ok((record, None)) };

    let limits = call.profile()?.limits;
    let Opened { reader, info, file } = match call.handed_over::<Handover>().and_then(|opened| opened.lock().take()) {
        Some(opened) => opened,
        None => open(call.reader_for_repeat().await?, request.clone(), limits.clone()).await?,
    };
    // A repeat may have the same bytes again, and no others.
    if info != *as_read {
        return Err(Reason::FileChanged.because(format_args!("{} has changed since this call read it", as_read.path)));
    }
    let Some(file) = file else {
        let content = read_folder::stream(reader, &request.path, call.session().clone(), limits);
        return Ok((record, Some(Download::Folder(content))));
    };
    let range = request.range(info.size);
    call.session().spend_out(range.end - range.start, &limits)?;
    Ok((record, Some(Download::File(reader.stream(file, range)))))
}

impl Function for ReadRequest {
    type Right = rights::ReadFile;

    fn needs(&self) -> Needs<'_> {
        Needs::Sandbox
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        vec![Field::Path(&mut self.path)]
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.path.to_string()
    }

    fn subject(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        let offset = (self.offset > 0).then(|| ("offset", self.offset.to_string()));
        let length = self.length.map(|length| ("length", length.to_string()));
        [offset, length, self.recursive.then(|| ("recursive", true.to_string()))].into_iter().flatten().collect()
    }

    fn also_does(&self) -> Option<FunctionName> {
        self.recursive.then_some(FunctionName::ListFiles)
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Opens the file. Its bytes flow once the call has finished.
    async fn act(call: Admitted<Self>) -> Result<()> {
        let limits = call.profile()?.limits;
        let opened = open(call.reader()?, call.request.clone(), limits.clone()).await?;
        let info = opened.info.clone();

        // Each request that takes the bytes pays for them, so this tries only a copy of the budget.
        let range = call.request.range(info.size);
        let mut budget = call.session().record().transferred_out;
        budget.spend(range.end - range.start, "transfer_out", limits.transfer_out)?;

        call.hand_over(Handover::new(Some(opened)));
        call.succeed(|record| record.set_files(vec![info])).await
    }
}

async fn open(reader: WorkspaceReader, request: ReadRequest, limits: Limits) -> Result<Opened> {
    let open = move |files: &ReadOnlyFiles| match files.open(&request.path) {
        Ok(opened) => limits.check_file_size(&opened.stat.info).map(|()| (opened.stat.info, Some(opened.file))),
        Err(error) if error.reason == Reason::IsADirectory && request.recursive => {
            Ok((read_folder::describe(files, &request.path, &limits)?, None))
        }
        Err(error) => Err(error),
    };
    let (info, file) = reader.read(open).await?;
    Ok(Opened { reader, info, file })
}
