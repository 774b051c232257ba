//! The function `read_file`.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{
    model::*,
    policy::guard::Field,
    sandbox::OpenFile,
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Content, Function, Gate, Needs, Target, WorkspaceReader},
    },
};

/// A workspace file, with the sandbox that must outlast the reading.
struct Opened {
    reader: WorkspaceReader,
    file: OpenFile,
}

/// The first request that finds the call finished takes the file.
type Handover = Mutex<Option<Opened>>;

/// A pending call comes with no content.
pub async fn read_file(
    gate: &Arc<Gate>,
    target: Target<rights::ReadFile>,
    request: ReadRequest,
) -> Result<(Arc<ToolCall>, Option<Content>)> {
    let call = gate.call(target, request.clone()).await?;
    let record = call.settled().await?;
    let (true, Some(as_read)) = (record.is_finished(), record.files.first()) else { return Ok((record, None)) };

    let Opened { reader, file } = match call.handed_over::<Handover>().and_then(|opened| opened.lock().take()) {
        Some(opened) => opened,
        None => open(call.reader_for_repeat().await?, &request.path).await?,
    };
    // A repeat may have the same bytes again, and no others.
    if file.stat.info != *as_read {
        return Err(Reason::FileChanged.because(format_args!("{} has changed since this call read it", as_read.path)));
    }
    let range = request.range(as_read.size);
    call.session().spend_out(range.end - range.start, &call.profile()?.limits)?;
    Ok((record, Some(reader.stream(file.file, range))))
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
        offset.into_iter().chain(self.length.map(|length| ("length", length.to_string()))).collect()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Opens the file. Its bytes flow once the call has finished.
    async fn act(call: Admitted<Self>) -> Result<()> {
        let opened = open(call.reader()?, &call.request.path).await?;
        let info = opened.file.stat.info.clone();
        let limits = call.profile()?.limits;
        limits.check_file_size(&info)?;

        // Each request that takes the bytes pays for them, so this tries only a copy of the budget.
        let range = call.request.range(info.size);
        let mut budget = call.session().record().transferred_out;
        budget.spend(range.end - range.start, "transfer_out", limits.transfer_out)?;

        call.hand_over(Handover::new(Some(opened)));
        call.succeed(|record| record.set_files(vec![info])).await
    }
}

async fn open(reader: WorkspaceReader, path: &WorkspacePath) -> Result<Opened> {
    let path = path.clone();
    Ok(Opened { file: reader.read(move |files| files.open(&path)).await?, reader })
}
