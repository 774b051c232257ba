//! Counts the memory in a sandbox's TCP and UDP sockets, and their use.
//!
//! A cgroup's limit is not enough. The kernel lets every socket have one packet whatever the limit, and it charges
//! nobody for a connection that has not been accepted yet.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
};

/// What an empty socket takes, with its inode and its file.
const EMPTY_SOCKET: u64 = 4096;
/// The two DNS sockets and the egress listener.
const OWN_SOCKETS: u64 = 3;
const TIME_WAIT: &str = "06";

/// The size up to which a TCP buffer grows by itself. Hundreds of stalled connections then stay within the limit.
pub fn largest_buffer(memory_limit: u64) -> u64 {
    (memory_limit / 1024).clamp(128 << 10, 4 << 20)
}

/// The bytes that all the sockets of the host hold, in any namespace. It is far cheaper to read than a sandbox's.
pub fn socket_memory_of_host() -> u64 {
    let summary = fs::read_to_string("/proc/net/sockstat").unwrap_or_default();
    let pages = figure(&summary, "TCP:", "mem") + figure(&summary, "UDP:", "mem");
    pages * rustix::param::page_size() as u64 + figure(&summary, "TCP:", "alloc") * EMPTY_SOCKET
}

/// How many connections have been opened, and datagrams sent, in the network namespace of this process.
pub fn attempts(pid: i32) -> Option<u64> {
    // Each protocol has a row of names, and then a row of numbers. TCP's count IPv6 too.
    let table = fs::read_to_string(format!("/proc/{pid}/net/snmp")).ok()?;
    let counter = |protocol: &str, name: &str| {
        let mut rows = table.lines().filter(|row| row.starts_with(protocol)).map(str::split_whitespace);
        rows.next()?.zip(rows.next()?).find(|(own, _)| *own == name)?.1.parse::<u64>().ok()
    };
    let of_ipv6 = fs::read_to_string(format!("/proc/{pid}/net/snmp6")).unwrap_or_default();
    let of_ipv6 = of_ipv6.lines().find_map(|row| row.strip_prefix("Udp6OutDatagrams")?.trim().parse().ok());
    Some(counter("Tcp:", "ActiveOpens")? + counter("Udp:", "OutDatagrams")? + of_ipv6.unwrap_or(0))
}

/// Whether the sockets in the network namespace of this process hold more than half of the memory limit.
pub fn hold_too_much(pid: i32, memory_limit: u64) -> bool {
    let path = |name: &str| format!("/proc/{pid}/net/{name}");
    let summary = ["sockstat", "sockstat6"].map(|name| fs::read_to_string(path(name)).unwrap_or_default()).concat();
    let in_use = |table: &str| figure(&summary, &format!("{}:", table.to_uppercase()), "inuse");
    let tables = ["tcp", "udp", "tcp6", "udp6"];
    if tables.into_iter().map(in_use).sum::<u64>() <= OWN_SOCKETS {
        return false;
    }
    let files = tables.into_iter().filter(|table| in_use(table) > 0).flat_map(|table| File::open(path(table)));
    let rows = files.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let mut total = 0;
    rows.filter_map(|row| held_by(&row)).any(|bytes| {
        total += bytes;
        total > memory_limit / 2
    })
}

/// The bytes that the socket in one row of a table such as /proc/net/tcp holds.
fn held_by(row: &str) -> Option<u64> {
    let mut fields = row.split_whitespace().skip(3);
    fields.next().filter(|state| *state != TIME_WAIT)?;
    let (unsent, unread) = fields.next()?.split_once(':')?;
    Some(EMPTY_SOCKET + u64::from_str_radix(unsent, 16).ok()? + u64::from_str_radix(unread, 16).ok()?)
}

/// The number after `name`, in the line of a summary that starts with `protocol`.
fn figure(summary: &str, protocol: &str, name: &str) -> u64 {
    let line = summary.lines().find(|line| line.starts_with(protocol)).unwrap_or_default();
    line.split(' ').skip_while(|word| *word != name).nth(1).and_then(|number| number.parse().ok()).unwrap_or(0)
}
