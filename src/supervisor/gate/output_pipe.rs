//! The daemon's end of a command's stdout or stderr.
//!
//! Even a read that does not block takes the pipe's lock, which a writer holds while it waits for memory or for the
//! processor. So a pipe that still has a writer is read only on a thread of its session's.

use std::{io::ErrorKind, sync::Arc};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::unix::pipe::Receiver;

use crate::{
    model::Result,
    resources::{Account, Work},
};

const CHUNK: usize = 256 << 10;
/// More than a terminal buffers. A terminal reports only part of what it holds, so its size cannot be asked for.
const TERMINAL_BUFFER: usize = 128 << 10;

pub struct OutputPipe {
    receiver: Arc<Receiver>,
    account: Account,
    is_terminal: bool,
}

impl OutputPipe {
    pub fn new(receiver: Receiver, account: Account, is_terminal: bool) -> Self {
        Self { receiver: receiver.into(), account, is_terminal }
    }

    pub fn has_data(&self) -> bool {
        self.state().contains(PollFlags::IN)
    }

    pub(super) async fn readable(&self) -> std::io::Result<()> {
        self.receiver.readable().await
    }

    /// Some of what the pipe holds, which may be nothing. `None` is its end.
    pub(super) async fn take_some(&self) -> Result<Option<Vec<u8>>> {
        self.read(|receiver| {
            let mut data = Vec::with_capacity(waiting(receiver).clamp(1, CHUNK));
            match receiver.try_read_buf(&mut data) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Some(data),
                Ok(0) | Err(_) => None,
                Ok(_) => Some(data),
            }
        })
        .await
    }

    /// All that the pipe holds now. It is read without tokio, which may not have heard yet that there is anything.
    pub(super) async fn take_rest(&self) -> Result<Vec<u8>> {
        let is_terminal = self.is_terminal;
        self.read(move |receiver| {
            let mut rest = vec![0; if is_terminal { TERMINAL_BUFFER } else { waiting(receiver) }];
            let mut length = 0;
            while let Ok(more @ 1..) = rustix::io::read(receiver, &mut rest[length..]) {
                length += more;
            }
            rest.truncate(length);
            rest
        })
        .await
    }

    async fn read<T: Send + 'static>(&self, read: impl FnOnce(&Receiver) -> T + Send + 'static) -> Result<T> {
        if self.state().contains(PollFlags::HUP) {
            return Ok(read(&self.receiver));
        }
        let receiver = self.receiver.clone();
        self.account.run(Work::Short, move || read(&receiver)).await
    }

    /// Polling takes no lock.
    fn state(&self) -> PollFlags {
        let mut pipe = [PollFd::new(&*self.receiver, PollFlags::IN)];
        let _ = poll(&mut pipe, Some(&Timespec::default()));
        pipe[0].revents()
    }
}

/// How many bytes a pipe holds.
fn waiting(receiver: &Receiver) -> usize {
    rustix::io::ioctl_fionread(receiver).unwrap_or(0) as usize
}
