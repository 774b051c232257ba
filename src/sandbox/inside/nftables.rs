//! The sandbox's nftables rules, as netlink messages.
//!
//! The bare numbers are attribute types from `linux/netfilter/nf_tables.h`, named in the comments.

use super::netlink::{CREATE, attribute, message, nested};
use crate::sandbox::protocol::GATEWAY;

/// The expressions of one rule.
pub struct Rule(Vec<Vec<u8>>);

/// A table with one nat/output chain, which sees only the first packet of each connection. It is added whole or not at
/// all.
pub fn table(rules: &[Rule]) -> Vec<Vec<u8>> {
    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    let batch = |kind: i32| message(kind as u16, 0, &[&[0, 0], &subsystem.to_be_bytes()]);
    // The first attribute of a table, a chain and a rule alike is the table's name.
    let add = |kind: i32, fields: &[Vec<u8>]| {
        let family = [libc::NFPROTO_IPV4 as u8, 0, 0, 0];
        message(
            subsystem << 8 | kind as u16,
            CREATE | libc::NLM_F_APPEND as u16,
            &[&family, &text(1, "sandboxd"), &fields.concat()],
        )
    };
    // NFTA_CHAIN_HOOK of NFTA_HOOK_{HOOKNUM, PRIORITY}
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT), number(2, libc::NF_IP_PRI_NAT_DST)]);

    let mut messages = vec![batch(libc::NFNL_MSG_BATCH_BEGIN), add(libc::NFT_MSG_NEWTABLE, &[])];
    // NFTA_CHAIN_{NAME, TYPE}
    messages.push(add(libc::NFT_MSG_NEWCHAIN, &[text(3, "output"), text(7, "nat"), hook]));
    // NFTA_RULE_{CHAIN, EXPRESSIONS}
    messages.extend(rules.iter().map(|rule| add(libc::NFT_MSG_NEWRULE, &[text(2, "output"), nested(4, &rule.0)])));
    messages.push(batch(libc::NFNL_MSG_BATCH_END));
    messages
}

/// `OUTBOUND redirect to :PORT`.
pub fn redirect(port: u16) -> Rule {
    outbound([
        // NFTA_IMMEDIATE_{DREG, DATA}
        expression("immediate", &[register(1), data(2, &port.to_be_bytes())]),
        // NFTA_REDIR_REG_PROTO_MIN
        expression("redir", &[register(1)]),
    ])
}

/// `OUTBOUND meta mark != MARK log group GROUP drop`.
pub fn log_and_drop_unless(mark: u32, group: u16) -> Rule {
    // NFTA_IMMEDIATE_DATA of NFTA_DATA_VERDICT of NFTA_VERDICT_CODE
    let drop = nested(2, &[nested(2, &[number(1, libc::NF_DROP)])]);
    outbound([
        load_meta(libc::NFT_META_MARK),
        compare(libc::NFT_CMP_NEQ, &mark.to_ne_bytes()),
        // NFTA_LOG_GROUP
        expression("log", &[attribute(1, &group.to_be_bytes())]),
        expression("immediate", &[number(1, libc::NFT_REG_VERDICT), drop]),
    ])
}

/// `meta l4proto tcp ip daddr != { 127.0.0.0/8, GATEWAY }`, and then `rest`.
fn outbound(rest: impl IntoIterator<Item = Vec<u8>>) -> Rule {
    // NFTA_PAYLOAD_{DREG, BASE, OFFSET, LEN}
    let load_destination = |length| {
        let header = number(2, libc::NFT_PAYLOAD_NETWORK_HEADER);
        expression("payload", &[register(1), header, number(3, 16), number(4, length)])
    };
    let conditions = [
        load_meta(libc::NFT_META_L4PROTO),
        compare(libc::NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]),
        load_destination(1),
        compare(libc::NFT_CMP_NEQ, &[127]),
        load_destination(4),
        compare(libc::NFT_CMP_NEQ, &GATEWAY.octets()),
    ];
    Rule(conditions.into_iter().chain(rest).collect())
}

/// NFTA_META_{DREG, KEY}
fn load_meta(key: i32) -> Vec<u8> {
    expression("meta", &[register(1), number(2, key)])
}

/// NFTA_CMP_{SREG, OP, DATA}
fn compare(operator: i32, value: &[u8]) -> Vec<u8> {
    expression("cmp", &[register(1), number(2, operator), data(3, value)])
}

/// NFTA_LIST_ELEM of NFTA_EXPR_{NAME, DATA}
fn expression(name: &str, fields: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, fields)])
}

/// NFTA_DATA_VALUE
fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

fn register(kind: u16) -> Vec<u8> {
    number(kind, libc::NFT_REG_1)
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}
