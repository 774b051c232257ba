//! Proposes the prefixes that an approver might grant with a command.

use super::matching::is_subcommand;
use crate::{
    model::Scope,
    policy::shell::{Invocation, Script, Word},
};

const MAX_PROPOSED: usize = 8;
/// Programs whose first argument says what they do.
const WITH_SUBCOMMANDS: &str = "apt apt-get bazel bun bundle cargo composer conda deno docker dotnet gh git go gradle hatch mvn npm npx pip pipx \
     pnpm poetry uv uvx yarn";
/// Programs that run whatever they are given. To grant one by itself would be to grant every command.
const INTERPRETERS: &str = ". awk bash dash eval gawk lua node perl php pypy python ruby sh source zsh";

/// One prefix for each different program of a line.
pub fn propose_prefixes(script: &Script) -> Vec<Scope> {
    let mut proposed = Vec::new();
    for scope in script.invocations.iter().filter_map(prefix_of) {
        if !proposed.contains(&scope) && proposed.len() < MAX_PROPOSED {
            proposed.push(scope);
        }
    }
    proposed
}

fn prefix_of(invocation: &Invocation) -> Option<Scope> {
    let words: Vec<_> = invocation.words.iter().map_while(Word::literal).take(4).collect();
    let file_name = words.first()?.rsplit('/').next()?;
    // `python3.12` is `python`.
    let name = file_name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_in = |list: &str| list.split(' ').any(|it| it == name || it == file_name);
    let length = match words[1..] {
        ["-m", "pip", action] if is_in(INTERPRETERS) && is_subcommand(action) => 4,
        ["-m", _, ..] if is_in(INTERPRETERS) => 3,
        [script, ..] if is_in(INTERPRETERS) && !script.starts_with('-') => 2,
        ["run" | "exec", task, ..] if is_in(WITH_SUBCOMMANDS) && is_subcommand(task) => 3,
        [action, ..] if is_in(WITH_SUBCOMMANDS) && is_subcommand(action) => 2,
        _ if is_in(INTERPRETERS) || is_in(WITH_SUBCOMMANDS) => return None,
        _ => 1,
    };
    // Only what an approver could send back is proposed.
    Scope::Prefix(words[..length].iter().map(ToString::to_string).collect()).to_string().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Command, Program};

    #[test]
    fn a_proposal_names_what_a_program_is_asked_to_do() {
        for (line, want) in [
            ("cd x && .venv/bin/pytest tests -q | tail", "cd, .venv/bin/pytest, tail"),
            ("git status -s; git status; npm run build", "git status, npm run build"),
            ("python3.12 -m pytest -x; python -m pip install a", "python3.12 -m pytest, python -m pip install"),
            ("python3 'my script.py' 1", "python3 'my script.py'"),
            ("python3 -c 'print(1)'; git -C x push; $X; bash", ""),
        ] {
            let proposed = propose_prefixes(&Script::of(&Command::new(Program::Shell(line.into()))));
            let proposed: Vec<_> = proposed.iter().map(|scope| scope.to_string().replace("prefix:", "")).collect();
            assert_eq!(proposed.join(", "), want);
        }
    }
}
