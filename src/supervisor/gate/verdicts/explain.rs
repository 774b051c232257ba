//! Says what policy would do, by asking it as the gate and the egress do.

use std::collections::BTreeSet;

use super::{Subject, Verdicts};
use crate::{
    config::Profile,
    model::*,
    policy::{Host, Mode, Verdict, guard, key},
    supervisor::{
        access::{Authorized, rights},
        gate::credentials::{findings_for, first_unwaived},
    },
};

#[derive(Default)]
pub struct Inquiry {
    pub org: Name,
    pub user: Name,
    pub agent: Name,
    pub profile: Option<Name>,
    pub function: Option<FunctionName>,
    pub command: Option<Command>,
    pub host: Option<(Host, u16)>,
}

pub struct Explanation {
    pub rulings: Vec<Ruling>,
    pub profile: ProfileSummary,
    /// The limits on concurrent commands: per user, per organization and per host.
    pub command_limits: [usize; 3],
}

pub struct Ruling {
    pub subject: String,
    pub effect: Option<Effect>,
    pub verdict: Verdict,
    pub line: Option<usize>,
}

impl Verdicts {
    pub async fn explain(&self, caller: &Authorized<rights::ExplainPolicy>, inquiry: Inquiry) -> Result<Explanation> {
        let Inquiry { org, user, agent, profile, function, command, host } = inquiry;
        if !caller.reaches(&org, &agent) {
            return Err(Reason::PermissionDenied.because("this token is not for that agent"));
        }
        let config = self.shared.config();
        let (name, profile) = self.shared.profile_for(&org, &agent, profile)?;
        let image = self.images.approved_digest(&profile.image).unwrap_or_default();
        let key = SessionKey { org, conversation: "none".parse()? };
        let session = SessionRecord::new(
            Provenance { session_id: Id::generate(), key, user, agent },
            name,
            Name::default(),
            image,
        );

        let functions: Vec<_> = match (&function, &command, &host) {
            (None, None, None) => self.known_functions(&session.key.org).into_iter().collect(),
            _ => function.or(command.as_ref().map(|_| FunctionName::RunCommand)).into_iter().collect(),
        };
        let mut findings = findings_for(&self.shared, &session.key.org);
        command.iter().for_each(|command| guard::scan_command(command, &mut findings));
        let credential = first_unwaived(findings).map(|credential| credential.certainty);
        let script = self.parse(&session, command.as_ref()).await?;
        let on_functions = functions.into_iter().map(|function| {
            let command = command.as_ref().filter(|_| function == FunctionName::RunCommand);
            self.ruling(
                &session,
                &Subject {
                    command,
                    script: script.as_ref(),
                    credential: command.and(credential),
                    ..Subject::of(function)
                },
            )
        });
        let on_host = host.map(|(host, port)| {
            let verdict = self.on_host(&session.profile, &profile, &host, port);
            Ruling { subject: format!("{host}:{port}"), effect: None, line: config.line_of(&verdict.key), verdict }
        });
        Ok(Explanation {
            rulings: on_functions.chain(on_host).collect(),
            profile: profile.summary(&session.profile, &session.image, &self.images.layout_of(&session)),
            command_limits: config.claim(Counted::Commands, &session.key.org, &session.user).limits,
        })
    }

    pub(in crate::supervisor::gate) fn ruling(&self, session: &SessionRecord, subject: &Subject) -> Ruling {
        let verdict = self.verdict(session, subject);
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
    fn on_host(&self, name: &Name, profile: &Profile, host: &Host, port: u16) -> Verdict {
        let by = |mode, list| Verdict::new(mode, key(&["profiles", name, "network", list]));
        let address = match host {
            Host::Address(address) => Some(*address),
            Host::Name(name) => self.shared.config().network.hosts.get(name).copied(),
        };
        let denying = profile.network.denying(host, port);
        let denying = denying.or_else(|| profile.network.denying(&Host::Address(address?), port));
        match (denying, profile.network.allowing(host, port), address) {
            (Some(rule), ..) => by(Mode::Disabled, "deny").saying(format_args!("it matches {:?}", rule.text)),
            (_, None, _) => by(Mode::Disabled, "allow").saying("no rule matches"),
            (.., Some(address)) if profile.network.check_address(address, port, &[]).is_err() => {
                by(Mode::Disabled, "allow_private").saying(format_args!("{address} is private"))
            }
            (_, Some(rule), _) => by(Mode::Enabled, "allow").saying(format_args!("it matches {:?}", rule.text)),
        }
    }
}
