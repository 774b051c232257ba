//! Turns a hostile PDF or workbook into pictures or cells, in a sandbox of its own that has no network and no workspace.

use std::{collections::HashMap, io::Read, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use super::Sessions;
use crate::{
    model::*,
    resources::blocking,
    sandbox::{Exec, Files, Input, Sandbox},
};

const AT_ONCE: usize = 2;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(20);
const MEMORY: Size = Size(512 << 20);
const MAX_PAGES: usize = 20;
const MAX_PICTURE_BYTES: u64 = 12 << 20;

/// The turns to convert. An organization has one at a time, so that it cannot keep the others waiting.
pub(super) struct Turns {
    of_host: Semaphore,
    of_orgs: Mutex<HashMap<Name, Arc<Semaphore>>>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { of_host: Semaphore::new(AT_ONCE), of_orgs: Mutex::default() }
    }
}

impl Sessions {
    /// It must run in a task of its own, since it has a sandbox to stop. `content` is read only once its turn has come.
    pub(in crate::supervisor) async fn convert(
        &self,
        org: &Name,
        kind: DocumentKind,
        content: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<Document> {
        let Turns { of_host, of_orgs } = &self.conversions;
        let of_org = of_orgs.lock().entry(org.clone()).or_insert_with(|| Semaphore::new(1).into()).clone();
        let turn = timeout(QUEUE_TIMEOUT, async { (of_org.acquire().await, of_host.acquire().await) });
        let _turn = turn.await.map_err(|_| Error::transient("other documents are being converted; open it again"))?;
        let bytes = self.shared.tasks.unless_stopping(timeout(TIMEOUT, content)).await?.map_err(Error::provider)??;

        let limits = Limits { memory: MEMORY, cpus: 1.0, processes: 32, disk: Size(128 << 20), ..Limits::default() };
        let (sandbox, disk) = self.factory.launch_scratch(limits).await?;
        let sandbox = Arc::new(sandbox);
        let work = async {
            match kind {
                DocumentKind::Pdf => draw_pages(&sandbox, bytes).await,
                DocumentKind::Workbook => read_sheets(sandbox.clone(), bytes).await,
            }
        };
        let converted = self.shared.tasks.unless_stopping(timeout(TIMEOUT, work)).await;
        blocking(move || {
            sandbox.stop();
            drop(disk);
        })
        .await?;
        converted?.map_err(|_| Error::invalid(format_args!("converting it took over {} seconds", TIMEOUT.as_secs())))?
    }
}

async fn read_sheets(sandbox: Arc<Sandbox>, bytes: Vec<u8>) -> Result<Document> {
    blocking(move || sandbox.files()?.read_workbook(&bytes)).await?.map_err(|error| match error.reason {
        Reason::ProviderError => Error::invalid(format_args!("it is damaged, or takes over {MEMORY} to read")),
        _ => error,
    })
}

async fn draw_pages(sandbox: &Arc<Sandbox>, bytes: Vec<u8>) -> Result<Document> {
    let script = format!(
        "exec >pages 2>errors; type pdftoppm >/dev/null || exit 127; cat >file.pdf
         pdfinfo file.pdf | sed -n 's/^Pages: *//p' | tail -n 1
         pdftoppm -png -scale-to 1400 -l {MAX_PAGES} file.pdf page || exit
         n=0; for page in page-*.png; do mv $page $((++n)).png; done"
    );
    let exec = Exec {
        program: Program::Shell(script),
        cwd: WORKSPACE.into(),
        env: [("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into()), ("HOME".into(), HOME.into())].into(),
        stdin_path: None,
        on_terminal: false,
        as_root: false,
    };
    let mut process = sandbox.spawn(sandbox.prepare_spawn(exec.as_root)?, &exec, Input::Bytes(bytes))?;
    process.status.started(&exec).await?;
    let exit = process.status.ended().await.map(|ended| ended.exit);
    let sandbox = sandbox.clone();
    blocking(move || collect_pages(&sandbox.files()?, exit)).await?
}

fn collect_pages(server: &Files, exit: Option<Exit>) -> Result<Document> {
    let read = |name: &str, limit: u64| {
        let mut bytes = Vec::new();
        let file = server.open(&format!("{WORKSPACE}/{name}"))?.file;
        file.take(limit).read_to_end(&mut bytes).map(|_| bytes).map_err(Error::provider)
    };
    let first_line =
        |name| Result::<_>::Ok(String::from_utf8_lossy(&read(name, 300)?).lines().next().map(String::from));
    let complaint = first_line("errors")?;
    match exit {
        Some(Exit::Code(0)) => {}
        Some(Exit::Code(127)) => return Err(Error::invalid("the daemon's host lacks pdftoppm; install poppler-utils")),
        _ => return Err(Error::invalid(complaint.unwrap_or(format!("it is damaged, or takes over {MEMORY} to draw")))),
    }

    let mut document = Document::default();
    let mut room = MAX_PICTURE_BYTES;
    for number in 1..=MAX_PAGES {
        let fitting = read(&format!("{number}.png"), room).ok().filter(|page| (page.len() as u64) < room);
        let Some(page) = fitting else { break };
        room -= page.len() as u64;
        document.pages.push(page);
    }
    let (shown, count) = (document.pages.len(), first_line("pages")?.unwrap_or_default());
    document.remarks.push("Only pictures of its pages are shown: no attachment, script or covered text.".into());
    document.remarks.extend((count != shown.to_string()).then(|| format!("Only {shown} of {count} pages are shown.")));
    document.remarks.extend(complaint.map(|complaint| format!("It may be drawn wrongly: {complaint}.")));
    Ok(document)
}
