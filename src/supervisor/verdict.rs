//! Gathers what policy needs to know about a call, and turns its verdict into an answer.

use super::{Supervisor, environment::search_path, gate::Job, guard, session::Session};
use crate::{
    config::RootMode,
    model::*,
    policy::{Asker, Mode, Question, Verdict},
};

impl Supervisor {
    /// The checks that need no waiting. The verdict is never `disabled`, which is an error.
    pub(super) fn screen(
        &self,
        session: &Session,
        generation: Option<u32>,
        request: &Request,
        credentials: &[Credential],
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
        let verdict = self.verdict(&record, function, request.command(), !credentials.is_empty());
        match (verdict.mode, credentials.first()) {
            (Mode::Disabled, Some(credential)) if verdict.is_about_credentials() => {
                Err(guard::refusal(credential).with("rule", verdict.rule()))
            }
            (Mode::Disabled, _) => Err(verdict.refusal(Reason::FunctionDisabled, function)),
            _ => match generation.filter(|_| function.uses_workspace()) {
                Some(expected) => record.check_generation(expected).map(|()| verdict),
                None => Ok(verdict),
            },
        }
    }

    pub(super) fn screen_job(&self, Job { session, call }: &Job) -> Result<Verdict> {
        let record = call.current();
        // Frozen copies no longer depend on the workspace.
        let generation = record.published.is_empty().then_some(record.generation);
        self.screen(session, generation, call.exact.get().unwrap_or(&record.request), &record.credentials)
    }

    pub(super) fn verdict(
        &self,
        session: &SessionRecord,
        function: Function,
        command: Option<&Command>,
        has_credential: bool,
    ) -> Verdict {
        let asker = asker(session);
        let is_in_image = |program: &str| {
            !session.writable_root
                && self.profile(session).is_ok_and(|profile| profile.root == RootMode::ReadOnly)
                && self.image(&session.image).is_ok_and(|image| image.holds_program(program, search_path(&image.env)))
        };
        let has_drifted = self.has_drifted(asker.org, asker.agent);
        let question = Question { asker, function, command, has_credential, has_drifted, is_in_image: &is_in_image };
        self.config().policy().verdict(&question)
    }
}

pub fn asker(session: &SessionRecord) -> Asker<'_> {
    Asker { org: &session.key.org, user: &session.user, agent: &session.agent, profile: &session.profile }
}
