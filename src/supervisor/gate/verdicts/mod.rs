//! Gathers what policy needs to know about a call, and turns its verdict into an answer.

mod explain;
mod proposals;

use std::sync::Arc;

pub use explain::{Explanation, Inquiry, Ruling};

use super::{
    call::{Call, Job},
    function::{Needs, function_of},
};
use crate::{
    config::RootMode,
    model::*,
    policy::{Asker, Mode, Question, Script, Verdict, guard, key},
    resources::Work,
    supervisor::{
        governance::{AcceptedTools, Agents},
        images::Images,
        sessions::{Session, search_path},
        shared::Shared,
    },
};

pub struct Verdicts {
    shared: Arc<Shared>,
    images: Arc<Images>,
    agents: Arc<Agents>,
    accepted_tools: Arc<AcceptedTools>,
}

/// What policy is asked about.
pub struct Subject<'a> {
    pub function: FunctionName,
    pub command: Option<&'a Command>,
    pub script: Option<&'a Script>,
    pub credential: Option<Certainty>,
    /// A second function whose work the call does too. The stricter of their modes holds.
    pub also: Option<FunctionName>,
    /// The digest of a tool, once its server has been asked.
    pub definition: Option<Digest>,
    /// If the call is a write: the approved commands that have a process running.
    pub running: &'a [Id],
    pub hosts: &'a [String],
    pub grants: &'a [Grant],
    pub is_harmless: bool,
}

impl<'a> Subject<'a> {
    pub fn of(function: FunctionName) -> Self {
        Self {
            function,
            command: None,
            script: None,
            credential: None,
            also: None,
            definition: None,
            running: &[],
            hosts: &[],
            grants: &[],
            is_harmless: false,
        }
    }

    pub fn of_request(request: &'a Request, credentials: &[Credential]) -> Self {
        Self {
            command: request.command(),
            credential: Credential::deciding(credentials).map(|credential| credential.certainty),
            hosts: request.hosts(),
            also: function_of(request).also_does(),
            ..Self::of(request.function())
        }
    }

    pub fn of_call(call: &ToolCall, request: &'a Request) -> Self {
        Self { definition: call.tool.as_ref().map(|pin| pin.digest), ..Self::of_request(request, &call.credentials) }
    }
}

impl Verdicts {
    pub(super) fn new(
        shared: Arc<Shared>,
        images: Arc<Images>,
        agents: Arc<Agents>,
        accepted_tools: Arc<AcceptedTools>,
    ) -> Arc<Self> {
        Arc::new(Self { shared, images, agents, accepted_tools })
    }

    /// Makes the checks that need no waiting. A verdict of `disabled` is returned as an error.
    pub(super) fn screen(
        &self,
        session: &Session,
        generation: Option<u32>,
        request: &Request,
        call: Option<&Call>,
    ) -> Result<Verdict> {
        let record = session.record();
        let function = request.function();
        let uses_workspace = function_of(request).needs() != Needs::Records;
        if uses_workspace { session.check_usable() } else { session.check_exists() }?;
        let profile = self.shared.profile(&record)?;
        if request.command().is_some_and(|command| command.as_root) && profile.root != RootMode::Writable {
            return Err(Error::invalid("only a profile with root = \"writable\" runs commands as root"));
        }
        let longest = profile.limits.max_command_timeout;
        if function_of(request).timeout() > Some(longest) {
            let message = format!("the timeout is over {}", humantime::format_duration(longest));
            return Err(Error::limit(Reason::InvalidArgument, "max_command_timeout", message));
        }
        let running = if function.is_write() { session.running_approved_commands() } else { Vec::new() };
        let grants = session.grants();
        let subject = match call {
            None => Subject::of_request(request, &[]),
            Some(call) => Subject {
                script: call.script.get(),
                running: &running,
                grants: &grants,
                ..Subject::of_call(&call.current(), request)
            },
        };
        let verdict = match call.is_some_and(|call| call.current().is_by_operator()) {
            true => Verdict::new(Mode::Enabled, key(&[OPERATOR])),
            false => self.verdict(&record, &subject),
        };
        let credential = call.and_then(|call| call.current().credentials.first().cloned());
        refusal_of(&verdict, &function, credential.as_ref()).map_or(Ok(()), Err)?;
        match generation.filter(|_| uses_workspace) {
            Some(expected) => record.check_generation(expected).map(|()| verdict),
            None => Ok(verdict),
        }
    }

    pub(super) fn screen_job(&self, Job { session, call }: &Job) -> Result<Verdict> {
        let record = call.current();
        // Frozen copies no longer depend on the workspace.
        let generation = record.published.is_empty().then_some(record.generation);
        self.screen(session, generation, &call.request, Some(call))
    }

