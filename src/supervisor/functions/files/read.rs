//! The function `read_file`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

use super::read_folder::{self, FolderContent};
use crate::{
    model::*,
    policy::guard::Field,
    sandbox::{OpenFile, Stat},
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
    /// The bytes of the file that are asked for.
    range: Range<u64>,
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
    let Opened { reader, info, file, range } =
        match call.handed_over::<Handover>().and_then(|opened| opened.lock().take()) {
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
        let patterns = self.search.iter_mut().flat_map(|search| [&mut search.pattern, &mut search.glob]);
        patterns.map(|text| Field::Text("the pattern", text)).chain([Field::Path(&mut self.path)]).collect()
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.path.to_string()
    }

    fn subject(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        let text = |number: Option<u64>| number.map(|number| number.to_string());
        let all = [
            ("offset", text(Some(self.offset).filter(|&offset| offset > 0))),
            ("length", text(self.length)),
            ("start_line", text(self.lines.map(|lines| lines.first))),
            ("end_line", text(self.lines.and_then(|lines| lines.last))),
            ("recursive", self.recursive.then(|| true.to_string())),
            ("pattern", self.search.as_ref().map(|search| search.pattern.clone())),
            ("glob", self.search.as_ref().map(|search| search.glob.clone())),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    fn also_does(&self) -> Option<FunctionName> {
        (self.recursive || self.search.is_some()).then_some(FunctionName::ListFiles)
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
        let mut budget = call.session().record().transferred_out;
        budget.spend(opened.range.end - opened.range.start, "transfer_out", limits.transfer_out)?;

        call.hand_over(Handover::new(Some(opened)));
        call.succeed(|record| record.set_files(vec![info])).await
    }
}

async fn open(reader: WorkspaceReader, request: ReadRequest, limits: Limits) -> Result<Opened> {
    let source = reader.clone();
    let open = move |files: &ReadOnlyFiles| {
        let opened = match &request.search {
            Some(search) => files.search(&request.path, search),
            None => files.open(&request.path),
        };
        if request.recursive && opened.as_ref().is_err_and(|error| error.reason == Reason::IsADirectory) {
            let info = read_folder::describe(files, &request.path, &limits)?;
            return Ok(Opened { reader, range: 0..info.size, info, file: None });
        }
        let OpenFile { file, stat: Stat { info, .. } } = opened?;
        limits.check_file_size(&info)?;
        let selected = request.lines.map(|lines| bytes_of(lines, (&file).take(info.size))).transpose();
        let range = request.range(&selected.map_err(Error::provider)?.unwrap_or(0..info.size));
        Ok(Opened { reader, info, file: Some(file), range })
    };
    source.read(open).await
}

/// Where those lines start and end.
fn bytes_of(Lines { first, last }: Lines, content: io::Take<impl Read>) -> io::Result<Range<u64>> {
    let size = content.limit();
    let mut content = BufReader::with_capacity(64 << 10, content);
    let mut skip = |count: u64| {
        let mut skipped = 0;
        for _ in 0..count {
            match content.skip_until(b'\n')? {
                0 => break,
                length => skipped += length as u64,
            }
        }
        io::Result::Ok(skipped)
    };
    let start = skip(first - 1)?;
    Ok(start..last.map_or(Ok(size), |last| skip(last - first + 1).map(|length| start + length))?)
}
