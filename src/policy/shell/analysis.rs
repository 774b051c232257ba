//! The state collected while a command is parsed, including facts that matter only in combination.

use std::collections::BTreeSet;

use super::{
    names::{self, COUNTERS},
    script::{Doubt, EVALUATES_TEXT, Invocation, NOT_LITERAL, Script, TOO_COMPLEX},
    word::{Word, variables_of_arithmetic},
};

const MAX_INVOCATIONS: usize = 4096;
/// The nesting limit of wrappers and inner lines, such as that of `sh -c`.
const MAX_DEPTH: usize = 16;
/// The limit on the total bytes of lines and words, counting each word's overhead. A wrapper's words
/// count again for its command.
const MAX_WORK: usize = 16 << 20;

#[derive(Default)]
pub struct Analysis {
    script: Script,
    depth: usize,
    /// The parser's nesting depth. It carries over from a line to the lines inside it.
    pub nesting: usize,
    work: usize,
    /// The variables that may hold something other than a number.
    texts: BTreeSet<String>,
    /// The variables that are read as arithmetic, in which bash runs a subscript such as `a[$(id)]`.
    evaluated: BTreeSet<String>,
    /// The variables that are arrays. `declare` runs the substitutions in a text in brackets that it assigns to one.
    pub arrays: BTreeSet<String>,
    declared_in_brackets: BTreeSet<String>,
    /// Whether some word is taken for a path in the home folder.
    pub uses_home: bool,
    /// The names of the files that the script writes and, in `executed`, of those that it runs.
    written: BTreeSet<String>,
    pub executed: BTreeSet<String>,
}

impl Analysis {
    pub fn has_room_for_invocation(&self) -> bool {
        self.script.invocations.len() < MAX_INVOCATIONS
    }

    pub fn add_invocation(&mut self, invocation: Invocation) {
        self.script.invocations.push(invocation);
    }

    pub fn is_exhausted(&self) -> bool {
        self.work > MAX_WORK || !self.has_room_for_invocation()
    }

    /// Runs `examine` one level deeper, unless that or `size` more bytes would pass a limit.
    pub fn descend(&mut self, size: usize, examine: impl FnOnce(&mut Self) -> Result<(), Doubt>) {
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

    /// Records an assignment by `declare` or a similar builtin.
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

    /// Checks a word that bash takes as a variable's name, since bash would evaluate a subscript in it.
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
            // An inherited variable, such as USER, may hold the name of a variable in which this line puts text. That
            // holds even if the line assigns to it, since the assignment may come too late or be temporary.
            let may_be_inherited = name.contains(|c: char| c.is_ascii_uppercase());
            let may_name_text = may_be_inherited && !names::is_number_of_the_shell(name) && !self.texts.is_empty();
            self.texts.contains(name) || names::is_text_of_the_shell(name) || may_name_text
        };
        let doubts = [
            (self.evaluated.iter().any(may_hold_text), EVALUATES_TEXT),
            (!self.arrays.is_disjoint(&self.declared_in_brackets), EVALUATES_TEXT),
            (self.texts.iter().any(|name| names::is_run_by_the_shell(name)), "it sets a variable that the shell runs"),
            (self.uses_home && self.script.variables.contains("HOME"), "it sets HOME, and has a path in it"),
            (!self.written.is_disjoint(&self.executed), "it writes a file and runs it"),
        ];
        doubts.into_iter().filter(|(applies, _)| *applies).for_each(|(_, doubt)| self.doubt(doubt));
        self.script
    }
}
