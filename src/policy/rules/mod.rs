//! Command rules. They save approvers time and catch mistakes; isolation is the boundary.

mod advice;
mod matching;
mod proposals;
#[cfg(test)]
mod tests;

use self::matching::{Match, match_rule};
pub use self::proposals::propose_prefixes;
use super::{
    settings::CommandRule,
    shell::{Invocation, Word},
    *,
};
use crate::model::{Command, Grant, Scope, Stdin};

/// Bash's builtins, which it runs whatever the image holds. The harmless ones change no variable and
/// evaluate no argument.
const HARMLESS_BUILTINS: [&str; 6] = [":", "cd", "echo", "false", "pwd", "true"];
const OTHER_BUILTINS: &str = ". [ alias bg bind break builtin caller command compgen complete compopt continue declare \
    dirs disown enable eval exec exit export fc fg getopts hash help history jobs kill let local logout mapfile popd \
    printf pushd read readarray readonly return set shift shopt source suspend test times trap type typeset ulimit umask \
    unalias unset wait";
const NOT_PARSED: &str = "it has not been parsed";

/// A table of rules, and its key.
type Rules<'a> = (&'a CommandRules, Key);

fn is_builtin_that_changes_the_shell(program: &str) -> bool {
    OTHER_BUILTINS.split(' ').any(|builtin| builtin == program)
}

impl Question<'_> {
    /// Turns the `confirm` of the rules' own layer into `enabled`, if they allow every part of the line, or all
    /// that is harmless.
    pub(super) fn allow(&self, verdict: Verdict, rules: Option<&Rules>) -> Verdict {
        let (Mode::Confirm, Some(command), Some((rules, table))) = (verdict.mode, self.command, rules) else {
            return verdict;
        };
        if rules.allow_harmless && self.is_harmless && !command.as_root {
            return Verdict::new(Mode::Enabled, [table.clone(), key(&[ALLOW_HARMLESS])].concat());
        } else if rules.allow.is_empty() {
            return verdict;
        }
        match self.script.map_or(Err(NOT_PARSED.into()), |script| self.check_allowed(command, script, rules)) {
            Ok(()) => Verdict::new(Mode::Enabled, [table.clone(), key(&["allow"])].concat()),
            Err(obstacle) => verdict.saying(format_args!("{}.allow does not cover it: {obstacle}", table.join("."))),
        }
    }

    /// A `deny` rule refuses a line that matches it. A line that might match any rule pauses.
    pub(super) fn restrain(&self, (rules, table): &Rules) -> Option<Verdict> {
        if self.command.is_none() || (rules.deny.is_empty() && rules.confirm.is_empty()) {
            return None;
        }
        let invocations = self.script.map_or(&[][..], |script| &script.invocations);
        let matches = [("deny", &rules.deny), ("confirm", &rules.confirm)].into_iter().flat_map(|(name, list)| {
            list.iter().map(move |rule| {
                let closest = invocations.iter().map(|it| match_rule(&rule.words, &it.words)).max();
                (closest.unwrap_or(Match::No), name, rule)
            })
        });
        // The closest match wins. Among equals, the first does.
        let (mode, verb, name, rule) = match matches.min_by_key(|(closeness, ..)| std::cmp::Reverse(*closeness))? {
            (Match::Yes, name @ "deny", rule) => (Mode::Disabled, "matches", name, rule),
            (Match::Yes, name, rule) => (Mode::Confirm, "matches", name, rule),
            (Match::Maybe, name, rule) => (Mode::Confirm, "might match", name, rule),
            (Match::No, ..) => {
                let doubt = self.script.map_or(Some(NOT_PARSED), |script| script.doubt)?;
                let verdict = Verdict::new(Mode::Confirm, table.clone());
                return Some(verdict.saying(format_args!("what it runs cannot be told: {doubt}")));
            }
        };
        Some(
            Verdict::new(mode, [table.clone(), key(&[name])].concat())
                .saying(format_args!("it {verb} {:?}", rule.text)),
        )
    }

    /// Checks that the allow rules cover the whole command. The error says why they do not.
    fn check_allowed(&self, command: &Command, script: &Script, rules: &CommandRules) -> Result<(), String> {
        check_plain(command, script, &[rules])?;
        script.invocations.iter().try_for_each(|invocation| self.check_program(invocation, &rules.allow))
    }

    /// Checks that each part of the command has a granted prefix, or else is allowed. Returns the grants that it needs.
    pub(super) fn check_granted<'g>(
        &self,
        grants: &[&'g Grant],
        tables: &[&CommandRules],
    ) -> Result<Vec<&'g Grant>, String> {
        let (command, script) = self.command.zip(self.script).ok_or(NOT_PARSED)?;
        check_plain(command, script, tables)?;
        let allowed: Vec<_> = tables.iter().flat_map(|rules| rules.allow.clone()).collect();
        let mut used = Vec::new();
        for invocation in &script.invocations {
            let Err(obstacle) = self.check_program(invocation, &allowed) else { continue };
            let covers =
                |grant: &&&Grant| matches!(&grant.scope, Scope::Prefix(words) if begins_with(invocation, words));
            used.push(*grants.iter().find(covers).ok_or(obstacle)?);
        }
        Ok(used)
    }

    fn check_program(&self, invocation: &Invocation, rules: &[CommandRule]) -> Result<(), String> {
        let Invocation { words, is_in_shell, .. } = invocation;
        if words.iter().any(|word| word.literal().is_none() && word.may_be_option()) {
            return Err("a word of it is a pattern that could expand to an option".into());
        }
        let program = words.first().and_then(Word::literal).ok_or("the name of a program is not literal")?;
        match program {
            _ if !rules.iter().any(|rule| begins_with(invocation, &rule.words)) => {
                Err(format!("no rule matches {program:?}"))
            }
            _ if *is_in_shell && HARMLESS_BUILTINS.contains(&program) => Ok(()),
            _ if *is_in_shell && is_builtin_that_changes_the_shell(program) => {
                Err(format!("{program:?} is a builtin that can change the shell"))
            }
            _ if (self.is_in_image)(program) => Ok(()),
            _ => Err(format!("{program:?} is not in a read-only image")),
        }
    }
}

/// Checks that a line does nothing but run its programs, with arguments that are literal or patterns.
fn check_plain(command: &Command, script: &Script, tables: &[&CommandRules]) -> Result<(), String> {
    let irregularity = script.irregularity.or((command.stdin != Stdin::Null).then_some("it has stdin"));
    if let Some(irregularity) = irregularity.or(command.as_root.then_some("it runs as root")) {
        return Err(irregularity.into());
    }
    if let Some(name) = script.variables.iter().find(|name| !tables.iter().any(|it| it.variables.contains(*name))) {
        return Err(format!("it sets {name:?}"));
    }
    let mut words = script.invocations.iter().flat_map(|it| &it.words);
    match words.all(|word| word.literal().is_some() || word.is_pattern) {
        true => Ok(()),
        false => Err("a word of it is not literal".into()),
    }
}

/// A prefix may also spell out a wrapper together with what it runs.
fn begins_with(Invocation { words, wrapped_in, .. }: &Invocation, prefix: &[String]) -> bool {
    let is_spelled_out = !wrapped_in.is_empty() && prefix.len() > wrapped_in.len();
    starts_with(words.iter(), prefix) || (is_spelled_out && starts_with(wrapped_in.iter().chain(words), prefix))
}

fn starts_with<'a>(mut words: impl Iterator<Item = &'a Word>, prefix: &[String]) -> bool {
    prefix.iter().all(|wanted| words.next().and_then(Word::literal) == Some(wanted))
}
