//! Whether a function runs, pauses or is refused. Each layer gives a mode, and the strictest wins.

use std::sync::LazyLock;

use super::{
    allowlist::Allowlist,
    exemptions::Exemptions,
    settings::{EDITS_WHILE_RUNNING, Key, Mode, Org, Policy, Response, Responses, key},
    shell::Script,
};
use crate::model::*;

/// On whose behalf a call is made.
#[derive(Clone, Copy)]
pub struct Asker<'a> {
    pub org: &'a Name,
    pub user: &'a Name,
    pub agent: &'a Name,
    pub profile: &'a Name,
}

impl<'a> Asker<'a> {
    pub fn of(session: &'a SessionRecord) -> Self {
        Self { org: &session.key.org, user: &session.user, agent: &session.agent, profile: &session.profile }
    }
}

#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub asker: Asker<'a>,
    pub function: &'a FunctionName,
    pub effect: Effect,
    /// Whether the function is another server's tool, whose current definition no operator has accepted.
    pub is_unaccepted: bool,
    pub command: Option<&'a Command>,
    /// What the command would run. It is needed only if [`Policy::has_command_rules`], or a prefix is granted.
    pub script: Option<&'a Script>,
    /// Present if the call holds a credential that is not waived.
    pub credential: Option<Certainty>,
    pub has_drifted: bool,
    /// Whether the answer is only for giving out the result of a rehearsal that changed nothing.
    pub is_harmless: bool,
    /// If the call is a write: the approved commands whose running processes could read it.
    pub running: &'a [Id],
    /// The hosts that the call asks for, and the profile's rules.
    pub hosts: &'a [String],
    pub network: &'a Allowlist,
    /// The conversation's grants, whether or not they still hold.
    pub grants: &'a [Grant],
    /// Whether a program's name leads to a file that no command can change.
    pub is_in_image: &'a dyn Fn(&str) -> bool,
}

impl<'a> Question<'a> {
    /// A question about a function alone, in a profile with no network and no image.
    #[allow(dead_code, reason = "tests and fuzz targets start from it, while the gate states every field")]
    pub fn about(asker: Asker<'a>, function: &'a FunctionName) -> Self {
        static NO_NETWORK: LazyLock<Allowlist> = LazyLock::new(Allowlist::default);
        Self {
            asker,
            function,
            effect: function.effect(),
            is_unaccepted: false,
            command: None,
            script: None,
            credential: None,
            has_drifted: false,
            is_harmless: false,
            running: &[],
            hosts: &[],
            network: &NO_NETWORK,
            grants: &[],
            is_in_image: &|_| false,
        }
    }
}

/// A mode, and the setting that it comes from.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub mode: Mode,
    pub key: Key,
    pub detail: String,
    /// The grants that have lifted a `confirm`.
    pub grants: Vec<Grant>,
}

impl Verdict {
    pub fn new(mode: Mode, key: Key) -> Self {
        Self { mode, key, detail: String::new(), grants: Vec::new() }
    }

    pub fn is_for_harmless(&self) -> bool {
        self.key.last().is_some_and(|name| name == super::ALLOW_HARMLESS)
    }

    pub fn saying(self, detail: impl ToString) -> Self {
        Self { detail: detail.to_string(), ..self }
    }

    pub fn rule(&self) -> String {
        self.key.join(".")
    }

    pub fn is_about_credentials(&self) -> bool {
        matches!(&self.key[..], [.., table, name] if table == "credentials" && (name.starts_with("in_") || name == "doubtful"))
    }

    /// The error for a mode of `disabled`.
    pub fn refusal(&self, reason: Reason, subject: impl std::fmt::Display) -> Error {
        let detail = if self.detail.is_empty() { String::new() } else { format!(": {}", self.detail) };
        reason.because(format_args!("{subject} is refused by {}{detail}", self.rule())).with("rule", self.rule())
    }
}

