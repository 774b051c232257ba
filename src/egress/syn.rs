//! Reads the first packet of a connection, and makes the packets that answer it.

use std::net::{Ipv4Addr, SocketAddrV4};

/// A netlink header, and netfilter's own.
const LOG_HEADER: usize = 20;
const IP_HEADER: usize = 20;
const TCP_HEADER: usize = 20;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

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

impl Syn {
    /// The packet in a message of netfilter's log, if it is a SYN.
    pub fn of_log_message(message: &[u8]) -> Option<Self> {
        let packet = logged_packet(message)?;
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

    /// The same SYN, to be sent again.
    pub fn repeated(&self) -> Vec<u8> {
        packet(self.flow.client.ip(), self.flow.destination.ip(), self.tcp_header.clone())
    }

    /// The packet that refuses it.
    pub fn reset(&self) -> Vec<u8> {
        let Self { flow, tcp_header } = self;
        let sequence = u32::from_be_bytes([tcp_header[4], tcp_header[5], tcp_header[6], tcp_header[7]]);
        let mut reset = vec![0; TCP_HEADER];
        reset[0..2].copy_from_slice(&flow.destination.port().to_be_bytes());
        reset[2..4].copy_from_slice(&flow.client.port().to_be_bytes());
        reset[8..12].copy_from_slice(&sequence.wrapping_add(1).to_be_bytes());
        reset[12] = (TCP_HEADER as u8 / 4) << 4;
        reset[13] = RST | ACK;
        packet(flow.destination.ip(), flow.client.ip(), reset)
    }
}

/// The kernel fills in the IP header's length and checksum.
fn packet(from: &Ipv4Addr, to: &Ipv4Addr, mut segment: Vec<u8>) -> Vec<u8> {
    const TCP: u8 = libc::IPPROTO_TCP as u8;
    let addresses = [from.octets(), to.octets()].concat();
    segment[16..18].fill(0);
    let sum = checksum(&[&addresses[..], &[0, TCP, 0, segment.len() as u8], &segment].concat());
    segment[16..18].copy_from_slice(&sum.to_be_bytes());
    [&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, TCP, 0, 0][..], &addresses, &segment].concat()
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
