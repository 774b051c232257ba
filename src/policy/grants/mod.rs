//! What grants lift, and who may decide for their own agent.

#[cfg(test)]
mod tests;

use super::{CommandRules, Mode, Policy, Question, Verdict, key};
use crate::model::{FunctionName, Grant, Id, Name, Scope, Timestamp};

/// The `rule` of a call that a grant has let through.
pub const GRANT: &str = "grant";

impl Policy<'_> {
    /// The functions whose calls a user of the organization may decide for their own agent.
    pub fn self_approval(&self, org: &Name) -> impl Iterator<Item = &FunctionName> {
        self.orgs.get(org).into_iter().flat_map(|org| &org.self_approval)
    }

    /// When a grant ends. A reload can bring that forward, by lowering `max_grant` or by taking the giver's right away.
    pub fn end_of(&self, grant: &Grant) -> Timestamp {
        let is_own_to_give = || self.self_approval(&grant.holder.key.org).any(|it| *it == grant.scope.function());
        match grant.giver_user.is_none() || is_own_to_give() {
            true => grant.expires_at.min(grant.created_at + self.max_grant),
            false => grant.created_at,
        }
    }

    pub fn honours(&self, grant: &Grant) -> bool {
        self.end_of(grant) > Timestamp::now().max(grant.created_at)
    }

    /// Lifts the `confirm` of the default, `[functions]` or the agent's table. `tables` are that layer's command rules.
    pub(super) fn lift_for_command(&self, question: &Question, verdict: Verdict, tables: &[&CommandRules]) -> Verdict {
        let is_liftable = verdict.mode == Mode::Confirm && *question.function == FunctionName::RunCommand;
        if !is_liftable || question.command.is_some_and(|command| command.as_root) {
            return verdict;
        }
        let grants: Vec<_> = question.grants.iter().filter(|grant| self.honours(grant)).collect();
        if let Some(all) = grants.iter().find(|grant| grant.scope == Scope::Commands) {
            return granted(vec![all]);
        } else if question.command.is_none() || !grants.iter().any(|it| matches!(it.scope, Scope::Prefix(_))) {
            return verdict;
        }
        match question.check_granted(&grants, tables) {
            Ok(used) if used.is_empty() => verdict,
            Ok(used) => granted(used),
            Err(obstacle) => verdict.saying(format_args!("the grants do not cover it: {obstacle}")),
        }
    }

    /// The mode of a write while approved commands run. A grant lifts the host's `confirm`, if it covers all of them.
    pub(super) fn on_edit(&self, question: &Question) -> Verdict {
        let org = question.asker.org;
        let verdict = self.edits_while_running(org);
        if verdict.mode != Mode::Confirm || self.override_of_edits(org).is_some_and(|it| it.mode != Mode::Enabled) {
            return verdict;
        }
        let covering = |command: &Id| {
            let covers = |grant: &Grant| grant.scope == Scope::Commands || grant.commands.contains(command);
            question.grants.iter().find(|grant| covers(grant) && self.honours(grant))
        };
        question.running.iter().map(covering).collect::<Option<_>>().map_or(verdict, granted)
    }
}

fn granted(mut grants: Vec<&Grant>) -> Verdict {
    grants.sort_by_key(|grant| &grant.id);
    grants.dedup_by_key(|grant| &grant.id);
    let each: Vec<_> = grants.iter().map(|grant| format!("{} from {}", grant.scope, grant.given_by())).collect();
    let verdict = Verdict::new(Mode::Enabled, key(&[GRANT])).saying(each.join(", "));
    Verdict { grants: grants.into_iter().cloned().collect(), ..verdict }
}
