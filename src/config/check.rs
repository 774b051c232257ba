//! Checks the constraints on settings that their types cannot express.

use super::{
    Config, Profile, RootMode, Whose,
    problem::{Checked, YEAR, is_span, require},
    source,
};
use crate::{
    model::{Digest, HOST_IMAGE, SANDBOX, Size, is_image_name},
    policy::{CommandRules, Org, Rehearse, key},
};

const TOO_SMALL: &str = "must be at least 8MiB; leave it out for no limit";

impl Config {
    pub(super) fn check(&self) -> Checked {
        for (name, profile) in &self.profiles {
            profile.check(name)?;
        }
        for (name, org) in &self.orgs {
            self.check_org(name, org)?;
        }
        check_rules(&self.commands, &[])?;
        self.server.check()?;
        self.check_cluster()?;
        for (name, connection) in &self.connections {
            connection.check(name, &self.profiles)?;
        }
        if let Some((setting, _)) =
            self.named_functions().into_iter().find(|(_, it)| !self.has_connection(it.connection()))
        {
            return Err((setting, "is of a connection that [connections] does not have".into()));
        }
        for (name, webhook) in &self.webhooks {
            webhook.check(name, &self.orgs)?;
        }
        if let Some(proxy) = &self.network.proxy {
            let parsed = proxy.address.parse::<http::uri::Authority>();
            let is_plain = parsed.is_ok_and(|it| it.port().is_some()) && !proxy.address.contains('@');
            require(is_plain, &["network", "proxy", "address"], "must be HOST:PORT, with no scheme or password")?;
        }
        let c = &self.concurrency;
        let a = &self.approvals;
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
        require(is_usable(self.storage.size_per_org), &["storage", "size_per_org"], TOO_SMALL)?;
        require(self.lifecycle.spare_sandboxes <= 64, &["lifecycle", "spare_sandboxes"], "must be at most 64")?;
        require(c.queue_timeout <= YEAR, &["concurrency", "queue_timeout"], "must be at most a year")?;
        require(a.max_grant <= YEAR, &["approvals", "max_grant"], "must be at most a year")?;
        require(is_span(a.expire_after), &["approvals", "expire_after"], "must be above zero and at most a year")
    }

    /// Warnings about settings that are valid but probably mistaken. Each warning names its line.
    pub fn warnings(&self) -> Vec<String> {
        let mut tables = vec![(key(&["commands"]), &self.commands)];
        for (name, org) in &self.orgs {
            tables.push((key(&["orgs", name, "commands"]), &org.commands));
            let of_agents =
                org.agents.iter().map(|(agent, it)| (key(&["orgs", name, "agents", agent, "commands"]), &it.commands));
            tables.extend(of_agents);
        }
        let warnings = tables.into_iter().flat_map(|(table, rules)| {
            rules.warnings().into_iter().map(move |(list, warning)| ([table.clone(), key(&[list])].concat(), warning))
        });
        warnings.map(|(setting, warning)| source::complain(&self.text, &setting, &warning).to_string()).collect()
    }

    fn has_connection(&self, name: &str) -> bool {
        name == SANDBOX || self.connection(name).is_some()
    }

