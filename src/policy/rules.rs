//! Command rules. They save approvers time and catch mistakes; isolation is the boundary.

use std::cell::OnceCell;

use super::{
    settings::CommandRule,
    shell::{Invocation, Script},
    *,
};
use crate::model::{Command, Program, Stdin};

/// Bash runs these itself, whatever the image holds. The harmless ones change no variable and evaluate no argument.
const HARMLESS_BUILTINS: [&str; 6] = [":", "cd", "echo", "false", "pwd", "true"];
const OTHER_BUILTINS: &str = ". [ alias bg bind break builtin caller command compgen complete compopt continue declare \
    dirs disown enable eval exec exit export fc fg getopts hash help history jobs kill let local logout mapfile popd \
    printf pushd read readarray readonly return set shift shopt source suspend test times trap type typeset ulimit umask \
    unalias unset wait";
/// Programs that run another, named somewhere among their arguments.
pub const WRAPPERS: [&str; 13] = [
    "builtin", "busybox", "command", "env", "exec", "find", "nice", "nohup", "setsid", "stdbuf", "sudo", "timeout",
    "xargs",
];

/// A command under judgement. It is parsed only if there is a rule to hold it against.
pub struct Line<'a> {
    question: &'a Question<'a>,
    script: OnceCell<Script>,
}

/// A table of rules, and its key.
type Rules<'a> = (&'a CommandRules, Key);

impl<'a> Line<'a> {
    pub fn new(question: &'a Question<'a>) -> Self {
        Self { question, script: OnceCell::new() }
    }

    /// Turns the `confirm` of the rules' own layer into `enabled`, if they allow every part of the line.
    pub fn allow(&self, verdict: Verdict, rules: Option<&Rules>) -> Verdict {
        let (Mode::Confirm, Some(command), Some((rules, table))) = (verdict.mode, self.question.command, rules) else {
            return verdict;
        };
        match (!rules.allow.is_empty()).then(|| self.obstacle(command, rules)) {
            None => verdict,
            Some(None) => Verdict::new(Mode::Enabled, [table.clone(), key(&["allow"])].concat()),
            Some(Some(obstacle)) => {
                verdict.saying(format_args!("{}.allow does not cover it: {obstacle}", table.join(".")))
            }
        }
    }

    /// The verdict of a `deny` or `confirm` rule that matches any part of the line, or might.
    pub fn restrain(&self, (rules, table): &Rules) -> Option<Verdict> {
        let command = self.question.command.filter(|_| !rules.deny.is_empty() || !rules.confirm.is_empty())?;
        let script = self.script(command);
        let lists = [(Mode::Disabled, "deny", &rules.deny), (Mode::Confirm, "confirm", &rules.confirm)];
        for (mode, name, list) in lists {
            if let Some(rule) = list.iter().find(|rule| script.invocations.iter().any(|it| may_be(rule, it))) {
                let verdict = Verdict::new(mode, [table.clone(), key(&[name])].concat());
                return Some(verdict.saying(format_args!("it matches {:?}", rule.text)));
            }
        }
        script.is_opaque.then(|| Verdict::new(Mode::Confirm, table.clone()).saying("what it runs cannot be told"))
    }

    fn script(&self, command: &Command) -> &Script {
        self.script.get_or_init(|| Script::of(&command.program))
    }

    fn obstacle(&self, command: &Command, rules: &CommandRules) -> Option<String> {
        let script = self.script(command);
        let irregular = script.irregularity.or((command.stdin != Stdin::Null).then_some("it has stdin"));
        let irregular = irregular.or(command.as_root.then_some("it runs as root"));
        let unlisted = command.env.keys().chain(&script.variables).find(|name| !rules.variables.contains(*name));
        let in_shell = matches!(command.program, Program::Shell(_));
        let refusal = |invocation: &Invocation| {
            let program = invocation.first()?.as_deref()?;
            let matches = |rule: &CommandRule| starts_with(invocation, &rule.words);
            match program {
                _ if !rules.allow.iter().any(matches) => Some(format!("no rule matches {program:?}")),
                _ if in_shell && HARMLESS_BUILTINS.contains(&program) => None,
                _ if in_shell && OTHER_BUILTINS.split(' ').any(|builtin| builtin == program) => {
                    Some(format!("{program:?} is a builtin that can change the shell"))
                }
                _ => {
                    (!(self.question.is_in_image)(program)).then(|| format!("{program:?} is not in a read-only image"))
                }
            }
        };
        irregular
            .map(String::from)
            .or_else(|| unlisted.map(|name| format!("it sets {name:?}")))
            .or_else(|| script.invocations.iter().find_map(refusal))
    }
}

fn starts_with(words: &[Option<String>], start: &[String]) -> bool {
    words.len() >= start.len() && words.iter().zip(start).all(|(word, wanted)| word.as_ref() == Some(wanted))
}

/// Generous: the program by its last name, also behind a wrapper, with the rule's other words anywhere after it, in order.
fn may_be(rule: &CommandRule, invocation: &Invocation) -> bool {
    let name = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    let mut words = invocation.iter().flatten();
    let is_wrapped = words.clone().next().is_some_and(|first| WRAPPERS.contains(&&*name(first)));
    let reach = if is_wrapped { usize::MAX } else { 1 };
    words.by_ref().take(reach).any(|word| name(word) == name(&rule.words[0]))
        && rule.words[1..].iter().all(|wanted| words.any(|word| word == wanted))
}
