//! The sandbox's network: loopback, and one rule that brings every outbound TCP connection to the daemon.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener, UdpSocket},
    os::fd::OwnedFd,
};

use anyhow::{Context, Result};

use super::netlink::{CHANGE, CREATE, attribute, message, nested, transact};
use crate::sandbox::protocol::GATEWAY;

/// The port of the egress listener. It is the only TCP port that a workload cannot bind.
const EGRESS_PORT: u16 = 1;
const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();

/// Returns the DNS socket and the listener.
pub fn set_up(socket_buffer: u64) -> Result<[OwnedFd; 2]> {
    transact(None, &routes()).context("bring loopback up")?;
    transact(Some(rustix::net::netlink::NETFILTER), &redirect()).context("add the nftables redirect")?;
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").context("open the low ports")?;
    for (setting, initial) in [("tcp_rmem", 128 << 10), ("tcp_wmem", 16 << 10)] {
        let sizes = format!("4096 {initial} {socket_buffer}");
        fs::write(format!("/proc/sys/net/ipv4/{setting}"), sizes).context("size the sockets' buffers")?;
    }
    let dns = UdpSocket::bind((GATEWAY, 53)).context("bind the DNS socket")?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, EGRESS_PORT)).context("bind the egress listener")?;
    Ok([dns.into(), listener.into()])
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

/// In a nat/output chain: `meta l4proto tcp ip daddr != { 127.0.0.0/8, GATEWAY } redirect to :EGRESS_PORT`.
/// The bare numbers are attribute types from `linux/netfilter/nf_tables.h`, named in the comments.
fn redirect() -> [Vec<u8>; 5] {
    let text = |kind, value: &str| attribute(kind, &[value.as_bytes(), &[0]].concat());
    let number = |kind, value: i32| attribute(kind, &value.to_be_bytes());
    let register = |kind| number(kind, libc::NFT_REG_1);
    // NFTA_DATA_VALUE
    let data = |kind, value: &[u8]| nested(kind, &[attribute(1, value)]);
    // NFTA_LIST_ELEM of NFTA_EXPR_{NAME, DATA}
    let expression = |name, fields: &[Vec<u8>]| nested(1, &[text(1, name), nested(2, fields)]);
    // NFTA_CMP_{SREG, OP, DATA}
    let compare = |operator, value: &[u8]| expression("cmp", &[register(1), number(2, operator), data(3, value)]);
    // NFTA_PAYLOAD_{DREG, BASE, OFFSET, LEN}
    let load_destination = |length| {
        let header = number(2, libc::NFT_PAYLOAD_NETWORK_HEADER);
        expression("payload", &[register(1), header, number(3, 16), number(4, length)])
    };
    let rule = [
        // NFTA_META_{DREG, KEY}
        expression("meta", &[register(1), number(2, libc::NFT_META_L4PROTO)]),
        compare(libc::NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]),
        load_destination(1),
        compare(libc::NFT_CMP_NEQ, &[127]),
        load_destination(4),
        compare(libc::NFT_CMP_NEQ, &GATEWAY.octets()),
        // NFTA_IMMEDIATE_{DREG, DATA}
        expression("immediate", &[register(1), data(2, &EGRESS_PORT.to_be_bytes())]),
        // NFTA_REDIR_REG_PROTO_MIN
        expression("redir", &[register(1)]),
    ];
    // NFTA_CHAIN_HOOK of NFTA_HOOK_{HOOKNUM, PRIORITY}
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT), number(2, libc::NF_IP_PRI_NAT_DST)]);

    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    let batch = |kind: i32| message(kind as u16, 0, &[&[0, 0], &subsystem.to_be_bytes()]);
    // The first attribute of a table, a chain and a rule alike is the table's name.
    let add = |kind: i32, fields: &[Vec<u8>]| {
        let family = [libc::NFPROTO_IPV4 as u8, 0, 0, 0];
        message(subsystem << 8 | kind as u16, CREATE, &[&family, &text(1, "sandboxd"), &fields.concat()])
    };
    [
        batch(libc::NFNL_MSG_BATCH_BEGIN),
        add(libc::NFT_MSG_NEWTABLE, &[]),
        // NFTA_CHAIN_{NAME, TYPE}
        add(libc::NFT_MSG_NEWCHAIN, &[text(3, "output"), text(7, "nat"), hook]),
        // NFTA_RULE_{CHAIN, EXPRESSIONS}
        add(libc::NFT_MSG_NEWRULE, &[text(2, "output"), nested(4, &rule)]),
        batch(libc::NFNL_MSG_BATCH_END),
    ]
}