impl Policy<'_> {
    /// The profile of an agent that the configuration lists.
    pub fn assigned_profile(&self, org: &Name, agent: &Name) -> Option<&Name> {
        Some(&self.orgs.get(org)?.agents.get(agent)?.profile)
    }

    /// Whether a session may be opened.
    pub fn admit(&self, asker: Asker) -> Result<()> {
        let listed = self.orgs.get(asker.org).and_then(|org| org.connections.as_ref()).into_iter().flatten();
        let has_another = || listed.into_iter().any(|name| self.exclusion(asker, name).is_none());
        let exclusion = self.exclusion(asker, SANDBOX).filter(|_| !has_another());
        exclusion.map_or(Ok(()), |verdict| Err(verdict.refusal(Reason::AgentNotAllowed, "the session")))
    }

    /// Whether an organization may use a connection at all.
    pub fn allows(&self, org: &Name, connection: &str) -> bool {
        match self.orgs.get(org).map(|org| &org.connections) {
            None => self.orgs.is_empty(),
            Some(None) => connection == SANDBOX,
            Some(Some(listed)) => listed.iter().any(|name| **name == *connection),
        }
    }

    pub fn has_command_rules(&self, Asker { org, agent, .. }: Asker) -> bool {
        let org = self.orgs.get(org);
        let agent = org.and_then(|org| org.agents.get(agent));
        let tables = [Some(self.commands), org.map(|org| &org.commands), agent.map(|agent| &agent.commands)];
        tables.into_iter().flatten().any(|it| [&it.allow, &it.confirm, &it.deny].iter().any(|list| !list.is_empty()))
    }

    pub fn verdict(&self, question: &Question) -> Verdict {
        let Question { asker, function, effect, .. } = *question;
        if let Some(exclusion) = self.exclusion(asker, function.connection()) {
            return exclusion;
        }
        let name = function.to_string();
        let org = self.orgs.get(asker.org);
        let agent = org.and_then(|org| org.agents.get(asker.agent));
        let in_org = |rest: &[&str]| key(&[&["orgs", &**asker.org], rest].concat());
        let in_agent = |rest: &[&str]| in_org(&[&["agents", &**asker.agent], rest].concat());

        let host_rules = (self.commands, key(&["commands"]));
        let org_rules = org.map(|org| (&org.commands, in_org(&["commands"])));
        let agent_rules = agent.map(|agent| (&agent.commands, in_agent(&["commands"])));
        let own_table = agent.and_then(|agent| agent.functions.as_ref());
        let assigned = match own_table.map(|own| own.get(function)) {
            Some(Some(&mode)) => Verdict::new(mode, in_agent(&["functions", &name])),
            Some(None) => Verdict::new(Mode::Disabled, in_agent(&["functions"])).saying("it is not in the table"),
            None => question.allow(self.for_everyone(function, effect), Some(&host_rules)),
        };
        let assigned = question.allow(assigned, agent_rules.as_ref());
        let allowing = own_table.is_none().then_some(self.commands).into_iter().chain(agent.map(|it| &it.commands));
        let assigned = self.lift_for_command(question, assigned, &allowing.collect::<Vec<_>>());
        let overridden = org.and_then(|org| function.restriction(&org.overrides.functions));
        let overridden = overridden.map(|(of, &mode)| Verdict::new(mode, in_org(&["overrides", &of.to_string()])));
        let teams = org.and_then(|org| {
            let (of, teams) = function.restriction(&org.restrict.functions)?;
            let verdict = Verdict::new(Mode::Disabled, in_org(&["restrict", "functions", &of.to_string()]));
            Some(verdict.saying(outside(org, Some(teams), asker.user)?))
        });

        let others = [
            question.is_unaccepted.then(|| {
                Verdict::new(Mode::Confirm, key(&["unaccepted"]))
                    .saying("no operator has accepted the tool as it now is")
            }),
            // An override that changes nothing is not worth naming.
            overridden
                .map(|verdict| question.allow(verdict, org_rules.as_ref()))
                .filter(|it| it.mode != Mode::Enabled || it.is_for_harmless()),
            teams,
            Some(assigned),
        ];
        let floors = [
            (effect == Effect::Privileged).then(|| Verdict::new(Mode::Confirm, key(&["default"]))),
            (question.has_drifted && effect != Effect::Read).then(|| {
                Verdict::new(Mode::Confirm, key(&["drift"])).saying("the agent has changed since it was reviewed")
            }),
            (!question.running.is_empty()).then(|| self.on_edit(question)),
            self.on_hosts(question),
        ];
        let rules = [org_rules, agent_rules, Some(host_rules)].map(|rules| question.restrain(&rules?));
        let credential = question.credential.map(|certainty| self.response(asker.org, function, certainty));
        let all = credential
            .filter(|it| it.mode != Mode::Enabled)
            .into_iter()
            .chain(rules.into_iter().chain(others).chain(floors).flatten());
        // The strictest verdict wins. Among equals, one that rests on a rehearsal or a grant does, and then the first.
        all.min_by_key(|verdict| {
            (std::cmp::Reverse(verdict.mode), !verdict.is_for_harmless(), verdict.grants.is_empty())
        })
        .expect("the assignment gives a mode")
    }

    fn for_everyone(&self, function: &FunctionName, effect: Effect) -> Verdict {
        match function.restriction(self.functions).filter(|(of, mode)| *of == function || **mode == Mode::Disabled) {
            Some((of, &mode)) => Verdict::new(mode, key(&["functions", &of.to_string()])),
            None => Verdict::new(default_mode(effect), key(&["default"])),
        }
    }

    /// The verdict that bars the asker from every function of a connection, if there is one.
    pub fn exclusion(&self, Asker { org: org_name, user, agent, profile }: Asker, connection: &str) -> Option<Verdict> {
        let refuse = |parts: &[&str], why: String| Some(Verdict::new(Mode::Disabled, key(parts)).saying(why));
        let org = match self.orgs.get(org_name) {
            Some(org) => org,
            None if self.orgs.is_empty() => return None,
            None => return refuse(&["orgs"], format!("the organization \"{org_name}\" is not listed")),
        };
        let refuse = |rest: &[&str], why| refuse(&[&["orgs", &**org_name], rest].concat(), why);
        match org.agents.get(agent).map(|assignment| &assignment.profile) {
            None if !org.agents.is_empty() => {
                return refuse(&["agents"], format!("the agent \"{agent}\" is not listed"));
            }
            Some(own) if own != profile => {
                return refuse(&["agents", agent, "profile"], format!("the agent's profile is \"{own}\""));
            }
            _ => {}
        }
        if !self.allows(org_name, connection) {
            return refuse(&["connections"], format!("\"{connection}\" is not listed"));
        }
        let teams = org.restrict.connections.iter().find(|(name, _)| ***name == *connection).map(|(_, teams)| teams);
        if let Some(why) = outside(org, teams, user) {
            return refuse(&["restrict", "connections", connection], why);
        }
        refuse(&["restrict", "profiles", profile], outside(org, org.restrict.profiles.get(profile), user)?)
    }

    /// The mode of a write while a process of an approved command is still running, apart from grants.
    pub fn edits_while_running(&self, org: &Name) -> Verdict {
        let of_host = Verdict::new(self.edits_while_running, key(&["approvals", EDITS_WHILE_RUNNING]));
        let strictest = self.override_of_edits(org).filter(|of_org| of_org.mode > of_host.mode).unwrap_or(of_host);
        strictest.saying("a process of an approved command is running")
    }

    pub(super) fn override_of_edits(&self, org: &Name) -> Option<Verdict> {
        let overrides = &self.orgs.get(org)?.overrides;
        let overridden = |mode, name| Verdict::new(mode, key(&["orgs", org, "overrides", name]));
        let own = overrides.edits_while_running.map(|mode| overridden(mode, EDITS_WHILE_RUNNING));
        // An organization that reviews every command would not want a command's files changed while it runs.
        let implied = overrides.functions.get(&FunctionName::RunCommand);
        own.or(implied.map(|&mode| overridden(mode.min(Mode::Confirm), "run_command")))
    }

    /// Only an approver opens a host, and only one that the profile lets be asked for.
    fn on_hosts(&self, Question { asker, function, hosts, network, .. }: &Question) -> Option<Verdict> {
        let by = |mode, list| Verdict::new(mode, key(&["profiles", asker.profile, "network", list]));
        let is_request = **function == FunctionName::RequestHost;
        let obstacle = hosts.iter().find_map(|host| Some((host, network.check_request(host).err()?)));
        Some(match obstacle {
            Some((host, DenialReason::Denied)) => by(Mode::Disabled, "deny").saying(format_args!("it covers {host}")),
            Some((host, _)) => by(Mode::Disabled, "ask").saying(format_args!("it does not cover {host}")),
            None if is_request && network.ask.is_empty() => by(Mode::Disabled, "ask").saying("it is empty"),
            None if is_request && self.max_grant.is_zero() => {
                Verdict::new(Mode::Disabled, key(&["approvals", "max_grant"])).saying("name the host with a command")
            }
            None if is_request || !hosts.is_empty() => by(Mode::Confirm, "ask").saying("only an approver opens a host"),
            None => return None,
        })
    }

    /// The response to a credential in a call of `function`.
    pub fn response(&self, org: &Name, function: &FunctionName, certainty: Certainty) -> Verdict {
        let by_place = match function {
            FunctionName::StageFiles => {
                self.setting(org, "in_staged_files", |it| it.in_staged_files, Response::Confirm)
            }
            _ => self.setting(org, "in_requests", |it| it.in_requests, Response::Refuse),
        };
        let if_doubtful = self.setting(org, "doubtful", |it| it.doubtful, Response::Confirm);
        match certainty {
            Certainty::Certain => by_place.saying("it holds a credential"),
            Certainty::Doubtful => {
                std::cmp::min_by_key(by_place, if_doubtful, |verdict| verdict.mode).saying("it may hold a credential")
            }
        }
    }

    pub fn exemptions(&self, org: &Name) -> Exemptions {
        let tables = || self.orgs.get(org).map(|org| &org.credentials).into_iter().chain([self.credentials]);
        Exemptions {
            kinds: tables().find_map(|table| table.exempt_kinds.clone()).unwrap_or_default(),
            paths: tables().find_map(|table| table.exempt_paths.clone()).unwrap_or_default(),
        }
    }

    /// One key of `[credentials]`: the organization's, or else the host's, or else the default.
    fn setting(&self, org: &Name, name: &str, pick: fn(&Responses) -> Option<Response>, default: Response) -> Verdict {
        let (response, key) = match self.orgs.get(org).and_then(|org| pick(&org.credentials)) {
            Some(own) => (own, key(&["orgs", org, "credentials", name])),
            None => (pick(self.credentials).unwrap_or(default), key(&["credentials", name])),
        };
        let mode = match response {
            Response::Allow => Mode::Enabled,
            Response::Confirm => Mode::Confirm,
            Response::Refuse => Mode::Disabled,
        };
        Verdict::new(mode, key)
    }
}

