//! Users, capabilities, resource limits and Landlock.

use std::{fs, io, path::PathBuf};

use anyhow::{Context, Result, bail};
use caps::{CapSet, Capability, CapsHashSet};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, LandlockStatus, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, Scope,
};
use nix::unistd::{Gid, Uid, getgid, getuid, setgroups, setresgid, setresuid};
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit};

use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::{
    model::USER,
    sandbox::protocol::{Ids, Setup},
};

/// Linux 5.19. The first ABI could not allow a rename from one directory to another.
const OLDEST_LANDLOCK: ABI = ABI::V2;
const NEWEST_LANDLOCK: ABI = ABI::V10;

const ROOT: Ids = Ids { uid: 0, gid: 0 };

/// The capabilities that a package manager needs in a writable root. They cover only the session's own
/// files and processes.
const ROOT_CAPABILITIES: [Capability; 7] = {
    use Capability::*;
    [CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID, CAP_KILL, CAP_SETGID, CAP_SETUID]
};

/// Whether commands may run as root. The bounding set is empty unless the root is writable.
fn has_capabilities_for_root() -> bool {
    caps::has_cap(None, CapSet::Bounding, Capability::CAP_CHOWN).unwrap_or(false)
}

pub fn check_root_is_allowed() -> io::Result<()> {
    if has_capabilities_for_root() { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EPERM)) }
}

/// Under a rootless daemon the namespace has one id, and init already is the sandbox's user.
fn is_rootless() -> bool {
    getuid().as_raw() == USER
}

/// Switches init to the namespace's root, which is unprivileged on the host, and makes it non-dumpable.
pub fn leave_the_daemons_user() -> Result<()> {
    if !is_rootless() {
        setgroups(&[]).context("leave the daemon's groups")?;
        set_ids(ROOT, ROOT).context("become the namespace's root")?;
    }
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Permanently switches to the sandbox's user. Giving up root's ids also drops the last capabilities.
pub fn become_user(user: Ids) -> io::Result<()> {
    if user.uid == ROOT.uid {
        check_root_is_allowed()?;
    } else if has_capabilities_for_root() {
        caps::clear(None, CapSet::Bounding).map_err(io::Error::other)?;
    }
    set_ids(user, user)?;
    // The process still has init's descriptors, which a command must not reach before `execve` closes them.
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Takes the sandbox user's effective ids but keeps the real ones, so that commands cannot signal this process.
pub fn act_as_user(user: Ids) -> io::Result<()> {
    set_ids(Ids { uid: getuid().as_raw(), gid: getgid().as_raw() }, user)?;
    // A change of user resets the dumpable flag to the host's `fs.suid_dumpable`, so clear it again.
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

fn set_ids(real: Ids, effective: Ids) -> io::Result<()> {
    setresgid(Gid::from_raw(real.gid), Gid::from_raw(effective.gid), Gid::from_raw(real.gid))?;
    Ok(setresuid(Uid::from_raw(real.uid), Uid::from_raw(effective.uid), Uid::from_raw(real.uid))?)
}

/// Limits what this user namespace may take of its owner's quotas. It needs /proc/sys to be writable still.
pub fn set_kernel_quotas(quotas: &[(String, u64)]) -> Result<()> {
    let set = |(name, value): &(String, u64)| fs::write(format!("/proc/sys/user/{name}"), value.to_string());
    quotas.iter().try_for_each(set).context("set the per-user quotas")
}

pub fn set_resource_limits() -> Result<()> {
    let fixed = |value| Rlimit { current: Some(value), maximum: Some(value) };
    // Cap the descriptor limit, since some programs close every descriptor up to it, one by one.
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(65_536);
    setrlimit(Resource::Nofile, fixed(descriptors))?;
    Ok(setrlimit(Resource::Core, fixed(0))?)
}

/// Lets this process read what the session's user or root owns, whatever its mode. It has no effect on the host's files,
/// whose owners have no id in this namespace.
pub fn override_read_permissions() -> io::Result<()> {
    caps::raise(None, CapSet::Effective, Capability::CAP_DAC_READ_SEARCH).map_err(io::Error::other)
}

/// Drops all capabilities but those that init needs to set its children's user. `CAP_DAC_READ_SEARCH`
/// stays permitted, so that a review can read files whatever their modes. It is not in the bounding
/// set, so no program has it after `execve`.
pub fn drop_capabilities(writable_root: bool) -> Result<()> {
    let for_root = if writable_root { &ROOT_CAPABILITIES[..] } else { &[] };
    // By number, since the kernel may have some that the crate does not name.
    for number in (0..64).filter(|number| !for_root.iter().any(|kept| kept.index() == *number)) {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << number)) {
            Err(rustix::io::Errno::INVAL) => break,
            other => other?,
        }
    }
    let mut kept = match (is_rootless(), writable_root) {
        (true, _) => CapsHashSet::new(),
        (_, false) => [Capability::CAP_SETUID, Capability::CAP_SETGID].into(),
        (_, true) => for_root.iter().copied().chain([Capability::CAP_SETPCAP]).collect(),
    };
    caps::set(None, CapSet::Effective, &kept)?;
    kept.insert(Capability::CAP_DAC_READ_SEARCH);
    Ok(caps::set(None, CapSet::Permitted, &kept)?)
}

/// Whatever the mounts allow, confines writing to the scratch directories, and executing to those and the image.
/// A writable root is all scratch. Also sets `no_new_privs`. Returns the ABI in force.
pub fn apply_landlock(setup: &Setup) -> Result<u8> {
    let everything = AccessFs::from_all(NEWEST_LANDLOCK);
    let existing_files = AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev;
    let scratch = everything & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    let mut rules: Vec<(PathBuf, _)> = vec![
        ("/".into(), if setup.writable_root { scratch } else { AccessFs::ReadFile | AccessFs::ReadDir }),
        ("/dev".into(), existing_files),
        ("/dev/shm".into(), scratch & !AccessFs::Execute),
        ("/proc".into(), existing_files),
    ];
    rules.extend(setup.folders().into_iter().map(|folder| (folder, scratch)));
    rules.extend((!setup.writable_root).then(|| ("/run".into(), scratch & !AccessFs::Execute)));
    for entry in fs::read_dir("/")? {
        let path = entry?.path();
        if !path.is_symlink() && !["/dev", "/proc", "/run", "/sys"].map(PathBuf::from).contains(&path) {
            rules.push((path, AccessFs::Execute.into()));
        }
    }

    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(OLDEST_LANDLOCK))
        .context("the kernel has no Landlock of ABI 2 or later")?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(everything)?
        .scope(Scope::from_all(NEWEST_LANDLOCK))?
        .create()?;
    for (path, access) in rules {
        ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(path)?, access))?;
    }
    let status = ruleset.restrict_self()?;
    match status.landlock {
        LandlockStatus::Available { effective_abi, .. } if status.no_new_privs => Ok(effective_abi as u8),
        _ => bail!("Landlock did not take effect: {status:?}"),
    }
}
