//! The rules on values that their types do not carry.

use std::time::Duration;

use super::{
    Config, Profile,
    source::{Key, key},
};

/// The setting that is wrong, and what it should be.
type Checked = Result<(), (Key, String)>;

const YEAR: Duration = Duration::from_hours(366 * 24);

impl Config {
    pub(super) fn check(&self) -> Checked {
        for (name, profile) in &self.profiles {
            profile.check(name)?;
        }
        let (c, a) = (&self.concurrency, &self.approvals);
        let counts = [
            (["concurrency", "commands_per_user"], c.commands_per_user),
            (["concurrency", "commands_per_org"], c.commands_per_org),
            (["concurrency", "commands_per_host"], c.commands_per_host),
            (["concurrency", "sessions_per_user"], c.sessions_per_user),
            (["concurrency", "sessions_per_org"], c.sessions_per_org),
            (["concurrency", "sessions_per_host"], c.sessions_per_host),
            (["approvals", "pending_per_user"], a.pending_per_user),
            (["approvals", "pending_per_org"], a.pending_per_org),
            (["approvals", "pending_per_host"], a.pending_per_host),
        ];
        for (setting, count) in counts {
            require(count > 0, &setting, "must be at least 1")?;
        }
        require(c.queue_timeout <= YEAR, &["concurrency", "queue_timeout"], "must be at most a year")?;
        require(is_span(a.expire_after), &["approvals", "expire_after"], "must be above zero and at most a year")
    }
}

impl Profile {
    fn check(&self, name: &str) -> Checked {
        require(self.image == "host", &["profiles", name, "image"], "must be \"host\"")?;
        let l = &self.limits;
        let rules = [
            ("max_command_timeout", is_span(l.max_command_timeout), "must be above zero and at most a year"),
            ("command_timeout", !l.command_timeout.is_zero(), "must be above zero"),
            ("command_timeout", l.command_timeout <= l.max_command_timeout, "must not exceed max_command_timeout"),
            ("memory", (16 << 20..=1 << 50).contains(&l.memory.0), "must be 16MiB to 1PiB"),
            ("cpus", (0.01..=4096.0).contains(&l.cpus), "must be 0.01 to 4096"),
            ("processes", (4..=1 << 22).contains(&l.processes), "must be 4 to 4194304"),
            ("disk", (8 << 20..=8 << 40).contains(&l.disk.0), "must be 8MiB to 8TiB"),
            ("output", (2..=1 << 40).contains(&l.output.0), "must be 2 bytes to 1TiB"),
            ("files_per_transfer", (1..=200_000).contains(&l.files_per_transfer), "must be 1 to 200000"),
            ("connections", (1..=65_535).contains(&l.connections), "must be 1 to 65535"),
        ];
        rules
            .into_iter()
            .try_for_each(|(limit, ok, problem)| require(ok, &["profiles", name, "limits", limit], problem))
    }
}

fn is_span(span: Duration) -> bool {
    !span.is_zero() && span <= YEAR
}

fn require(holds: bool, setting: &[&str], problem: &str) -> Checked {
    if holds { Ok(()) } else { Err((key(setting), problem.into())) }
}
