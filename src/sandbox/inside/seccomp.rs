//! The system-call filters.
//!
//! The allowlist is long and slow to load, so the launcher loads it once and every init inherits it. It includes the
//! calls that build a sandbox, which init then takes away with two short filters. The strictest answer wins.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    apply_filter,
};

use super::syscalls;

const NEW_NAMESPACES: [i32; 7] = [
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWNS,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWUTS,
    libc::CLONE_NEWCGROUP,
];

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// The filters that init adds last, compiled once in the launcher.
pub struct Refusals([BpfProgram; 2]);

/// Installs the allowlist. Any other call fails with ENOSYS, as on an older kernel, so programs fall back. That covers
/// `clone3`, whose flags a filter cannot read, `io_uring`, `bpf`, keyrings, modules, and every x32 number.
pub fn install_allowlist() -> Result<()> {
    let allowed = [syscalls::ORDINARY, syscalls::LEGACY, syscalls::SET_UP].concat();
    let rules = allowed.into_iter().map(|call| (call, Vec::new())).collect();
    let program = compile(rules, SeccompAction::Errno(libc::ENOSYS as u32), SeccompAction::Allow)?;
    apply_filter(&program).context("load the allowlist")?;
    let program = compile(splices_that_wait()?, SeccompAction::Allow, SeccompAction::Errno(libc::EINVAL as u32))?;
    apply_filter(&program).context("load the filter on splices")
}

/// The kernel keeps a pipe locked while a splice to or from it waits for a socket, and the daemon's next use of that pipe
/// would hang. So only a source that has offsets, such as a file, may be spliced. On EINVAL programs copy instead.
fn splices_that_wait() -> Result<Rules> {
    let without_offset = |argument| anyhow::Ok(vec![rule(&[(argument, SeccompCmpOp::Eq, 0)])?]);
    Ok([(libc::SYS_splice, without_offset(1)?), (libc::SYS_sendfile, without_offset(2)?)].into())
}

impl Refusals {
    pub fn compile() -> Result<Self> {
        let refusing = |rules, errno: i32| compile(rules, SeccompAction::Allow, SeccompAction::Errno(errno as u32));
        Ok(Self([refusing(not_permitted()?, libc::EPERM)?, refusing(unusual_sockets()?, libc::EAFNOSUPPORT)?]))
    }

    pub fn install(&self) -> Result<()> {
        self.0.iter().try_for_each(|program| apply_filter(program)).context("load the filters")
    }
}

fn not_permitted() -> Result<Rules> {
    use SeccompCmpOp::{Eq, MaskedEq};
    let mut rules: Rules = syscalls::SET_UP.iter().map(|&call| (call, Vec::new())).collect();
    let with_any = |flags: &[i32]| -> Result<Vec<_>> {
        flags.iter().map(|&flag| rule(&[(0, MaskedEq(flag as u64), flag)])).collect()
    };
    rules.insert(libc::SYS_clone, with_any(&NEW_NAMESPACES)?);
    rules.insert(libc::SYS_unshare, with_any(&[&NEW_NAMESPACES[..], &[libc::CLONE_NEWTIME]].concat())?);
    // Refuse `prlimit` on init. Under a rootless daemon it has the commands' uid, so they could starve it.
    rules.insert(libc::SYS_prlimit64, vec![rule(&[(0, Eq, 1)])?]);
    // Refuse the ioctls that inject input into a terminal.
    let typing = [libc::TIOCSTI, libc::TIOCLINUX].map(|request| rule(&[(1, Eq, request as i32)]));
    rules.insert(libc::SYS_ioctl, typing.into_iter().collect::<Result<_>>()?);
    Ok(rules)
}

/// Refuses all but the common socket families. The others reach rarely used kernel code, and AF_VSOCK leaves the
/// network namespace altogether. Of IP's protocols only TCP and UDP are left, whose buffers can be counted.
fn unusual_sockets() -> Result<Rules> {
    use SeccompCmpOp::{Eq, MaskedEq, Ne};
    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|family| (0, Ne, family));
    let netlink = [(0, Eq, libc::AF_NETLINK), (2, Ne, libc::NETLINK_ROUTE), (2, Ne, libc::NETLINK_SOCK_DIAG)];
    let mut refused = vec![rule(&families)?, rule(&netlink)?];
    // ICMP is left to the kernel, which refuses it with the error that `ping` expects.
    let usual = [0, libc::IPPROTO_TCP, libc::IPPROTO_UDP, libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6];
    for family in [libc::AF_INET, libc::AF_INET6].map(|family| (0, Eq, family)) {
        refused.push(rule(&[&[family.clone()][..], &usual.map(|protocol| (2, Ne, protocol))].concat())?);
        // With no protocol given, these types mean SCTP and DCCP.
        for kind in [libc::SOCK_SEQPACKET, libc::SOCK_DCCP] {
            refused.push(rule(&[family.clone(), (1, MaskedEq(0xF), kind)])?);
        }
    }
    Ok([(libc::SYS_socket, refused.clone()), (libc::SYS_socketpair, refused)].into())
}

/// Compares the low 32 bits of each argument. That is all of an `int`, and for a null pointer it errs toward refusing.
fn rule(conditions: &[(u8, SeccompCmpOp, i32)]) -> Result<SeccompRule> {
    let conditions = conditions.iter().map(|(argument, comparison, value)| {
        SeccompCondition::new(*argument, SeccompCmpArgLen::Dword, comparison.clone(), *value as u64)
    });
    Ok(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?)
}

fn compile(rules: Rules, otherwise: SeccompAction, on_match: SeccompAction) -> Result<BpfProgram> {
    Ok(SeccompFilter::new(rules, otherwise, on_match, std::env::consts::ARCH.try_into()?)?.try_into()?)
}
