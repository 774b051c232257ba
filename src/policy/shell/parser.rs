//! The parser's cursor in a line, and the primitives with which the other files of this folder advance it.

use super::{
    analysis::Analysis,
    script::{Dialect, Doubt, TOO_COMPLEX, UNREADABLE},
};

/// The nesting limit of compound commands, substitutions and `${...}`. This bounds the stack.
pub const MAX_NESTING: usize = 40;

pub struct Parser<'a> {
    pub text: &'a str,
    /// The offset of the next character. Only a word's first few characters are ever read twice.
    pub at: usize,
    pub dialect: Dialect,
    pub analysis: &'a mut Analysis,
    /// The here-documents whose bodies begin on the next line.
    pub here_documents: Vec<HereDocument>,
    pub place: Place,
}

pub struct HereDocument {
    pub delimiter: String,
    /// Whether the delimiter is quoted, so that nothing in the body is expanded.
    pub is_quoted: bool,
    pub strips_tabs: bool,
}

/// Whether the parser is inside `$(...)`, where bash reads a here-document, and what follows one, differently.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Outside,
    InSubstitution,
    InSubstitutionAfterHereDocument,
}

pub fn ends_word(c: char) -> bool {
    " \t\n;&|<>()".contains(c)
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str, dialect: Dialect, analysis: &'a mut Analysis) -> Self {
        Self { text, at: 0, dialect, analysis, here_documents: Vec::new(), place: Place::Outside }
    }

    pub fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Doubt>) -> Result<T, Doubt> {
        if self.analysis.nesting == MAX_NESTING {
            return Err(TOO_COMPLEX);
        }
        self.analysis.nesting += 1;
        let outcome = read(self);
        self.analysis.nesting -= 1;
        outcome
    }

    /// Notes a doubt that does not keep the rest of the line from being read.
    pub fn doubt_if(&mut self, is_in_doubt: bool, doubt: Doubt) {
        if is_in_doubt {
            self.analysis.doubt(doubt);
        }
    }

    pub fn rest(&self) -> &'a str {
        self.text.get(self.at..).unwrap_or_default()
    }

    pub fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    pub fn next(&mut self) -> Result<char, Doubt> {
        let c = self.peek().ok_or(UNREADABLE)?;
        self.at += c.len_utf8();
        Ok(c)
    }

    pub fn eat(&mut self, expected: &str) -> bool {
        let is_there = self.rest().starts_with(expected);
        self.at += if is_there { expected.len() } else { 0 };
        is_there
    }

    pub fn expect(&mut self, expected: &str) -> Result<(), Doubt> {
        if self.eat(expected) { Ok(()) } else { Err(UNREADABLE) }
    }

    /// Consumes and returns the first of `choices` that comes next.
    pub fn eat_any(&mut self, choices: &[&'static str]) -> Option<&'static str> {
        choices.iter().copied().find(|choice| self.eat(choice))
    }

    pub fn eat_while(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let taken = &rest[..rest.find(|c| !is_wanted(c)).unwrap_or(rest.len())];
        self.at += taken.len();
        taken
    }

    /// Consumes the text up to and including `end`, and returns it without `end`.
    pub fn up_to(&mut self, end: char) -> Result<&'a str, Doubt> {
        let text = self.eat_while(|c| c != end);
        self.next().map(|_| text)
    }

    /// Whether the next word is this one, with no quotes.
    pub fn is_at_keyword(&self, keyword: &str) -> bool {
        let after = self.rest().strip_prefix(keyword);
        let is_joined = |after: &str| after.starts_with("<(") || after.starts_with(">(");
        after.is_some_and(|after| after.chars().next().is_none_or(ends_word) && !is_joined(after))
    }

    pub fn eat_keyword(&mut self, keyword: &str) -> bool {
        self.skip_blanks();
        self.is_at_keyword(keyword) && self.eat(keyword)
    }

    pub fn is_at_word(&self) -> bool {
        self.peek().is_some_and(|c| !ends_word(c)) || self.is_at_process_substitution()
    }

    pub fn is_at_process_substitution(&self) -> bool {
        self.rest().starts_with("<(") || self.rest().starts_with(">(")
    }

    /// Skips spaces, continued lines and a comment.
    pub fn skip_blanks(&mut self) {
        while self.eat_any(&[" ", "\t"]).is_some() || self.eat_continuation() {}
        if self.eat("#") {
            self.eat_while(|c| c != '\n');
        }
    }

    /// Skips blanks and newlines, and reads the here-documents that begin after them.
    pub fn skip_lines(&mut self) -> Result<(), Doubt> {
        self.skip_blanks();
        while self.eat("\n") {
            self.read_here_documents()?;
            self.skip_blanks();
        }
        Ok(())
    }

    /// Skips a line continuation, but only one that joins nothing. Bash removes continuations before it reads anything
    /// else, so one can join the halves of an operator or a keyword.
    fn eat_continuation(&mut self) -> bool {
        let follows_end = [" ", "\t", "\n", "&&", "||"].iter().any(|end| self.text[..self.at].ends_with(end));
        let Some(after) = self.rest().strip_prefix("\\\n") else { return false };
        let follows_operator = self.text[..self.at].ends_with(['|', ';']) && after.starts_with(char::is_alphanumeric);
        (follows_end || follows_operator || after.starts_with(' ')) && self.eat("\\\n")
    }
}
