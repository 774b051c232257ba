//! Works out which grants a review proposes. It proposes none that policy would leave without effect.

use std::time::Duration;

use super::{Subject, Verdicts};
use crate::{
    model::*,
    policy::{Mode, Script, propose_prefixes},
    resources::Work,
    supervisor::gate::call::Job,
};

impl Verdicts {
    pub(in crate::supervisor::gate) async fn propose_grants(&self, Job { session, call }: &Job) -> Result<Vec<Scope>> {
        // The record's request is masked, so no proposal shows a credential.
        let call = call.current();
        let command = call.request.command().cloned();
        let is_held_by_command = call.request.function().is_write() && !session.running_approved_commands().is_empty();
        if self.shared.config().approvals.max_grant.is_zero() || (command.is_none() && !is_held_by_command) {
            return Ok(Vec::new());
        }
        let record = session.record();
        let would_lift = |scope: &Scope| self.would_lift(&record, &call, scope);
        let mut scopes = match command {
            Some(command) => session.account.run(Work::Short, move || propose_prefixes(&Script::of(&command))).await?,
            None => Vec::new(),
        };
        scopes.extend([Scope::Edits, Scope::Commands]);
        scopes.retain(would_lift);
        Ok(scopes)
    }

    /// Whether the plainest call that a grant is for needs approval without it, and none with it.
    fn would_lift(&self, session: &SessionRecord, call: &ToolCall, scope: &Scope) -> bool {
        let running = [call.id.clone()];
        let words = if let Scope::Prefix(words) = scope { words.clone() } else { vec!["./program".into()] };
        let command = Command::new(Program::Shell(Program::Argv(words).line()));
        let script = Script::of(&command);
        let mode_under = |grants: &[Grant]| {
            let subject = match scope {
                Scope::Edits => Subject { running: &running, ..Subject::of(FunctionName::StageFiles) },
                _ => {
                    Subject { command: Some(&command), script: Some(&script), ..Subject::of(FunctionName::RunCommand) }
                }
            };
            self.verdict(session, &Subject { grants, ..subject }).mode
        };
        let grant = Grant {
            id: call.id.clone(),
            holder: call.provenance(),
            generation: call.generation,
            scope: scope.clone(),
            commands: running.to_vec(),
            call_id: call.id.clone(),
            giver: String::new(),
            giver_user: None,
            giver_token: None,
            created_at: Timestamp::now(),
            expires_at: Timestamp::now() + Duration::from_hours(1),
        };
        mode_under(&[]) == Mode::Confirm && mode_under(&[grant]) == Mode::Enabled
    }
}
