//! Gathers what policy needs to know about a call, and turns its verdict into an answer.

use super::{Supervisor, call::Call, environment::search_path, gate::Job, guard, session::Session};
use crate::{
    config::RootMode,
    model::*,
    policy::{Asker, Mode, Question, Script, Verdict},
};

/// What policy is asked about.
pub struct Subject<'a> {
    pub function: FunctionName,
    pub command: Option<&'a Command>,
    pub script: Option<&'a Script>,
    pub has_credential: bool,
    /// Of a tool, once its server has been asked.
    pub definition: Option<Digest>,
    /// It is a write, and a process of an approved command lives.
    pub is_edit_while_running: bool,
}

impl<'a> Subject<'a> {
    pub fn of(function: FunctionName) -> Self {
        Self {
            function,
            command: None,
            script: None,
            has_credential: false,
            definition: None,
            is_edit_while_running: false,
        }
    }

    pub fn of_request(request: &'a Request, credentials: &[Credential]) -> Self {
        Self { command: request.command(), has_credential: !credentials.is_empty(), ..Self::of(request.function()) }
    }

    pub fn of_call(call: &ToolCall, request: &'a Request) -> Self {
        Self { definition: call.tool.as_ref().map(|pin| pin.digest), ..Self::of_request(request, &call.credentials) }
    }
}

impl Supervisor {
    /// The checks that need no waiting. The verdict is never `disabled`, which is an error.
    pub(super) fn screen(
        &self,
        session: &Session,
        generation: Option<u32>,
        request: &Request,
        call: Option<&Call>,
    ) -> Result<Verdict> {
        let (record, function) = (session.record(), request.function());
        if function.uses_workspace() { session.check_usable() } else { session.check_exists() }?;
        let profile = self.profile(&record)?;
        if request.command().is_some_and(|command| command.as_root) && profile.root != RootMode::Writable {
            return Err(Error::invalid("only a profile with root = \"writable\" runs commands as root"));
        }
        let longest = profile.limits.max_command_timeout;
        if request.timeout() > Some(longest) {
            let message = format!("the timeout is over {}", humantime::format_duration(longest));
            return Err(Error::limit(Reason::InvalidArgument, "max_command_timeout", message));
        }
        let subject = match call {
            None => Subject::of_request(request, &[]),
            Some(call) => Subject {
                script: call.script.get(),
                is_edit_while_running: function.is_write() && session.has_approved_process(),
                ..Subject::of_call(&call.current(), request)
            },
        };
        let verdict = self.verdict(&record, &subject);
        let credential = call.and_then(|call| call.current().credentials.first().cloned());
        refusal_of(&verdict, &function, credential.as_ref()).map_or(Ok(()), Err)?;
        match generation.filter(|_| function.uses_workspace()) {
            Some(expected) => record.check_generation(expected).map(|()| verdict),
            None => Ok(verdict),
        }
    }

    pub(super) fn screen_job(&self, Job { session, call }: &Job) -> Result<Verdict> {
        let record = call.current();
        // Frozen copies no longer depend on the workspace.
        let generation = record.published.is_empty().then_some(record.generation);
        self.screen(session, generation, call.exact.get().unwrap_or(&record.request), Some(call))
    }

    /// Reads a command's line off the runtime's threads, if there is a rule to hold it against.
    pub(super) async fn parse(&self, session: &SessionRecord, command: Option<&Command>) -> Result<Option<Script>> {
        let wanted = command.filter(|_| self.config().policy().has_command_rules(asker(session)));
        let Some(command) = wanted.cloned() else { return Ok(None) };
        Ok(Some(tokio::task::spawn_blocking(move || Script::of(&command)).await?))
    }

    /// For a call that was recovered, or that has been given rules by a reload.
    pub(super) async fn parse_once(&self, Job { session, call }: &Job) -> Result<()> {
        let record = call.current();
        let command = call.exact.get().unwrap_or(&record.request).command().filter(|_| call.script.get().is_none());
        if let Some(script) = self.parse(&session.record(), command).await? {
            let _ = call.script.set(script);
        }
        Ok(())
    }

    /// With whether it is a tool that is not accepted. Such a one can write, and is no tamer than it was last accepted as.
    pub(super) fn effect(&self, org: &Name, subject: &Subject) -> (Effect, bool) {
        match self.acceptance(org, &subject.function) {
            Some(it) if it.holds_for(subject.definition) => (it.effect, false),
            Some(it) if !matches!(it.effect, Effect::Read | Effect::Draft | Effect::Create) => (it.effect, true),
            _ => (subject.function.effect(), subject.function.tool().is_some()),
        }
    }

    pub(super) fn verdict(&self, session: &SessionRecord, subject: &Subject) -> Verdict {
        let Subject { ref function, command, script, has_credential, is_edit_while_running, .. } = *subject;
        let (effect, is_unaccepted) = self.effect(&session.key.org, subject);
        let asker = asker(session);
        let is_in_image = |program: &str| {
            !session.writable_root
                && self.profile(session).is_ok_and(|profile| profile.root == RootMode::ReadOnly)
                && self.image(&session.image).is_ok_and(|image| image.holds_program(program, search_path(&image.env)))
        };
        let has_drifted = self.has_drifted(asker.org, asker.agent);
        let question = Question {
            asker,
            function,
            effect,
            is_unaccepted,
            command,
            script,
            has_credential,
            has_drifted,
            is_edit_while_running,
            is_in_image: &is_in_image,
        };
        self.config().policy().verdict(&question)
    }
}

/// The error for a verdict of `disabled`. `credential` is the first that the call holds.
pub fn refusal_of(verdict: &Verdict, function: &FunctionName, credential: Option<&Credential>) -> Option<Error> {
    (verdict.mode == Mode::Disabled).then(|| match credential.filter(|_| verdict.is_about_credentials()) {
        Some(credential) => guard::refusal(credential).with("rule", verdict.rule()),
        None => verdict.refusal(Reason::FunctionDisabled, function),
    })
}

pub fn asker(session: &SessionRecord) -> Asker<'_> {
    Asker { org: &session.key.org, user: &session.user, agent: &session.agent, profile: &session.profile }
}
