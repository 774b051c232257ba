//! Just enough netlink to send a few fixed requests and check their acknowledgements.

use std::{io, os::fd::OwnedFd};

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

pub const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_ACK) as u16;
pub const CHANGE: u16 = libc::NLM_F_ACK as u16;
const HEADER: usize = 16;

/// A request, whose `parts` are its fixed header and then its attributes.
pub fn message(kind: u16, flags: u16, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = (HEADER + body.len()) as u32;
    let flags = flags | libc::NLM_F_REQUEST as u16;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

pub fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?)
}

/// Sends `messages` as one datagram, and returns the first error. The kernel has answered all of them by the time that
/// the sending returns. Every answer is read, so the socket can be used again.
pub fn transact(socket: &OwnedFd, messages: &[Vec<u8>]) -> io::Result<()> {
    send(socket, &messages.concat(), SendFlags::empty())?;
    let mut outcome = Ok(());
    for _ in messages.iter().filter(|message| u16::from_ne_bytes([message[6], message[7]]) & CHANGE != 0) {
        let mut reply = [0; HEADER + 4];
        if let Err(missing) = recv(socket, &mut reply, RecvFlags::DONTWAIT) {
            return outcome.and(Err(missing.into()));
        }
        let [.., a, b, c, d] = reply;
        if let error @ ..0 = i32::from_ne_bytes([a, b, c, d]) {
            outcome = outcome.and(Err(io::Error::from_raw_os_error(-error)));
        }
    }
    outcome
}
