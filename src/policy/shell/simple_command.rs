//! Reads a simple command: its assignments, words and redirections.

use super::{
    parser::Parser,
    script::{Dialect, Doubt, EVALUATES_TEXT, NOT_LITERAL, UNREADABLE},
    word::{Count, Word, is_name, is_name_character},
};

/// The redirection operators. Where one is a prefix of another, the longer comes first.
const REDIRECTIONS: [&str; 12] = ["<<<", "<<-", "<<", "<&", "<>", "<", "&>>", "&>", ">>", ">&", ">|", ">"];
/// The builtins whose arguments bash reads as assignments, if the builtin's name comes first and is unquoted.
const DECLARATIONS: [&str; 5] = ["declare", "export", "local", "readonly", "typeset"];

impl<'a> Parser<'a> {
    pub fn simple_command(&mut self) -> Result<(), Doubt> {
        let start = self.at;
        let mut words = Vec::new();
        let outcome = self.command_words(&mut words);
        if words.is_empty() {
            self.analysis.note("a part of it names no program");
        } else {
            self.analysis.invoke(words, Vec::new(), Some(self.dialect));
        }
        if self.at == start { Err(UNREADABLE) } else { outcome }
    }

    fn command_words(&mut self, words: &mut Vec<Word>) -> Result<(), Doubt> {
        let is_declaration = self.dialect == Dialect::Bash && DECLARATIONS.iter().any(|it| self.is_at_keyword(it));
        let mut declares_arrays = false;
        loop {
            self.skip_blanks();
            if self.redirection()? {
                continue;
            } else if !self.is_at_word() {
                return Ok(());
            } else if (words.is_empty() || is_declaration)
                && let Some((name, value)) = self.assignment()?
            {
                self.analysis.assign(name, &value);
                if is_declaration {
                    self.analysis.note_declared(name, &value, declares_arrays);
                }
                continue;
            }
            let starts_with_brace = self.peek() == Some('{');
            let word = self.word()?;
            // `{name}>file` is a redirection, and assigns to that name.
            self.doubt_if(starts_with_brace && self.rest().starts_with(['<', '>']), UNREADABLE);
            declares_arrays |= word.has_flag("aA");
            words.push(word);
        }
    }

    /// Reads an assignment. Returns `None`, and reads nothing, if the next word is not one.
    fn assignment(&mut self) -> Result<Option<(&'a str, Word)>, Doubt> {
        let start = self.at;
        let name = self.eat_while(is_name_character);
        if is_name(name) && self.eat("[") {
            // Bash reads on to the closing bracket, across spaces and operators.
            let subscript = self.up_to(']')?;
            self.analysis.evaluate_text(subscript);
            self.analysis.arrays.insert(name.into());
            self.doubt_if(self.dialect == Dialect::Posix, UNREADABLE);
            if !self.rest().starts_with('=') && !self.rest().starts_with("+=") {
                return Err(UNREADABLE);
            }
        }
        if !is_name(name) || self.eat_any(&["=", "+="]).is_none() {
            self.at = start;
            return Ok(None);
        }
        let value = if self.eat("(") {
            self.analysis.arrays.insert(name.into());
            self.array()?
        } else if self.is_at_word() {
            self.word()?
        } else {
            Word::of("")
        };
        Ok(Some((name, value)))
    }

    /// Reads the rest of `NAME=(...)`.
    fn array(&mut self) -> Result<Word, Doubt> {
        let mut has_only_numbers = true;
        self.skip_lines()?;
        while !self.eat(")") {
            self.doubt_if(self.peek() == Some('['), EVALUATES_TEXT);
            has_only_numbers &= self.word()?.is_number();
            self.skip_lines()?;
        }
        // If the word goes on after `)`, bash takes the whole value as a string.
        self.doubt_if(self.is_at_word(), UNREADABLE);
        let numeric_if = has_only_numbers.then(Vec::new);
        Ok(Word { start: "array".into(), numeric_if, ..Word::unknown(Count::One) })
    }

    /// Reads a redirection. Returns false, and reads nothing, if none begins here.
    pub fn redirection(&mut self) -> Result<bool, Doubt> {
        let start = self.at;
        let descriptor = self.eat_while(|c| c.is_ascii_digit());
        let is_word = self.is_at_word() || (!descriptor.is_empty() && self.peek() == Some('&'));
        let operator = if is_word { None } else { self.eat_any(&REDIRECTIONS) };
        let Some(operator) = operator else {
            self.at = start;
            return Ok(false);
        };
        // dash reads `&>` as the end of a command. Both shells read an overlong descriptor number as a word.
        let longest_descriptor = if self.dialect == Dialect::Posix { 1 } else { 4 };
        let is_bash_only = self.dialect == Dialect::Posix && operator.starts_with('&');
        self.doubt_if(is_bash_only || descriptor.len() > longest_descriptor, UNREADABLE);

        self.skip_blanks();
        let is_harmless = if operator.ends_with('&') && self.eat("-") {
            // `>&-` or `<&-` closes the descriptor, and whatever follows is the next word.
            false
        } else if let "<<" | "<<-" = operator {
            self.announce_here_document(operator == "<<-").map(|()| false)?
        } else {
            self.target(operator, descriptor)?
        };
        if !is_harmless {
            self.analysis.note("it has a redirection");
        }
        Ok(true)
    }

    /// Reads a redirection's target. Returns whether the redirection only merges or discards output.
    fn target(&mut self, operator: &str, descriptor: &str) -> Result<bool, Doubt> {
        let target = self.word()?;
        // Bash expands the word after `>&` a second time if it is a file's name.
        let may_expand_again = target.literal().is_none_or(|text| text.contains(['$', '`', '(']));
        self.doubt_if(operator == ">&" && may_expand_again, NOT_LITERAL);
        if operator.contains('>') {
            self.analysis.note_written(&target);
        }
        Ok(match (operator, target.literal()) {
            (">&", Some("1" | "2")) => matches!(descriptor, "" | "1" | "2"),
            ("<<<" | "<&", _) => false,
            (_, text) => text == Some("/dev/null"),
        })
    }
}