    /// The verdict that lets a command's result be given out if its rehearsal is harmless. It never lets the command run.
    pub(super) fn if_harmless(&self, job @ Job { session, call }: &Job) -> Option<Verdict> {
        let (record, grants) = (session.record(), session.grants());
        let subject =
            Subject { script: call.script.get(), grants: &grants, ..Subject::of_call(&call.current(), &call.request) };
        self.screen_job(job).ok().and_then(|_| self.on_harmless(&record, subject))
    }

    /// A command's output can hold any file, so the agent must be free to read.
    fn on_harmless(&self, session: &SessionRecord, subject: Subject) -> Option<Verdict> {
        let verdict = self.verdict(session, &Subject { is_harmless: true, ..subject });
        let may_read = || self.verdict(session, &Subject::of(FunctionName::ReadFile)).mode == Mode::Enabled;
        Some(verdict).filter(|it| it.mode == Mode::Enabled && it.is_for_harmless() && may_read())
    }

    /// Reads a command's line off the runtime's threads, if there is a rule or a granted prefix to hold it against.
    pub(super) async fn parse(
        &self,
        session: &SessionRecord,
        grants: &[Grant],
        command: Option<&Command>,
    ) -> Result<Option<Script>> {
        let has_prefix = grants.iter().any(|grant| matches!(grant.scope, Scope::Prefix(_)));
        let wanted =
            command.filter(|_| has_prefix || self.shared.config().policy().has_command_rules(Asker::of(session)));
        let Some(command) = wanted.cloned() else { return Ok(None) };
        let account = self.shared.resources.account(&session.key.org, &session.id);
        Ok(Some(account.run(Work::Short, move || Script::of(&command)).await?))
    }

    /// Parses the command of a call that was recovered, or that has come under rules or grants since.
    pub(super) async fn parse_once(&self, Job { session, call }: &Job) -> Result<()> {
        let command = call.request.command().filter(|_| call.script.get().is_none());
        if let Some(script) = self.parse(&session.record(), &session.grants(), command).await? {
            let _ = call.script.set(script);
        }
        Ok(())
    }

    /// Returns the effect, and whether it is that of a tool which is not accepted. Such a tool is assumed to write, and
    /// is never taken to be more harmless than when it was last accepted.
    fn effect(&self, org: &Name, subject: &Subject) -> (Effect, bool) {
        match self.accepted_tools.get(org, &subject.function) {
            Some(it) if it.holds_for(subject.definition) => (it.effect, false),
            Some(it) if !matches!(it.effect, Effect::Read | Effect::Draft | Effect::Create) => (it.effect, true),
            _ => (subject.function.effect(), subject.function.tool().is_some()),
        }
    }

    pub(super) fn verdict(&self, session: &SessionRecord, subject: &Subject) -> Verdict {
        let Subject { ref function, command, script, credential, running, hosts, grants, is_harmless, .. } = *subject;
        let (effect, is_unaccepted) = self.effect(&session.key.org, subject);
        let asker = Asker::of(session);
        let is_in_image = |program: &str| {
            !session.writable_root
                && self.shared.profile(session).is_ok_and(|profile| profile.root == RootMode::ReadOnly)
                && self.images.open(&session.image).is_ok_and(|image| {
                    image.holds_program(program, search_path(&image.env), &self.images.layout_of(session))
                })
        };
        let has_drifted = self.agents.has_drifted(asker.org, asker.agent);
        let config = self.shared.config();
        let network = config.profiles.get(&session.profile).map(|profile| profile.network.clone()).unwrap_or_default();
        let question = Question {
            asker,
            function,
            effect,
            is_unaccepted,
            command,
            script,
            credential,
            has_drifted,
            is_harmless,
            running,
            hosts,
            network: &network,
            grants,
            is_in_image: &is_in_image,
        };
        let verdict = config.policy().verdict(&question);
        let second = subject.also.clone().map(|function| self.verdict(session, &Subject::of(function)));
        second.filter(|second| second.mode > verdict.mode).unwrap_or(verdict)
    }
}

/// The error for a verdict of `disabled`. `credential` is the first that the call holds.
pub fn refusal_of(verdict: &Verdict, function: &FunctionName, credential: Option<&Credential>) -> Option<Error> {
    (verdict.mode == Mode::Disabled).then(|| match credential.filter(|_| verdict.is_about_credentials()) {
        Some(credential) => guard::refusal(credential).with("rule", verdict.rule()),
        None => verdict.refusal(Reason::FunctionDisabled, function),
    })
}
