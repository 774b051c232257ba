//! Holds a connection's handshake back until the real server has answered, so that a closed port looks closed.
//!
//! The sandbox's kernel drops the first packet of each connection, its SYN, and logs it here. To let the connection
//! through, the SYN is sent again with a mark, and is redirected to the egress's listener. To refuse it, a reset is sent.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::OwnedFd,
};

use rustix::net::SendFlags;
use tokio::net::UdpSocket;

use super::syn::Syn;
use crate::sandbox::HoldSockets;

pub struct Handshakes {
    /// A netlink socket, which is read like any other that carries datagrams.
    log: UdpSocket,
    raw: OwnedFd,
}

impl Handshakes {
    pub fn new(HoldSockets { log, raw }: HoldSockets) -> io::Result<Self> {
        let log = std::net::UdpSocket::from(log);
        log.set_nonblocking(true)?;
        Ok(Self { log: log.try_into()?, raw })
    }

    /// The next logged packet, if it is a SYN. One that is lost in a flood comes again when its client retries.
    pub async fn next(&self) -> Option<Syn> {
        let mut message = [0; 512];
        let length = self.log.recv(&mut message).await.ok()?;
        Syn::of_log_message(&message[..length])
    }

    pub fn release(&self, syn: &Syn) {
        self.send(&syn.repeated(), syn.flow.destination.ip());
    }

    pub fn refuse(&self, syn: &Syn) {
        self.send(&syn.reset(), syn.flow.client.ip());
    }

    /// A packet that cannot be sent is as good as lost.
    fn send(&self, packet: &[u8], to: &Ipv4Addr) {
        let _ = rustix::net::sendto(&self.raw, packet, SendFlags::DONTWAIT, &SocketAddrV4::new(*to, 0));
    }
}
