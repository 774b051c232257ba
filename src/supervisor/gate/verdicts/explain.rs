//! Says what policy would do, by asking it as the gate and the egress do.

use std::{collections::BTreeSet, time::Duration};

use super::{Subject, Verdicts};
use crate::{
    model::*,
    policy::{Allowlist, GRANT, Host, Mode, Rehearse, Rule, Script, Verdict, guard, key},
    supervisor::{
        access::{Authorized, Caller, rights},
        gate::credentials::{findings_for, first_unwaived},
        sessions::{granted_hosts, not_found},
    },
};

#[derive(Default)]
pub struct Inquiry {
    pub org: Name,
    pub user: Name,
    pub agent: Name,
    pub profile: Option<Name>,
    /// A conversation whose grants count. Its user, agent and profile replace those above.
    pub conversation: Option<ConversationId>,
    pub function: Option<FunctionName>,
    pub command: Option<Command>,
    pub host: Option<(Host, u16)>,
}

pub struct Explanation {
    pub rulings: Vec<Ruling>,
    pub profile: ProfileSummary,
    /// The limits on concurrent commands: per user, per organization and per host.
    pub command_limits: [usize; 3],
    pub max_grant: Duration,
    pub self_approval: Vec<FunctionName>,
    pub rehearses_first: bool,
}

pub struct Ruling {
    pub subject: String,
    pub effect: Option<Effect>,
    pub verdict: Verdict,
    pub line: Option<usize>,
}

impl Verdicts {
    pub async fn explain(&self, caller: &Authorized<rights::ExplainPolicy>, inquiry: Inquiry) -> Result<Explanation> {
        let session = self.session_in_question(caller, &inquiry).await?;
        let Inquiry { function, command, host, .. } = inquiry;
        let config = self.shared.config();
        let profile = self.shared.profile(&session)?;
        let grants = self.shared.store.grants_of(&session.id).await?;

        let functions: Vec<_> = match (&function, &command, &host) {
            (None, None, None) => self.known_functions(&session.key.org).into_iter().collect(),
            _ => function.or(command.as_ref().map(|_| FunctionName::RunCommand)).into_iter().collect(),
        };
        let mut findings = findings_for(&self.shared, &session.key.org);
        command.iter().for_each(|command| guard::scan_command(command, &mut findings));
        let credential = first_unwaived(findings).map(|credential| credential.certainty);
        let script = self.parse(&session, &grants, command.as_ref()).await?;
        let on_functions = functions.into_iter().map(|function| {
            let command = command.as_ref().filter(|_| function == FunctionName::RunCommand);
            self.ruling(
                &session,
                &Subject {
                    command,
                    script: script.as_ref(),
                    credential: command.and(credential),
                    grants: &grants,
                    ..Subject::of(function)
                },
            )
        });
        let on_host = host.map(|(host, port)| {
            let verdict = self.on_host(
                &session.profile,
                &profile.network.with_opened(&granted_hosts(config.policy(), &grants)),
                &host,
                port,
            );
            Ruling { subject: format!("{host}:{port}"), effect: None, line: config.line_of(&verdict.key), verdict }
        });
        Ok(Explanation {
            rulings: on_functions.chain(on_host).collect(),
            profile: profile.summary(&session.profile, &session.image, &self.images.layout_of(&session)),
            command_limits: config.claim(Counted::Commands, &session.key.org, &session.user).limits,
            max_grant: config.approvals.max_grant,
            rehearses_first: config.policy().rehearsal(&session.key.org, &session.agent).may_come_first,
            self_approval: config.policy().self_approval(&session.key.org).cloned().collect(),
        })
    }

