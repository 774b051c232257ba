//! A script in the making, with the facts that matter only in combination.

use std::collections::BTreeSet;

use super::{
    Dialect, Doubt, EVALUATES_TEXT, Invocation, NOT_LITERAL, Script, TOO_COMPLEX, UNREADABLE, builtins,
    parser::Parser,
    quoting::COUNTERS,
    word::{Word, variables_of_arithmetic},
    wrappers,
};

const MAX_INVOCATIONS: usize = 4096;
/// Wrappers, and lines such as that of `sh -c`, within each other.
const MAX_DEPTH: usize = 16;
/// The bytes of all lines and words together, each word with its own size. A wrapper's words count again for its command.
const MAX_WORK: usize = 16 << 20;

#[derive(Default)]
pub struct Analysis {
    script: Script,
    depth: usize,
    /// See [`Parser::nested`]. It goes on from one line to those within it.
    pub nesting: usize,
    work: usize,
    /// The variables that may hold something other than a number.
    texts: BTreeSet<String>,
    /// The variables that are read as arithmetic, in which bash runs a subscript such as `a[$(id)]`.
    evaluated: BTreeSet<String>,
    /// `declare` runs the substitutions in a text in brackets, if it assigns that to an array.
    pub arrays: BTreeSet<String>,
    declared_in_brackets: BTreeSet<String>,
    /// It has a word that is taken for a path in the home folder.
    pub uses_home: bool,
    /// The names of the files that it writes, and of those that it runs.
    written: BTreeSet<String>,
    pub executed: BTreeSet<String>,
}

impl Analysis {
    pub fn read_line(&mut self, line: &str, dialect: Dialect) {
        if line.contains(|c: char| c.is_control() && c != '\n' && c != '\t') {
            self.note("it has a control character");
        }
        self.descend(line.len(), |analysis| Parser::new(line, dialect, analysis).script());
    }

    /// Notes a program, and what it would run in turn. `shell` is the one that starts it, if one does.
    pub fn invoke(&mut self, words: Vec<Word>, wrapped_in: Vec<Word>, shell: Option<Dialect>) {
        if self.script.invocations.len() >= MAX_INVOCATIONS {
            return self.doubt(TOO_COMPLEX);
        }
        let size = words.iter().chain(&wrapped_in).map(Word::size).sum();
        let invocation = Invocation { words, wrapped_in, is_in_shell: shell.is_some() };
        self.descend(size, |analysis| {
            let program = invocation.words.first().ok_or(UNREADABLE)?;
            let name = program.file_name().ok_or("the name of a program is not literal")?;
            // An option or a keyword in this place shows that something before it was misread.
            if name.starts_with('-') || builtins::is_reserved_word(name) {
                return Err(UNREADABLE);
            }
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

    pub fn is_exhausted(&self) -> bool {
        self.work > MAX_WORK || self.script.invocations.len() >= MAX_INVOCATIONS
    }

    fn descend(&mut self, size: usize, examine: impl FnOnce(&mut Self) -> Result<(), Doubt>) {
        self.work += size;
        if self.depth == MAX_DEPTH || self.work > MAX_WORK {
            return self.doubt(TOO_COMPLEX);
        }
        self.depth += 1;
        let outcome = examine(self);
        self.depth -= 1;
        outcome.unwrap_or_else(|doubt| self.doubt(doubt));
    }

    pub fn assign(&mut self, name: &str, value: &Word) {
        self.script.variables.insert(name.into());
        if !value.is_number() {
            self.texts.insert(name.into());
        }
        if value.literal().is_none() {
            self.note(NOT_LITERAL);
        }
    }

    /// For an assignment by `declare` and its like.
    pub fn note_declared(&mut self, name: &str, value: &Word, is_array: bool) {
        self.declared_in_brackets.extend(value.may_start_with("(").then(|| name.into()));
        self.arrays.extend(is_array.then(|| name.into()));
    }

    pub fn note_written(&mut self, path: &Word) {
        self.written.extend(path.file_name().map(String::from));
    }

    pub fn define_function(&mut self, name: &str) {
        if COUNTERS.contains(&name) {
            self.doubt("it has a function in place of a program that prints numbers");
        }
    }

    /// Notes that a word is read as arithmetic.
    pub fn evaluate(&mut self, word: &Word) {
        match (word.literal(), &word.numeric_if) {
            (Some(expression), _) => self.evaluate_text(expression),
            (None, Some(variables)) => self.evaluated.extend(variables.iter().cloned()),
            (None, None) => self.doubt(EVALUATES_TEXT),
        }
    }

    pub fn evaluate_text(&mut self, expression: &str) {
        match variables_of_arithmetic(expression) {
            Some(variables) => self.evaluated.extend(variables),
            None => self.doubt(EVALUATES_TEXT),
        }
    }

    /// For a word that bash takes as a variable's name, which may have a subscript.
    pub fn check_name(&mut self, word: &Word) {
        match word.literal() {
            Some(text) if text.contains('[') => self.doubt(EVALUATES_TEXT),
            Some(_) => {}
            None => self.evaluate(word),
        }
    }

    pub fn doubt(&mut self, doubt: Doubt) {
        self.note(doubt);
        self.script.doubt.get_or_insert(doubt);
    }

    pub fn note(&mut self, irregularity: &'static str) {
        self.script.irregularity.get_or_insert(irregularity);
    }

    pub fn conclude(mut self) -> Script {
        let may_hold_text = |name: &String| {
            // One from the environment, such as USER, may hold the name of a text of this line. The line may assign to it
            // too, but not in time or not for good.
            let may_be_inherited = name.contains(|c: char| c.is_ascii_uppercase());
            let may_name_text = may_be_inherited && !builtins::is_number_of_the_shell(name) && !self.texts.is_empty();
            self.texts.contains(name) || builtins::is_text_of_the_shell(name) || may_name_text
        };
        let doubts = [
            (self.evaluated.iter().any(may_hold_text), EVALUATES_TEXT),
            (!self.arrays.is_disjoint(&self.declared_in_brackets), EVALUATES_TEXT),
            (
                self.texts.iter().any(|name| builtins::is_run_by_the_shell(name)),
                "it sets a variable that the shell runs",
            ),
            (self.uses_home && self.script.variables.contains("HOME"), "it sets HOME, and has a path in it"),
            (!self.written.is_disjoint(&self.executed), "it writes a file and runs it"),
        ];
        doubts.into_iter().filter(|(applies, _)| *applies).for_each(|(_, doubt)| self.doubt(doubt));
        self.script
    }
}
