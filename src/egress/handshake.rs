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

use crate::sandbox::HoldSockets;

/// A netlink header, and netfilter's own.
const LOG_HEADER: usize = 20;
const IP_HEADER: usize = 20;
const TCP_HEADER: usize = 20;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

pub struct Handshakes {
    /// A netlink socket, which is read like any other that carries datagrams.
    log: UdpSocket,
    raw: OwnedFd,
}

/// The two ends of a connection, as its client sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub client: SocketAddrV4,
    pub destination: SocketAddrV4,
}

/// A SYN that is being held.
pub struct Syn {
    pub flow: Flow,
    /// With its options. Any data that came with it is sent again by the client.
    tcp_header: Vec<u8>,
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
        Syn::parse(logged_packet(&message[..length])?)
    }

    pub fn release(&self, syn: &Syn) {
        self.send(syn.flow.client.ip(), syn.flow.destination.ip(), syn.tcp_header.clone());
    }

    pub fn refuse(&self, Syn { flow, tcp_header }: &Syn) {
        let sequence = u32::from_be_bytes([tcp_header[4], tcp_header[5], tcp_header[6], tcp_header[7]]);
        let mut reset = vec![0; TCP_HEADER];
        reset[0..2].copy_from_slice(&flow.destination.port().to_be_bytes());
        reset[2..4].copy_from_slice(&flow.client.port().to_be_bytes());
        reset[8..12].copy_from_slice(&sequence.wrapping_add(1).to_be_bytes());
        reset[12] = (TCP_HEADER as u8 / 4) << 4;
        reset[13] = RST | ACK;
        self.send(flow.destination.ip(), flow.client.ip(), reset);
    }

    /// The kernel fills in the IP header's length and checksum. A packet that cannot be sent is as good as lost.
    fn send(&self, from: &Ipv4Addr, to: &Ipv4Addr, mut segment: Vec<u8>) {
        const TCP: u8 = libc::IPPROTO_TCP as u8;
        let addresses = [from.octets(), to.octets()].concat();
        segment[16..18].fill(0);
        let sum = checksum(&[&addresses[..], &[0, TCP, 0, segment.len() as u8], &segment].concat());
        segment[16..18].copy_from_slice(&sum.to_be_bytes());
        let packet = [&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, TCP, 0, 0][..], &addresses, &segment].concat();
        let _ = rustix::net::sendto(&self.raw, &packet, SendFlags::DONTWAIT, &SocketAddrV4::new(*to, 0));
    }
}

impl Syn {
    fn parse(packet: &[u8]) -> Option<Self> {
        let ip = packet.first_chunk::<IP_HEADER>()?;
        let segment = packet.get(usize::from(ip[0] & 0xF) * 4..)?;
        let tcp = segment.first_chunk::<TCP_HEADER>().filter(|tcp| tcp[13] & (SYN | RST | ACK) == SYN)?;
        let end = |address: usize, port: usize| {
            let address = Ipv4Addr::new(ip[address], ip[address + 1], ip[address + 2], ip[address + 3]);
            SocketAddrV4::new(address, u16::from_be_bytes([tcp[port], tcp[port + 1]]))
        };
        let tcp_header = segment.get(..TCP_HEADER.max(usize::from(tcp[12] >> 4) * 4))?.into();
        Some(Self { flow: Flow { client: end(12, 0), destination: end(16, 2) }, tcp_header })
    }
}

/// The attribute of a log message that holds the packet.
fn logged_packet(message: &[u8]) -> Option<&[u8]> {
    let mut attributes = message.get(LOG_HEADER..)?;
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if i32::from(u16::from_ne_bytes([c, d])) == libc::NFULA_PAYLOAD {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// RFC 1071's checksum, of an even number of bytes.
fn checksum(bytes: &[u8]) -> u16 {
    let add = |sum: u16, word: &[u8; 2]| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*word));
        sum + u16::from(carry)
    };
    !bytes.as_chunks().0.iter().fold(0, add)
}
