//! The sandbox's network: loopback, and the rules that bring every outbound TCP connection to the daemon.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener, UdpSocket},
    os::fd::OwnedFd,
};

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt::Mark};
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, netlink::NETFILTER, socket_with};

use super::{
    netlink::{self, CHANGE, CREATE, attribute, message, transact},
    nftables,
};
use crate::sandbox::protocol::GATEWAY;

/// The port of the egress listener. It and that of DNS are the only ports that a workload cannot bind.
const EGRESS_PORT: u16 = 1;
const DNS_PORT: u16 = 53;
const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();
const LOG_GROUP: u16 = 0;
/// The mark of a packet that the daemon has let through. No workload has the capability to set one.
const RELEASED: u32 = 1;
/// The longest IP and TCP headers together.
const HEADER_BYTES: u32 = 120;

/// Returns the descriptors that [`NetworkSockets`](crate::sandbox::NetworkSockets) is made of, in its order, and
/// whether connections are held.
pub fn set_up(socket_buffer: u64) -> Result<(Vec<OwnedFd>, bool)> {
    transact(&netlink::open(None)?, &routes()).context("bring loopback up")?;
    let netfilter = netlink::open(Some(NETFILTER))?;
    let hold = hold_connections(&netfilter).ok();
    let is_held = hold.is_some();
    if !is_held {
        transact(&netfilter, &nftables::table(&[nftables::redirect(EGRESS_PORT)]))
            .context("add the nftables redirect")?;
    }
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").context("open the low ports")?;
    for (setting, initial) in [("tcp_rmem", 128 << 10), ("tcp_wmem", 16 << 10)] {
        let sizes = format!("4096 {initial} {socket_buffer}");
        fs::write(format!("/proc/sys/net/ipv4/{setting}"), sizes).context("size the sockets' buffers")?;
    }
    let dns = UdpSocket::bind((GATEWAY, DNS_PORT)).context("bind the DNS socket")?;
    let dns_listener = TcpListener::bind((GATEWAY, DNS_PORT)).context("bind the DNS listener")?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, EGRESS_PORT)).context("bind the egress listener")?;
    let sockets = [dns.into(), dns_listener.into(), listener.into()];
    Ok((sockets.into_iter().chain(hold.into_iter().flatten()).collect(), is_held))
}

/// Has the kernel hand each connection's first packet to the daemon, and redirect only those that the daemon sends
/// back. Returns the sockets for both. It fails, having added no rule, on a kernel that cannot log packets.
fn hold_connections(netfilter: &OwnedFd) -> Result<[OwnedFd; 2]> {
    let log = netlink::open(Some(NETFILTER))?;
    transact(&log, &[subscription()])?;
    rustix::net::sockopt::set_socket_recv_buffer_size(&log, 1 << 20)?;
    let raw = socket_with(AddressFamily::INET, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?;
    setsockopt(&raw, Mark, &RELEASED)?;
    let rules = [nftables::log_and_drop_unless(RELEASED, LOG_GROUP), nftables::redirect(EGRESS_PORT)];
    transact(netfilter, &nftables::table(&rules))?;
    Ok([log, raw])
}

/// Asks for the headers of each logged packet, at once.
fn subscription() -> Vec<u8> {
    let kind = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16;
    let mode = [&HEADER_BYTES.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]].concat();
    let settings = [
        attribute(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]),
        attribute(libc::NFULA_CFG_MODE as u16, &mode),
        attribute(libc::NFULA_CFG_QTHRESH as u16, &1u32.to_be_bytes()),
    ];
    message(kind, CHANGE, &[&[0, 0], &LOG_GROUP.to_be_bytes(), &settings.concat()])
}

/// `ip link set lo up`, `ip address add GATEWAY dev lo` and `ip route add default dev lo src GATEWAY`.
/// Without an address outside 127/8, `getaddrinfo` would not even ask for names.
fn routes() -> [Vec<u8>; 3] {
    let inet = libc::AF_INET as u8;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    let gateway = GATEWAY.octets();
    let route = [inet, 0, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
    let via = [attribute(libc::RTA_OIF, &LOOPBACK_INDEX), attribute(libc::RTA_PREFSRC, &gateway)].concat();
    [
        message(libc::RTM_SETLINK, CHANGE, &[&[0; 4], &LOOPBACK_INDEX, &up, &up]),
        message(
            libc::RTM_NEWADDR,
            CREATE,
            &[&[inet, 32, 0, 0], &LOOPBACK_INDEX, &attribute(libc::IFA_LOCAL, &gateway)],
        ),
        message(libc::RTM_NEWROUTE, CREATE, &[&route, &[0; 4], &via]),
    ]
}
