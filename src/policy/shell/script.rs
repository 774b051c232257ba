//! The result of parsing a command.

use std::collections::BTreeSet;

use super::word::Word;

/// A reason why the parser cannot tell what a line runs.
pub type Doubt = &'static str;

pub const UNREADABLE: Doubt = "it cannot be parsed";
pub const TOO_COMPLEX: Doubt = "it is too large or too deeply nested";
pub const NOT_LITERAL: Doubt = "a word of it is not literal";
pub const EVALUATES_TEXT: Doubt = "bash may read a text in it as arithmetic or as a variable's name, and so run it";

/// A program and its arguments.
#[derive(Debug)]
pub struct Invocation {
    pub words: Vec<Word>,
    /// The words of the wrappers that run it, such as `timeout 5`.
    pub wrapped_in: Vec<Word>,
    /// Whether a shell starts the program, and so would run a builtin of that name.
    pub is_in_shell: bool,
}

#[derive(Debug, Default)]
pub struct Script {
    /// Every program that it runs, including those in substitutions, loops, wrappers and `sh -c`.
    pub invocations: Vec<Invocation>,
    /// The names that it assigns to, and those of the command's environment.
    pub variables: BTreeSet<String>,
    /// The first thing that makes it more than plain commands joined by pipes, `;`, `&&` and `||`.
    pub irregularity: Option<&'static str>,
    /// The first reason why it may run more than `invocations` holds.
    pub doubt: Option<Doubt>,
}

/// Which shell reads a line. `sh` may be dash, which reads some of bash's syntax as commands.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Bash,
    Posix,
}
