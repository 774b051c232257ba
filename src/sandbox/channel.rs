//! Typed, bounded messages with descriptors, over a Unix socket.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{fs::FileExt, net::UnixStream},
    },
    time::Duration,
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::{Serialize, de::DeserializeOwned};

const MAX_MESSAGE: usize = 4 << 20;
const MAX_FILE_MESSAGE: u64 = 128 << 20;
const FD_SPACE: usize = rustix::cmsg_space!(ScmRights(64));

pub struct Channel(UnixStream);

impl Channel {
    /// Makes a channel. Returns our end, on which each call times out after `patience`, and the peer's end.
    pub fn pair(patience: Duration) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(patience))?;
        ours.set_write_timeout(Some(patience))?;
        Ok((Self(ours), theirs.into()))
    }

    /// From now on a full channel is an error, not a wait.
    pub fn never_block(&self) -> io::Result<()> {
        self.0.set_nonblocking(true)
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_le_bytes());

        let mut space = [MaybeUninit::uninit(); FD_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let data = [IoSlice::new(&frame)];
        let sent = rustix::io::retry_on_intr(|| sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL))?;
        (&self.0).write_all(&frame[sent..])
    }

    /// Fails with `UnexpectedEof` once the other side has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut header = [0; 4];
        let mut space = [MaybeUninit::uninit(); FD_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut header)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        (&self.0).read_exact(&mut header[received.bytes..])?;

        let length = u32::from_le_bytes(header) as usize;
        if length > MAX_MESSAGE {
            return Err(io::Error::other(format!("a message of {length} bytes is over the limit")));
        }
        let mut body = vec![0; length];
        (&self.0).read_exact(&mut body)?;
        Ok((postcard::from_bytes(&body).map_err(io::Error::other)?, fds))
    }
}

/// Takes the `N` descriptors that a message starts with.
pub fn take<const N: usize>(fds: &mut Vec<OwnedFd>) -> io::Result<[OwnedFd; N]> {
    take_some(fds, N)?.try_into().map_err(|_| io::ErrorKind::InvalidData.into())
}

pub fn take_some(fds: &mut Vec<OwnedFd>, count: usize) -> io::Result<Vec<OwnedFd>> {
    let taken: Vec<_> = fds.drain(..count.min(fds.len())).collect();
    if taken.len() == count { Ok(taken) } else { Err(io::Error::other("a message came without its descriptors")) }
}

/// A file in memory that holds a value which may be too large for a message.
pub fn to_file(value: &impl Serialize) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("message", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all_at(&postcard::to_stdvec(value).map_err(io::Error::other)?, 0)?;
    Ok(file)
}

pub fn from_file<T: DeserializeOwned>(file: OwnedFd) -> io::Result<T> {
    let file = File::from(file);
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_FILE_MESSAGE) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
