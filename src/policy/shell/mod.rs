//! What a command would run, as far as its text can tell.
//!
//! tree-sitter-bash finds a line's structure (`syntax`). Its grammar is made for editors, and is looser than bash about
//! quotes and spaces, so the words between its operators and keywords are read again by bash's own rules (`reader`,
//! `lexer`). Wherever the two disagree, or the text alone cannot tell, the script is in doubt.

mod builtins;
mod heredoc;
mod lexer;
mod reader;
mod syntax;
mod word;
mod wrappers;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

pub use self::{builtins::is_reserved_word, word::Word, wrappers::is_wrapper_or_shell};
use crate::model::{Command, Program};

/// For the whole of one command. An ordinary line takes well under a millisecond.
const TIME_LIMIT: Duration = Duration::from_secs(2);
/// Substitutions, `sh -c`, `eval` and wrappers within each other.
const MAX_NESTING: usize = 12;
const MAX_INVOCATIONS: usize = 4096;

/// Why it cannot be told what a line runs.
type Doubt = &'static str;

const UNREADABLE: Doubt = "it cannot be parsed";
const NOT_LITERAL: &str = "a word of it is not literal";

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

/// A script in the making, with the facts that matter only in combination.
struct Analysis {
    script: Script,
    deadline: Instant,
    depth: usize,
    /// The variables that may hold something other than a number.
    texts: BTreeSet<String>,
    /// The variables that are read as arithmetic, in which bash runs a subscript such as `a[$(id)]`.
    evaluated: BTreeSet<String>,
    /// `declare` runs the substitutions in a text that it assigns to an array.
    has_array: bool,
    declares_text: bool,
    /// The files that it writes, and the names of the files that it runs.
    written: Vec<Word>,
    executed: BTreeSet<String>,
}

impl Script {
    /// Blocks, for a time that is bounded.
    pub fn of(command: &Command) -> Self {
        let mut analysis = Analysis {
            script: Self::default(),
            deadline: Instant::now() + TIME_LIMIT,
            depth: 0,
            texts: BTreeSet::new(),
            evaluated: BTreeSet::new(),
            has_array: false,
            declares_text: false,
            written: Vec::new(),
            executed: BTreeSet::new(),
        };
        command.env.iter().for_each(|(name, value)| analysis.assign(name, &Word::of(value)));
        match &command.program {
            Program::Shell(line) => analysis.read_line(line, Dialect::Bash),
            Program::Argv(argv) => analysis.invoke(argv.iter().map(|word| Word::of(word)).collect(), Vec::new(), None),
        }
        analysis.conclude()
    }
}

impl Analysis {
    fn read_line(&mut self, line: &str, dialect: Dialect) {
        self.nested(|analysis| reader::read(line, dialect, analysis));
    }

    /// Notes a program, and what it would run in turn. `shell` is the one that starts it, if one does.
    fn invoke(&mut self, words: Vec<Word>, wrapped_in: Vec<Word>, shell: Option<Dialect>) {
        if self.script.invocations.len() >= MAX_INVOCATIONS {
            return self.doubt("it has too many commands");
        }
        let invocation = Invocation { words, wrapped_in, is_in_shell: shell.is_some() };
        self.nested(|analysis| {
            let program = invocation.words.first().ok_or(UNREADABLE)?;
            let name = program.file_name().ok_or("the name of a program is not literal")?;
            if program.literal().is_none_or(|path| path.contains('/')) {
                analysis.executed.insert(name.into());
            }
            if let Some((builtin, dialect)) = program.literal().zip(shell) {
                builtins::examine(builtin, &invocation.words[1..], dialect, analysis)?;
            }
            wrappers::examine(name, &invocation, shell, analysis)
        });
        self.script.invocations.push(invocation);
    }

    fn nested(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Doubt>) {
        if self.depth >= MAX_NESTING || Instant::now() > self.deadline {
            return self.doubt("it is too complex to read");
        }
        self.depth += 1;
        let outcome = work(self);
        self.depth -= 1;
        outcome.unwrap_or_else(|doubt| self.doubt(doubt));
    }

    fn assign(&mut self, name: &str, value: &Word) {
        self.script.variables.insert(name.into());
        if !value.is_number() {
            self.texts.insert(name.into());
        }
        if value.literal().is_none() {
            self.note(NOT_LITERAL);
        }
    }

    /// Notes that a word is read as arithmetic.
    fn evaluate(&mut self, word: &Word) -> Result<(), Doubt> {
        match (word.literal(), &word.numeric_if) {
            (Some(expression), _) => self.evaluate_text(expression),
            (None, Some(variables)) => {
                self.evaluated.extend(variables.iter().cloned());
                Ok(())
            }
            (None, None) => Err(EVALUATES_TEXT),
        }
    }

    fn evaluate_text(&mut self, expression: &str) -> Result<(), Doubt> {
        self.evaluated.extend(word::variables_of_arithmetic(expression).ok_or(EVALUATES_TEXT)?);
        Ok(())
    }

    fn doubt(&mut self, doubt: Doubt) {
        self.note(doubt);
        self.script.doubt.get_or_insert(doubt);
    }

    fn note(&mut self, irregularity: &'static str) {
        self.script.irregularity.get_or_insert(irregularity);
    }

    fn conclude(mut self) -> Script {
        let may_hold_text = |name: &String| self.texts.contains(name) || builtins::is_text_of_the_shell(name);
        if self.evaluated.iter().any(may_hold_text) || (self.has_array && self.declares_text) {
            self.doubt(EVALUATES_TEXT);
        }
        if self.texts.iter().any(|name| builtins::is_run_by_the_shell(name)) {
            self.doubt("it sets a variable that the shell runs");
        }
        let may_be_run =
            |file: &Word| file.file_name().map_or(!self.executed.is_empty(), |it| self.executed.contains(it));
        if self.written.iter().any(may_be_run) {
            self.doubt("it writes a file and runs it");
        }
        self.script
    }
}

const EVALUATES_TEXT: Doubt = "it has arithmetic or a subscript, in which bash would run what a text holds";