fn default_mode(effect: Effect) -> Mode {
    match effect {
        Effect::Read | Effect::Draft => Mode::Enabled,
        Effect::Create | Effect::Update | Effect::Execute | Effect::Send | Effect::Privileged => Mode::Confirm,
        Effect::Delete => Mode::Disabled,
    }
}

/// The reason for a refusal, if `teams` is set and the user is in none of them.
fn outside(org: &Org, teams: Option<&Vec<Name>>, user: &Name) -> Option<String> {
    let is_member = teams?.iter().any(|team| org.teams.get(team).is_some_and(|members| members.contains(user)));
    (!is_member && *user != Name::in_every_team()).then(|| format!("\"{user}\" is in none of its teams"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::{super::settings::CommandRules, *};
    use crate::policy::settings::{Assignment, Overrides};

    /// Exhaustive: tries every combination of the settings below an organization's override.
    #[test]
    fn nothing_below_an_organization_loosens_its_override() {
        let modes = [None, Some(Mode::Enabled), Some(Mode::Confirm), Some(Mode::Disabled)];
        let name = Name::default();
        let command = Command::new(Program::Shell("ls".into()));
        let asker = Asker { org: &name, user: &name, agent: &name, profile: &name };
        let mut loosest = BTreeMap::new();
        let script = Script::of(&command);
        let functions: Vec<_> = FunctionName::built_in()
            .filter(|it| *it != FunctionName::RequestHost)
            .chain("other.tool".parse())
            .collect();
        let connections = Some(["sandbox", "other"].map(|name| name.parse().unwrap()).into());
        for (function, case) in functions.iter().flat_map(|function| (0..1 << 11).map(move |case| (function, case))) {
            let [floor, assigned, general] = [0, 2, 4].map(|at| modes[case >> at & 3]);
            let [has_table, host_allows, agent_allows, has_drifted, has_credential] =
                [6, 7, 8, 9, 10].map(|at| case >> at & 1 == 1);
            let table =
                |mode: Option<Mode>| mode.map(|mode| (function.clone(), mode)).into_iter().collect::<BTreeMap<_, _>>();
            let rules = |allows: bool| CommandRules {
                allow: allows.then(|| "ls".to_owned().try_into().unwrap()).into_iter().collect(),
                ..Default::default()
            };
            let functions = has_table.then(|| table(assigned));
            let agent = Assignment { functions, commands: rules(agent_allows), ..Default::default() };
            let org = Org {
                connections: connections.clone(),
                overrides: Overrides { functions: table(floor), edits_while_running: None },
                agents: [(name.clone(), agent)].into(),
                ..Default::default()
            };
            let policy = Policy {
                functions: &table(general),
                commands: &rules(host_allows),
                credentials: &Responses {
                    in_requests: Some(Response::Allow),
                    in_staged_files: Some(Response::Allow),
                    ..Default::default()
                },
                edits_while_running: Mode::Enabled,
                max_grant: std::time::Duration::ZERO,
                orgs: &[(name.clone(), org)].into(),
            };
            let command = (*function == FunctionName::RunCommand).then_some(&command);
            let question = Question {
                command,
                script: Some(&script),
                credential: has_credential.then_some(Certainty::Certain),
                has_drifted,
                is_in_image: &|_| true,
                ..Question::about(asker, function)
            };
            let mode = policy.verdict(&question).mode;
            loosest.entry((function, floor)).and_modify(|known: &mut Mode| *known = mode.min(*known)).or_insert(mode);
        }
        for ((function, floor), mode) in loosest {
            assert_eq!(mode, floor.unwrap_or(Mode::Enabled), "{function}");
        }
    }
}
