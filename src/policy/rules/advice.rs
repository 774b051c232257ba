//! Finds command rules that are valid, and will not do what their author most likely means.

use super::is_builtin_that_changes_the_shell;
use crate::policy::{
    CommandRules,
    settings::CommandRule,
    shell::{is_reserved_word, is_wrapper_or_shell},
};

/// Well-known programs that run other code, by where they find it.
const RUNS_OTHER_CODE: [(&str, &str); 4] = [
    ("what a staged .git/config or hook names", "git gh hg"),
    (
        "the project's own files and settings",
        "bazel bundle cargo cmake composer ctest docker dotnet eslint go gradle hatch jest just make mvn mypy ninja nox \
         npm npx pip pip3 pipx pnpm poetry pre-commit prettier pylint pytest rake tox tsc uv uvx vite vitest yarn",
    ),
    (
        "any program that it is given",
        "awk bun deno gawk java lua mawk node nodejs perl php psql pypy python ruby Rscript sed sqlite3 tclsh",
    ),
    (
        "a command from its options",
        "c++ cc clang fd g++ gcc gdb less man rg rsync rustc scp sort split ssh tar vi vim zip",
    ),
];
const WRITABLE_FOLDERS: [&str; 5] = ["/workspace/", "/dev/shm/", "/home/", "/tmp/", "/var/tmp/"];

impl CommandRules {
    /// The warnings about these rules, each with the name of its list: `allow`, `confirm` or `deny`.
    pub fn warnings(&self) -> Vec<(&'static str, String)> {
        let lists = [("allow", &self.allow), ("confirm", &self.confirm), ("deny", &self.deny)];
        let warnings = lists.into_iter().flat_map(|(list, rules)| {
            rules.iter().filter_map(move |rule| {
                let warning = never_matches(rule).or_else(|| (list == "allow").then(|| of_allow_rule(rule))?)?;
                Some((list, format!("has {:?}, which {warning}", rule.text)))
            })
        });
        warnings.collect()
    }
}

fn never_matches(rule: &CommandRule) -> Option<String> {
    let program = &rule.words[0];
    let reason = match program {
        _ if program.contains('=') => "a rule starts with a program, and `variables` lists what may be set",
        _ if program.contains(' ') => "it is quoted as one word",
        _ if is_reserved_word(program) => "it starts with a keyword of the shell, and not with a program",
        _ => return None,
    };
    Some(format!("can never match: {reason}"))
}

fn of_allow_rule(rule: &CommandRule) -> Option<String> {
    let program = &rule.words[0];
    let is_relative = program.contains('/') && !program.starts_with('/');
    if is_relative || WRITABLE_FOLDERS.iter().any(|folder| program.starts_with(folder)) {
        return Some("can never match: only a program of the read-only image can be allowed".into());
    }
    if is_builtin_that_changes_the_shell(program) {
        return Some("can never match in a shell line: it is a builtin that can change the shell".into());
    }
    // `python3.12` is `python`.
    let file_name = program.rsplit('/').next().unwrap_or(program);
    let names = [file_name, file_name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')];
    let known = RUNS_OTHER_CODE.iter().find(|(_, programs)| programs.split(' ').any(|it| names.contains(&it)));
    let source = match known {
        Some((source, _)) => source,
        None if is_wrapper_or_shell(file_name) || file_name == "find" => "other programs or scripts",
        None => return None,
    };
    Some(format!("may let unreviewed code run: {file_name} runs {source}"))
}