    fn check_org(&self, name: &str, org: &Org) -> Checked {
        let require = |holds, rest: &[&str], problem: &str| require(holds, &[&["orgs", name], rest].concat(), problem);
        let c = &org.concurrency;
        let counts = [
            ("commands_per_user", c.commands_per_user),
            ("commands_per_org", c.commands_per_org),
            ("sessions_per_user", c.sessions_per_user),
            ("sessions_per_org", c.sessions_per_org),
        ];
        for (setting, count) in counts {
            require(count != Some(0), &["concurrency", setting], "must be at least 1")?;
        }
        require(is_usable(org.storage.size_per_org), &["storage", "size_per_org"], TOO_SMALL)?;
        let restricted = org.restrict.functions.iter().map(|(it, teams)| ("functions", it.to_string(), teams));
        let restricted = restricted
            .chain(org.restrict.profiles.iter().map(|(it, teams)| ("profiles", it.to_string(), teams)))
            .chain(org.restrict.connections.iter().map(|(it, teams)| ("connections", it.to_string(), teams)));
        for (kind, thing, teams) in restricted {
            let are_known = teams.iter().all(|team| org.teams.contains_key(team));
            require(are_known, &["restrict", kind, &thing], "names a team that the organization does not have")?;
        }
        let are_known = org.connections.iter().flatten().all(|it| self.has_connection(it));
        require(are_known, &["connections"], "must list \"sandbox\" or names from [connections]")?;
        for connection in org.restrict.connections.keys() {
            require(self.has_connection(connection), &["restrict", "connections", connection], "is not a connection")?;
        }
        for profile in org.restrict.profiles.keys() {
            require(self.profiles.contains_key(profile), &["restrict", "profiles", profile], "is not a profile")?;
        }
        for (agent, assignment) in &org.agents {
            require(
                self.profiles.contains_key(&assignment.profile),
                &["agents", agent, "profile"],
                "names no profile",
            )?;
            check_rules(&assignment.commands, &["orgs", name, "agents", agent])?;
        }
        let has_override = org.overrides.functions.contains_key(&crate::model::FunctionName::RunCommand);
        let problem = "lifts only the organization's own override of run_command, and there is none";
        require(has_override || org.commands.allow.is_empty(), &["commands", "allow"], problem)?;
        require(has_override || !org.commands.allow_harmless, &["commands", "allow_harmless"], problem)?;
        check_rules(&org.commands, &["orgs", name])
    }
}

fn is_usable(storage_limit: Option<Size>) -> bool {
    storage_limit.is_none_or(|size| size.0 >= 8 << 20)
}

fn check_rules(rules: &CommandRules, table: &[&str]) -> Checked {
    let picks_code = |name: &String| {
        matches!(&**name, "PATH" | "ENV" | "SHELLOPTS" | "PS4") || name.starts_with("LD_") || name.starts_with("BASH")
    };
    let problem = "must not list PATH or a variable of the loader or the shell, since they choose what code runs";
    let require = |holds, setting, problem| require(holds, &[table, &["commands", setting]].concat(), problem);
    require(!rules.variables.iter().any(picks_code), "variables", problem)?;
    require(rules.rehearsal_timeout.is_none_or(is_span), "rehearsal_timeout", "must be above zero and at most a year")?;
    let is_possible = !rules.allow_harmless || rules.rehearse != Some(Rehearse::Never);
    require(is_possible, "allow_harmless", "needs rehearsals, which rehearse = \"never\" turns off")
}

impl Profile {
    fn check(&self, name: &str) -> Checked {
        let is_digest = self.image.strip_prefix("sha256:").is_some_and(|digits| digits.parse::<Digest>().is_ok());
        let problem = "must be the name of an imported image, its whole digest, or \"host\"";
        require(is_digest || is_image_name(&self.image), &["profiles", name, "image"], problem)?;
        let is_possible = self.root == RootMode::ReadOnly || self.image != HOST_IMAGE;
        require(is_possible, &["profiles", name, "root"], "can be writable only in an imported image")?;
        let is_possible = self.working_dir == Whose::Sandbox || self.image != HOST_IMAGE;
        require(is_possible, &["profiles", name, "working_dir"], "can be \"image\" only in an imported image")?;
        let is_possible = self.user == Whose::Sandbox || self.root == RootMode::Writable;
        require(is_possible, &["profiles", name, "user"], "can be \"image\" only with root = \"writable\"")?;
        for (variable, secret) in &*self.secrets {
            let require =
                |holds, field, problem| require(holds, &["profiles", name, "secrets", variable, field], problem);
            let is_word = variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            require(is_word && !variable.is_empty(), "", "must be named with letters, digits and _")?;
            let are_names = !secret.hosts.is_empty() && !secret.hosts.iter().any(|rule| rule.is_about_addresses());
            require(are_names, "hosts", "must list host names, and no addresses")?;
            require(
                http::HeaderName::try_from(&secret.header).is_ok(),
                "header",
                "must be the name of an HTTP header",
            )?;
        }
        super::mounts::check_places(name, &self.mounts)?;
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
            ("snapshots", l.snapshots <= 100, "must be at most 100"),
            ("connections", (1..=65_535).contains(&l.connections), "must be 1 to 65535"),
        ];
        rules
            .into_iter()
            .try_for_each(|(limit, ok, problem)| require(ok, &["profiles", name, "limits", limit], problem))
    }
}
