//! Why a sandbox could not be built, and how an operator fixes that.

use std::fs;

use anyhow::Context;
use landlock::{ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr};
use serde::{Deserialize, Serialize};

/// A part of the isolation that a host can lack.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Mechanism {
    Namespaces,
    Cgroups,
    Mkfs,
    Disk,
    Mounts,
    Proc,
    Network,
    Capabilities,
    Landlock,
    Seccomp,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{mechanism}: {cause}")]
pub struct Fault {
    pub mechanism: Mechanism,
    pub cause: String,
}

/// The fault that keeps a daemon from starting.
#[derive(Debug, thiserror::Error)]
#[error("this host cannot isolate commands. {0}\nFix: {fix}", fix = .0.fix())]
pub struct Unfit(pub Fault);

pub trait Blame<T> {
    fn blame(self, mechanism: Mechanism) -> Result<T, Fault>;
}

impl<T, E: Into<anyhow::Error>> Blame<T> for Result<T, E> {
    fn blame(self, mechanism: Mechanism) -> Result<T, Fault> {
        self.map_err(|error| Fault { mechanism, cause: format!("{:#}", error.into()) })
    }
}

impl Unfit {
    /// This fault, and the others that can be probed without a sandbox. Building a sandbox stops at the first.
    pub fn with_other_faults(self) -> Vec<Fault> {
        let is_root = rustix::process::geteuid().is_root();
        let landlock = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let landlock = landlock.handle_access(AccessFs::from_all(ABI::V2)).map(drop);
        let probes = [
            is_root.then(|| super::disk::probe_mkfs().blame(Mechanism::Mkfs)),
            is_root.then(|| {
                fs::File::open("/dev/loop-control").map(drop).context("open /dev/loop-control").blame(Mechanism::Disk)
            }),
            Some(landlock.context("the kernel has no Landlock of ABI 2 or later").blame(Mechanism::Landlock)),
        ];
        let first = self.0.mechanism;
        let others = probes.into_iter().flatten().filter_map(Result::err).filter(|it| it.mechanism != first);
        [self.0].into_iter().chain(others).collect()
    }
}

impl Fault {
    pub fn fix(&self) -> &'static str {
        use Mechanism::*;
        match self.mechanism {
            // AppArmor lets the namespace be made, then denies its capabilities, so any of these can be first to fail.
            Namespaces | Mounts | Network if apparmor_restricts_us() => {
                "AppArmor restricts user namespaces here. Install sandboxd in /usr/local/bin or /usr/bin, copy \
                 deploy/apparmor/sandboxd to /etc/apparmor.d/ and run `apparmor_parser -r /etc/apparmor.d/sandboxd`, \
                 or run sandboxd as root."
            }
            Namespaces => {
                "Allow user namespaces: `sysctl user.max_user_namespaces=16384`, and on Debian \
                 `sysctl kernel.unprivileged_userns_clone=1`. A container needs --privileged."
            }
            Cgroups => {
                "Give sandboxd a cgroup of its own with the cpu, memory and pids controllers: `Delegate=yes` in its \
                 unit, or `systemd-run --user --scope -p Delegate=yes sandboxd ...`. Cgroup v1 needs root. A \
                 container needs --privileged, with sandboxd as its only process."
            }
            Mkfs => "Install mkfs.ext4: `apt-get install e2fsprogs`.",
            Disk => {
                "Provide loop devices and ext4: `modprobe -a loop ext4`, and keep /sys/fs/ext4 writable. A container \
                 needs --privileged and `-v /dev:/dev`."
            }
            Mounts => "Use Linux 5.19 or later, and keep the state directory on a local file system.",
            Proc => {
                "Unmask /proc: the kernel refuses a new one while parts of the old one are covered. Run the container \
                 with --privileged, and take ProtectKernelTunables, ProtectKernelLogs and ProcSubset out of the unit."
            }
            Network => "Load the nftables redirect: `modprobe -a nf_tables nft_chain_nat nft_redir`.",
            Capabilities => "Leave sandboxd's capabilities alone: take CapabilityBoundingSet out of its unit.",
            Landlock => "Use Linux 5.19 or later, with `landlock` in the `lsm=` list of the kernel's command line.",
            Seccomp => "Use a kernel built with CONFIG_SECCOMP_FILTER, on x86_64 or aarch64.",
        }
    }
}

fn apparmor_restricts_us() -> bool {
    let setting = fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
    !rustix::process::geteuid().is_root() && setting.is_ok_and(|value| value.trim() == "1")
}
