//! Reads lists, pipelines and compound commands, as the section "Shell Grammar" of bash's manual has them.

use super::{
    parser::{Parser, Place},
    script::{Dialect, Doubt, UNREADABLE},
    word::{Count, Word},
};

/// The keywords that end the list before them.
const CLOSING_KEYWORDS: [&str; 8] = ["}", "do", "done", "elif", "else", "esac", "fi", "then"];
const CASE_ENDS: [&str; 3] = [";;&", ";;", ";&"];
const COMPARISONS: [&str; 6] = ["-eq", "-ne", "-lt", "-le", "-gt", "-ge"];
const BASH_ONLY: Doubt = "sh reads a part of it otherwise than bash does";

impl Parser<'_> {
    /// Reads the whole text. What comes before an error counts, since the shell may run it.
    pub fn script(&mut self) -> Result<(), Doubt> {
        self.list()?;
        if self.rest().is_empty() && self.here_documents.is_empty() { Ok(()) } else { Err(UNREADABLE) }
    }

    /// Reads the rest of `$(...)`, `<(...)` or `>(...)`.
    pub fn substitution(&mut self) -> Result<(), Doubt> {
        let outer = std::mem::take(&mut self.here_documents);
        let start = self.at;
        let is_outermost = self.place == Place::Outside;
        if is_outermost {
            self.place = Place::InSubstitution;
        }
        self.nested(Self::list)?;
        if is_outermost {
            self.place = Place::Outside;
        }
        // Shells differ on where a here-document begins that is announced on one side of the bracket.
        let is_across =
            !self.here_documents.is_empty() || (!outer.is_empty() && self.text[start..self.at].contains('\n'));
        self.here_documents = outer;
        if is_across { Err(UNREADABLE) } else { self.expect(")") }
    }

    /// Reads commands, up to whatever cannot begin one.
    fn list(&mut self) -> Result<(), Doubt> {
        loop {
            self.skip_lines()?;
            let is_closed = CLOSING_KEYWORDS.iter().any(|keyword| self.is_at_keyword(keyword));
            if is_closed || self.peek().is_none_or(|c| c == ')' || c == ';') {
                return Ok(());
            }
            self.pipeline()?;
            while self.eat_any(&["&&", "||"]).is_some() {
                self.skip_lines()?;
                self.pipeline()?;
            }
            // After a here-document in a substitution, bash 5.2 drops a semicolon, and so joins two commands into one.
            self.doubt_if(self.place == Place::InSubstitutionAfterHereDocument && self.peek() == Some(';'), UNREADABLE);
            if CASE_ENDS.iter().any(|end| self.rest().starts_with(end)) {
                return Ok(());
            } else if self.eat("&") {
                self.analysis.note("it starts a background job");
            } else if !self.eat(";") && self.peek() != Some('\n') {
                return Ok(());
            }
        }
    }

    fn pipeline(&mut self) -> Result<(), Doubt> {
        loop {
            // `time` is a keyword only at the start of a bash pipeline. Anywhere else, and in sh, it is a program.
            if self.dialect == Dialect::Bash && self.eat_keyword("time") {
                self.eat_keyword("-p");
                self.eat_keyword("--");
            } else if self.eat_keyword("!") {
                // `!(...)` may be an extended glob instead of a negation.
                self.doubt_if(self.peek() == Some('('), UNREADABLE);
            } else {
                break;
            }
        }
        self.command()?;
        while !self.rest().starts_with("||") && self.eat_any(&["|&", "|"]).is_some() {
            self.skip_lines()?;
            self.command()?;
        }
        Ok(())
    }

    fn command(&mut self) -> Result<(), Doubt> {
        self.skip_blanks();
        if !self.nested(Self::compound_command)? {
            return self.simple_command();
        }
        self.analysis.note("it has a compound command");
        self.skip_blanks();
        while self.redirection()? {
            self.skip_blanks();
        }
        Ok(())
    }

    /// Reads a compound command. Returns false, and reads nothing, if none begins here.
    fn compound_command(&mut self) -> Result<bool, Doubt> {
        if self.eat("((") {
            self.doubt_if(self.dialect == Dialect::Posix, BASH_ONLY);
            self.arithmetic()?;
        } else if self.eat("(") {
            self.list()?;
            self.expect(")")?;
        } else if self.eat_keyword("{") {
            self.list_up_to("}")?;
        } else if self.eat_keyword("if") {
            self.conditional()?;
        } else if self.eat_keyword("while") || self.eat_keyword("until") {
            self.list_up_to("do")?;
            self.list_up_to("done")?;
        } else if self.eat_keyword("for") || self.eat_keyword("select") {
            self.for_loop()?;
        } else if self.eat_keyword("case") {
            self.case()?;
        } else if self.eat_keyword("[[") {
            self.doubt_if(self.dialect == Dialect::Posix, BASH_ONLY);
            self.test()?;
        } else {
            return self.function();
        }
        Ok(true)
    }

    fn list_up_to(&mut self, keyword: &str) -> Result<(), Doubt> {
        self.list()?;
        self.expect_keyword(keyword)
    }

    fn expect_keyword(&mut self, keyword: &str) -> Result<(), Doubt> {
        self.skip_lines()?;
        if self.eat_keyword(keyword) { Ok(()) } else { Err(UNREADABLE) }
    }

    fn conditional(&mut self) -> Result<(), Doubt> {
        loop {
            self.list_up_to("then")?;
            self.list()?;
            if !self.eat_keyword("elif") {
                break;
            }
        }
        if self.eat_keyword("else") { self.list_up_to("fi") } else { self.expect_keyword("fi") }
    }

    fn for_loop(&mut self) -> Result<(), Doubt> {
        self.skip_blanks();
        if self.eat("((") {
            self.arithmetic()?;
        } else {
            let name = self.word()?;
            self.skip_lines()?;
            // Without `in`, the loop goes through the positional arguments.
            let has_only_numbers = self.eat_keyword("in") && self.words()?.iter().all(Word::is_number);
            let value = if has_only_numbers { Word::of("0") } else { Word::unknown(Count::One) };
            self.analysis.assign(name.literal().ok_or(UNREADABLE)?, &value);
        }
        self.skip_blanks();
        self.eat(";");
        self.expect_keyword("do")?;
        self.list_up_to("done")
    }

    fn case(&mut self) -> Result<(), Doubt> {
        self.skip_blanks();
        self.word()?;
        self.expect_keyword("in")?;
        loop {
            self.skip_lines()?;
            if self.eat_keyword("esac") {
                return Ok(());
            }
            self.eat("(");
            while self.words()?.len() == 1 && self.eat("|") {}
            self.expect(")")?;
            self.list()?;
            if self.eat_any(&CASE_ENDS).is_none() {
                return self.expect_keyword("esac");
            }
        }
    }

    /// Reads the rest of `[[ ... ]]`. Bash evaluates both sides of `-eq` as arithmetic, and a name's
    /// subscript after `-v`.
    fn test(&mut self) -> Result<(), Doubt> {
        let mut words = Vec::new();
        let mut open_brackets = 0usize;
        while !self.eat_keyword("]]") {
            if self.is_at_word() {
                words.push(self.word()?);
            } else if self.eat_any(&["&&", "||"]).is_some() {
                self.skip_lines()?;
            } else if self.eat("(") {
                open_brackets += 1;
            } else if self.eat(")") {
                open_brackets = open_brackets.checked_sub(1).ok_or(UNREADABLE)?;
            } else if self.eat_any(&["|", "<", ">"]).is_none() {
                return Err(UNREADABLE);
            }
            // In a regular expression, `#` does not begin a comment.
            if self.rest().trim_start_matches([' ', '\t']).starts_with('#') {
                return Err(UNREADABLE);
            }
        }
        // Within the brackets of a pattern or a regular expression, `]]` is text.
        self.doubt_if(open_brackets > 0, UNREADABLE);
        for (at, word) in words.iter().enumerate() {
            match (word.literal(), words.get(at + 1)) {
                (Some("-v"), Some(name)) => self.analysis.check_name(name),
                (Some(operator), Some(right)) if at > 0 && COMPARISONS.contains(&operator) => {
                    self.analysis.evaluate(&words[at - 1]);
                    self.analysis.evaluate(right);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Reads `function NAME` or `NAME()`, and the body. Its commands count whether it is called or not.
    fn function(&mut self) -> Result<bool, Doubt> {
        let start = self.at;
        let has_keyword = self.eat_keyword("function");
        self.doubt_if(has_keyword && self.dialect == Dialect::Posix, BASH_ONLY);
        self.eat_while(|c| c == ' ');
        let name = self.eat_while(|c| c.is_ascii_alphanumeric() || "_-.:".contains(c));
        let is_name_whole = !name.is_empty() && !self.is_at_word();
        self.eat_while(|c| c == ' ');
        let has_brackets = self.eat_any(&["()", "( )"]).is_some();
        if !is_name_whole || !(has_keyword || has_brackets) {
            self.at = start;
            return Ok(false);
        }
        self.analysis.define_function(name);
        self.skip_lines()?;
        if self.nested(Self::compound_command)? { Ok(true) } else { Err(UNREADABLE) }
    }

    /// Reads words that are no command, up to the next operator.
    fn words(&mut self) -> Result<Vec<Word>, Doubt> {
        let mut words = Vec::new();
        self.skip_blanks();
        while self.is_at_word() {
            words.push(self.word()?);
            self.skip_blanks();
        }
        Ok(words)
    }
}
