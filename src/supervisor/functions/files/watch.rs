//! Watching a folder, under a call of `list_files`. Changes wait in the kernel's queue until they are asked for.

use std::{
    collections::{HashMap, HashSet},
    mem::MaybeUninit,
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use rustix::fs::inotify::{self, ReadFlags};
use tokio::{
    net::unix::pipe::Receiver,
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use crate::{
    model::*,
    resources::Permit,
    sandbox::{WatchRequest, Watched},
    supervisor::{
        access::{Authorized, rights},
        gate::{Admitted, Gate, Target},
    },
};

const WATCHES_PER_SESSION: usize = 16;
const MAX_FOLDERS: usize = 16_384;
/// No further events are read for one answer once their paths have this size.
const ANSWER_BYTES: usize = 512 << 10;
const LONGEST_WAIT: Duration = Duration::from_mins(1);

/// What a running watch hands over. Its call's own task answers, so no request holds the sandbox.
struct Questions(mpsc::Sender<Question>);

struct Question {
    wait: Duration,
    answer: oneshot::Sender<Vec<FileEvent>>,
}

struct Watch<'a> {
    call: &'a Admitted<ListRequest>,
    /// Like a pipe's end, it is readable when it has something to read.
    inotify: Arc<Receiver>,
    /// The path of each watched folder, by the kernel's number for it.
    folders: HashMap<i32, String>,
    /// Counts those paths against the organization.
    room: Option<Permit>,
    /// The kernel's number for the latest move of a staged file out of its temporary name.
    replacement: Option<u32>,
}

/// Returns the call once it is pending, or once no change can be missed.
pub async fn watch_files(
    gate: &Arc<Gate>,
    target: Target<rights::WatchFiles>,
    path: WorkspacePath,
    recursive: bool,
) -> Result<Arc<ToolCall>> {
    let request = ListRequest { recursive, watches: true, ..ListRequest::everything_in(&path, 0) };
    let call = gate.call(target.with_right()?, request).await?;
    if call.reached(|call| call.state != CallState::Queued).await?.state == CallState::Running {
        call.await_handover::<Questions>().await;
    }
    call.reached(|_| true).await
}

pub async fn take_file_events(
    gate: &Gate,
    caller: &Authorized<rights::TakeFileEvents>,
    id: &Id,
    wait: Duration,
) -> Result<Vec<FileEvent>> {
    let call = gate.calls().find_for(caller, id).await?;
    if !is_watch(&call.current()) || wait > LONGEST_WAIT {
        return Err(Error::invalid("that needs the call of a WatchFiles, and a wait of a minute at most"));
    }
    let ask = async {
        let (answer, answered) = oneshot::channel();
        call.await_handover::<Questions>().await?.0.send(Question { wait, answer }).await.ok()?;
        answered.await.ok()
    };
    match ask.await {
        Some(events) => Ok(events),
        None => {
            call.over().await;
            Err(call.current().error.clone().unwrap_or_else(|| Reason::Cancelled.because("the watch has ended")))
        }
    }
}

pub(super) async fn act(call: Admitted<ListRequest>) -> Result<()> {
    let running = call.session().calls().into_iter().map(|call| call.current());
    if running.filter(|call| is_watch(call) && call.state == CallState::Running).count() > WATCHES_PER_SESSION {
        return Err(exceeded("watches_per_session", WATCHES_PER_SESSION));
    }
    let mut watch = Watch::start(&call).await?;
    let (asking, questions) = mpsc::channel(1);
    call.hand_over(Questions(asking));
    tokio::select! {
        why = call.handle().stopped() => Err(why.after_start()),
        error = watch.answer(questions) => Err(error.after_start()),
        () = sleep(call.profile()?.limits.max_command_timeout) => call.succeed(|_| {}).await,
    }
}

fn is_watch(call: &ToolCall) -> bool {
    matches!(call.request, Request::ListFiles(ListRequest { watches: true, .. }))
}

impl<'a> Watch<'a> {
    async fn start(call: &'a Admitted<ListRequest>) -> Result<Self> {
        let inotify = call.reader()?.read(|files| files.inotify()).await?;
        let inotify = Arc::new(Receiver::from_owned_fd_unchecked(inotify).map_err(Error::provider)?);
        let mut watch = Self { call, inotify, folders: HashMap::new(), room: None, replacement: None };
        watch.add(Vec::new()).await?;
        Ok(watch)
    }

    /// Answers one question after another, until the watch fails.
    async fn answer(&mut self, mut questions: mpsc::Receiver<Question>) -> Error {
        while let Some(Question { wait, mut answer }) = questions.recv().await {
            tokio::select! {
                biased;
                () = answer.closed() => continue,
                _ = timeout(wait, self.until_events()) => {}
            }
            match self.take().await {
                Ok(events) => drop(answer.send(events)),
                Err(error) => return error,
            }
        }
        Error::provider("nobody can ask for the watch's events")
    }

    async fn until_events(&self) -> std::io::Result<()> {
        let check = || match rustix::io::ioctl_fionread(&*self.inotify)? {
            0 => Err(std::io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        };
        while !self.folders.is_empty() && self.inotify.try_io(check).is_err() {
            self.inotify.readable().await?;
        }
        Ok(())
    }

    async fn take(&mut self) -> Result<Vec<FileEvent>> {
        let (mut events, arrivals) = self.read_queue()?;
        if events.is_empty() && self.folders.is_empty() {
            return Err(Reason::FileNotFound.because("the folder that was being watched has been removed"));
        } else if arrivals.is_empty() {
            return Ok(events);
        }
        // Nothing was watching a new folder as it was filled, or a staged file before it had a name.
        let paths_with = |kind| events.iter().filter(|it| it.kind == kind).map(|it| it.path.clone()).collect();
        let [created, written]: [HashSet<_>; 2] = [FileEventKind::Created, FileEventKind::Written].map(paths_with);
        for Watched { path, has_content, .. } in self.add(arrivals).await? {
            let missed = [
                (!created.contains(&path)).then_some(FileEventKind::Created),
                (has_content && !written.contains(&path)).then_some(FileEventKind::Written),
            ];
            events.extend(missed.into_iter().flatten().map(|kind| FileEvent { kind, path: path.clone() }));
        }
        Ok(events)
    }

    /// The events that the kernel has, and the paths of the new files and folders among them.
    fn read_queue(&mut self) -> Result<(Vec<FileEvent>, Vec<String>)> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let inotify = self.inotify.clone();
        let mut queue = inotify::Reader::new(inotify.as_fd(), &mut buffer);
        let (mut events, mut arrivals, mut bytes) = (Vec::<FileEvent>::new(), Vec::new(), 0);
        while bytes < ANSWER_BYTES || !queue.is_buffer_empty() {
            let Ok(raw) = queue.next() else { break };
            let flags = raw.events();
            bytes += 64;
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(Reason::FileChanged.because("more changed than the watch could keep; ask more often"));
            }
            let Some(event) = self.translate(&raw) else { continue };
            let is_folder = flags.contains(ReadFlags::ISDIR);
            if event.kind == FileEventKind::Created && (is_folder || flags.contains(ReadFlags::CREATE)) {
                arrivals.push(event.path.clone());
            } else if event.kind == FileEventKind::MovedAway && is_folder {
                self.forget(&event.path);
            }
            bytes += event.path.len();
            events.push(event);
        }
        Ok((events, arrivals))
    }

    /// Staging a file over another gives one `Written`, and nothing about its temporary name.
    fn translate(&mut self, raw: &inotify::Event) -> Option<FileEvent> {
        let flags = raw.events();
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&raw.wd());
        }
        let name = raw.file_name()?.to_string_lossy();
        // The kernel calls a file that has no name yet by the number of its inode.
        let is_unnamed = || name.strip_prefix('#').is_some_and(|inode| inode.parse::<u64>().is_ok());
        if name.starts_with(STAGING_PREFIX) {
            self.replacement = Some(raw.cookie());
            return None;
        } else if flags.contains(ReadFlags::ATTRIB) && is_unnamed() {
            return None;
        }
        let kinds = [
            (ReadFlags::CREATE | ReadFlags::MOVED_TO, FileEventKind::Created),
            (ReadFlags::MODIFY, FileEventKind::Written),
            (ReadFlags::DELETE, FileEventKind::Removed),
            (ReadFlags::MOVED_FROM, FileEventKind::MovedAway),
            (ReadFlags::ATTRIB, FileEventKind::Attributes),
        ];
        let kind = match flags.contains(ReadFlags::MOVED_TO) && self.replacement == Some(raw.cookie()) {
            true => FileEventKind::Written,
            false => kinds.into_iter().find(|(wanted, _)| flags.intersects(*wanted))?.1,
        };
        let folder = self.folders.get(&raw.wd())?;
        Some(FileEvent { kind, path: if folder.is_empty() { name.into() } else { format!("{folder}/{name}") } })
    }

    /// Stops watching a folder, and those beneath it.
    fn forget(&mut self, folder: &str) {
        for (number, _) in self.folders.extract_if(|_, path| std::path::Path::new(path).starts_with(folder)) {
            let _ = inotify::remove_watch(&*self.inotify, number);
        }
    }

    async fn add(&mut self, arrivals: Vec<String>) -> Result<Vec<Watched>> {
        let ListRequest { path, recursive, .. } = &self.call.request;
        let asked = WatchRequest { top: path.to_string(), recursive: *recursive, arrivals };
        let inotify = self.inotify.clone();
        let found = self.call.reader()?.read(move |files| files.watch(inotify.as_fd(), &asked)).await?;
        self.folders.extend(found.iter().filter_map(|it| Some((it.number?, it.path.clone()))));
        if self.folders.len() > MAX_FOLDERS {
            return Err(Error::invalid(format_args!("a watch covers at most {MAX_FOLDERS} folders")));
        }
        self.room = None;
        self.room = Some(self.call.session().account.keep_unsent(self.folders.values().map(|it| it.len() + 32).sum())?);
        Ok(found)
    }
}