    /// The conversation's stored session, whichever node has it, or else one as it would be opened.
    async fn session_in_question(&self, caller: &Caller, inquiry: &Inquiry) -> Result<SessionRecord> {
        let Inquiry { org, user, agent, profile, conversation, .. } = inquiry;
        if let Some(conversation) = conversation {
            let key = SessionKey { org: org.clone(), conversation: conversation.clone() };
            let session = self.shared.store.session(&key).await?.filter(|it| caller.reaches(org, &it.agent));
            return session.ok_or_else(|| not_found(&key));
        } else if !caller.reaches(org, agent) {
            return Err(Reason::PermissionDenied.because("this token is not for that agent"));
        }
        let (name, profile) = self.shared.profile_for(org, agent, profile.clone())?;
        let image = self.images.approved_digest(&profile.image).unwrap_or_default();
        let key = SessionKey { org: org.clone(), conversation: "none".parse()? };
        let owner = Provenance { session_id: Id::generate(), key, user: user.clone(), agent: agent.clone() };
        Ok(SessionRecord::new(owner, name, Name::default(), image))
    }

    pub(in crate::supervisor::gate) fn ruling(&self, session: &SessionRecord, subject: &Subject) -> Ruling {
        let mut verdict = self.verdict(session, subject);
        let may_be_rehearsed = verdict.mode == Mode::Confirm
            && subject.function == FunctionName::RunCommand
            && self.shared.config().policy().rehearsal(&session.key.org, &session.agent).when != Rehearse::Never;
        let any = Command::new(Program::Shell("true".into()));
        let script = subject.command.is_none().then(|| Script::of(&any));
        let (command, script) = (subject.command.or(Some(&any)), subject.script.or(script.as_ref()));
        let of_command = Subject {
            command,
            script,
            credential: subject.credential,
            grants: subject.grants,
            ..Subject::of(FunctionName::RunCommand)
        };
        if let Some(lifted) = may_be_rehearsed.then(|| self.on_harmless(session, of_command)).flatten() {
            verdict =
                verdict.saying(format_args!("{} lets it through if its rehearsal changes nothing", lifted.rule()));
        }
        let (effect, _) = self.effect(&session.key.org, subject);
        let line = self.shared.config().line_of(&verdict.key);
        Ruling { subject: subject.function.to_string(), effect: Some(effect), verdict, line }
    }

    /// This asks no server, so it knows only those tools that a setting names or that the organization has accepted.
    fn known_functions(&self, org: &Name) -> BTreeSet<FunctionName> {
        let config = self.shared.config();
        let accepted = self.accepted_tools.functions_of(org);
        let named = config.named_functions().into_iter().map(|(_, function)| function);
        let is_available = |it: &&FunctionName| {
            config.connection(it.connection()).is_some() && config.policy().allows(org, it.connection())
        };
        FunctionName::built_in().chain(accepted.iter().chain(named).filter(is_available).cloned()).collect()
    }

    /// This asks no DNS server, so only a fixed address is held against the private-address guard.
    fn on_host(&self, name: &Name, network: &Allowlist, host: &Host, port: u16) -> Verdict {
        let by = |mode, list| Verdict::new(mode, key(&["profiles", name, "network", list]));
        let address = match host {
            Host::Address(address) => Some(*address),
            Host::Name(name) => self.shared.config().network.hosts.get(name).copied(),
        };
        let denying = network.denying(host, port);
        let denying = denying.or_else(|| network.denying(&Host::Address(address?), port));
        let matching = |rule: &Rule| format!("it matches {:?}", rule.text);
        match (denying, network.allowing(host, port), network.asking(host, port), address) {
            (Some(rule), ..) => by(Mode::Disabled, "deny").saying(matching(rule)),
            (_, None, None, _) => by(Mode::Disabled, "allow").saying("no rule matches"),
            (.., Some(address)) if network.check_address(address, port, &[]).is_err() => {
                by(Mode::Disabled, "allow_private").saying(format_args!("{address} is private"))
            }
            (_, Some(rule), ..) if network.always_allows(host, port) => {
                by(Mode::Enabled, "allow").saying(matching(rule))
            }
            (_, Some(rule), ..) => {
                Verdict::new(Mode::Enabled, key(&[GRANT])).saying(format_args!("host:{}", rule.text))
            }
            (_, None, Some(rule), _) => by(Mode::Confirm, "ask").saying(matching(rule)),
        }
    }
}
