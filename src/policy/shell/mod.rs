//! What a command would run, as far as its text can tell.
//!
//! A line is read once from left to right, by bash's rules, and no tree is built: each simple command is noted as it is
//! met. Whatever the parser does not know for certain puts the script in doubt, and then rules pause it.
//!
//! The parser is our own because the line is hostile, and it runs in the daemon. brush-parser backtracks for a time that
//! is exponential in the nesting. tree-sitter-bash takes gigabytes to recover from `a|a|a|...`, where no time limit
//! reaches it, and it reads quotes and here-documents otherwise than bash does.

mod analysis;
mod builtins;
mod grammar;
mod heredoc;
mod parser;
mod pieces;
mod quoting;
mod simple_command;
mod word;
mod wrappers;

use std::collections::BTreeSet;

use self::analysis::Analysis;
pub use self::{builtins::is_reserved_word, word::Word, wrappers::is_wrapper_or_shell};
use crate::model::{Command, Program};

/// Why it cannot be told what a line runs.
type Doubt = &'static str;

const UNREADABLE: Doubt = "it cannot be parsed";
const TOO_COMPLEX: Doubt = "it is too large or too deeply nested";
const NOT_LITERAL: Doubt = "a word of it is not literal";
const EVALUATES_TEXT: Doubt = "bash may read a text in it as arithmetic or as a variable's name, and so run it";

/// A program and its arguments.
#[derive(Debug)]
pub struct Invocation {
    pub words: Vec<Word>,
    /// The words of the wrappers that run it, such as `timeout 5`.
    pub wrapped_in: Vec<Word>,
    /// A shell starts it, and so would run a builtin of that name.
    pub is_in_shell: bool,
}

#[derive(Debug, Default)]
pub struct Script {
    /// Those in substitutions, loops, wrappers and `sh -c` too.
    pub invocations: Vec<Invocation>,
    /// The names that it assigns to, and those of the command's environment.
    pub variables: BTreeSet<String>,
    /// The first thing that makes it more than plain commands joined by pipes, `;`, `&&` and `||`.
    pub irregularity: Option<&'static str>,
    /// The first reason why it may run more than `invocations` holds.
    pub doubt: Option<Doubt>,
}

/// `sh` may be dash, which reads some of bash's syntax as commands.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Bash,
    Posix,
}

impl Script {
    /// Takes time and memory in proportion to the command's length.
    pub fn of(command: &Command) -> Self {
        let mut analysis = Analysis::default();
        command.env.iter().for_each(|(name, value)| analysis.assign(name, &Word::of(value)));
        match &command.program {
            Program::Shell(line) => analysis.read_line(line, Dialect::Bash),
            Program::Argv(argv) => analysis.invoke(argv.iter().map(|word| Word::of(word)).collect(), Vec::new(), None),
        }
        analysis.conclude()
    }
}
