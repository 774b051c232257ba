//! Goes through a line from its start, and gathers the simple commands between its operators and keywords.

use super::{
    Analysis, Dialect, Doubt, EVALUATES_TEXT, NOT_LITERAL, UNREADABLE,
    heredoc::HereDocument,
    lexer::{Lexer, ends_word},
    syntax::{self, Part, Role},
    word::{Count, Word, is_name, is_name_character},
};

/// The longest first, where one begins with another.
const REDIRECTIONS: [&str; 12] = ["<<<", "<<-", "<<", "<&", "<>", "<", "&>>", "&>", ">>", ">&", ">|", ">"];
const COMPARISONS: [&str; 6] = ["-eq", "-ne", "-lt", "-le", "-gt", "-ge"];
const DECLARATIONS: [&str; 5] = ["declare", "export", "local", "readonly", "typeset"];

struct Reader<'a> {
    lexer: Lexer<'a>,
    /// Of the command that is being read.
    words: Vec<Word>,
    /// It has a word, an assignment or a redirection.
    has_begun: bool,
    follows_pipe: bool,
    here_documents: Vec<HereDocument>,
}

pub fn read(line: &str, dialect: Dialect, analysis: &mut Analysis) -> Result<(), Doubt> {
    let syntax = syntax::parse(line, analysis.deadline).ok_or("it is too complex to read")?;
    if line.contains(|c: char| c.is_control() && c != '\n' && c != '\t') {
        analysis.note("it has a control character");
    }
    let lexer = Lexer::new(line, &syntax.closings, dialect, analysis);
    let mut reader =
        Reader { lexer, words: Vec::new(), has_begun: false, follows_pipe: false, here_documents: Vec::new() };
    // Even a line with an error is read as far as it goes, since bash runs what comes before the error.
    let outcome = syntax.parts.iter().try_for_each(|part| reader.read_through(part));
    let outcome = outcome.and_then(|()| reader.read_commands(line.len()));
    reader.end_command();
    outcome.and(if syntax.has_error || !reader.here_documents.is_empty() { Err(UNREADABLE) } else { Ok(()) })
}

impl Reader<'_> {
    /// Reads up to a part of the structure, and that part. Both must end where the parser says.
    fn read_through(&mut self, Part { role, range }: &Part) -> Result<(), Doubt> {
        self.read_commands(range.start)?;
        let spelling = self.lexer.text.get(range.clone()).ok_or(UNREADABLE)?;
        // After a command's first word, bash takes a keyword for an argument.
        if self.has_begun && *role != Role::Operator {
            return Err(UNREADABLE);
        }
        self.end_command();
        self.follows_pipe = matches!(spelling, "|" | "|&");
        match spelling {
            ";" | "&&" | "||" | "|" | "|&" | "!" => {}
            "&" => self.lexer.analysis.note("it starts a background job"),
            _ => self.lexer.analysis.note("it has a compound command"),
        }
        match role {
            // Bash may read these as arithmetic.
            Role::Operator if self.lexer.rest().starts_with("((") => return Err(UNREADABLE),
            Role::Operator | Role::Keyword => self.lexer.at = range.end,
            Role::Loop => self.read_loop(range.end)?,
            Role::Case => drop(self.read_data(range.end, &[])?),
            Role::Patterns => drop(self.read_data(range.end, &["(", "|", ")"])?),
            Role::Function => drop(self.read_data(range.end, &["(", ")"])?),
            Role::Test | Role::Arithmetic if self.lexer.dialect == Dialect::Posix => return Err(UNREADABLE),
            Role::Test => self.read_test(range.end)?,
            Role::Arithmetic => {
                self.lexer.eat("for");
                self.lexer.skip_blanks();
                self.lexer.eat("((").then_some(()).ok_or(UNREADABLE)?;
                self.lexer.arithmetic()?;
            }
        }
        let is_whole = *role != Role::Keyword || self.lexer.peek().is_none_or(ends_word);
        if is_whole && self.lexer.at == range.end { Ok(()) } else { Err(UNREADABLE) }
    }

    fn read_commands(&mut self, end: usize) -> Result<(), Doubt> {
        loop {
            self.lexer.skip_blanks();
            if self.lexer.at >= end {
                return if self.lexer.at == end { Ok(()) } else { Err(UNREADABLE) };
            } else if self.lexer.eat("#") {
                self.lexer.eat_while(|c| c != '\n');
            } else if self.lexer.eat("\n") {
                self.end_command();
                for document in std::mem::take(&mut self.here_documents) {
                    document.read_body(&mut self.lexer)?;
                }
            } else if !self.read_time_keyword() {
                let start = self.lexer.at;
                if !self.read_redirection()? && !self.read_assignment()? {
                    let word = self.read_word()?;
                    self.words.push(word);
                }
                // Shells differ on where a here-document starts if a substitution has a new line first.
                if !self.here_documents.is_empty() && self.lexer.text[start..self.lexer.at].contains('\n') {
                    return Err(UNREADABLE);
                }
                self.has_begun = true;
            }
        }
    }

    fn end_command(&mut self) {
        let words = std::mem::take(&mut self.words);
        if !words.is_empty() {
            self.lexer.analysis.invoke(words, Vec::new(), Some(self.lexer.dialect));
        } else if self.has_begun {
            self.lexer.analysis.note("a part of it names no program");
        }
        self.has_begun = false;
    }

    fn read_word(&mut self) -> Result<Word, Doubt> {
        let start = self.lexer.at;
        let word = self.lexer.word()?;
        // `{a[...]}>file` assigns to an array.
        let names_descriptor = self.lexer.text[start..].starts_with('{') && self.lexer.rest().starts_with(['<', '>']);
        if self.lexer.at == start || names_descriptor { Err(UNREADABLE) } else { Ok(word) }
    }

    /// Anywhere but at the start of a pipeline in bash, `time` is a program.
    fn read_time_keyword(&mut self) -> bool {
        let is_keyword = self.lexer.dialect == Dialect::Bash && !self.has_begun && !self.follows_pipe;
        is_keyword && self.lexer.eat_any(&["time -p ", "time "]).is_some()
    }

    /// Reads one that comes before the program, or as an argument of `export` and its like.
    fn read_assignment(&mut self) -> Result<bool, Doubt> {
        let is_declaration = self.words.first().and_then(Word::literal).is_some_and(|it| DECLARATIONS.contains(&it));
        let start = self.lexer.at;
        let name = self.lexer.eat_while(is_name_character);
        if (self.words.is_empty() || is_declaration) && is_name(name) {
            if self.lexer.eat("[") {
                // Bash reads on to the closing bracket, across spaces and operators.
                self.lexer.eat_while(|c| c.is_ascii_digit());
                self.lexer.analysis.has_array = true;
                (self.lexer.eat("]") && self.lexer.rest().starts_with(['=', '+']))
                    .then_some(())
                    .ok_or(EVALUATES_TEXT)?;
            }
            if self.lexer.eat_any(&["=", "+="]).is_some() {
                let value = if self.lexer.eat("(") { self.read_array()? } else { self.lexer.word()? };
                self.lexer.analysis.declares_text |= is_declaration && value.may_start_with("(");
                self.lexer.analysis.assign(name, &value);
                return Ok(true);
            }
        }
        self.lexer.at = start;
        Ok(false)
    }

    fn read_array(&mut self) -> Result<Word, Doubt> {
        self.lexer.analysis.has_array = true;
        loop {
            self.lexer.skip_blanks();
            if self.lexer.eat(")") {
                // With more behind it, bash takes the whole for a text.
                let array = Word { start: "array".into(), ..Word::unknown(Count::One) };
                return if self.lexer.is_at_word() { Err(UNREADABLE) } else { Ok(array) };
            } else if self.lexer.rest().starts_with(['[', '#']) {
                return Err(EVALUATES_TEXT);
            } else if !self.lexer.eat("\n") {
                self.read_word()?;
            }
        }
    }

    fn read_redirection(&mut self) -> Result<bool, Doubt> {
        let start = self.lexer.at;
        let descriptor = self.lexer.eat_while(|c| c.is_ascii_digit());
        let is_word = self.lexer.is_at_word() || (!descriptor.is_empty() && self.lexer.rest().starts_with('&'));
        let operator = if is_word { None } else { self.lexer.eat_any(&REDIRECTIONS) };
        let Some(operator) = operator else {
            self.lexer.at = start;
            return Ok(false);
        };
        self.lexer.skip_blanks();
        // dash reads `&>` as the end of a command, and takes a longer number for a word.
        let is_bash_only = operator.starts_with('&') || descriptor.len() > 1;
        // `>&-x` closes the descriptor, and `x` is the next word.
        let is_closed_early = operator.ends_with('&') && self.lexer.eat("-");
        if (is_bash_only && self.lexer.dialect == Dialect::Posix)
            || descriptor.len() > 4
            || self.lexer.peek() == Some('#')
        {
            return Err(UNREADABLE);
        }
        let is_harmless = match operator {
            _ if is_closed_early => false,
            "<<" | "<<-" => {
                self.here_documents.push(HereDocument::announced(&mut self.lexer, operator == "<<-")?);
                false
            }
            _ => {
                let target = self.read_word()?;
                self.note_target(operator, descriptor, target)?
            }
        };
        if !is_harmless {
            self.lexer.analysis.note("it has a redirection");
        }
        Ok(true)
    }

    /// Returns whether the redirection only joins or drops output.
    fn note_target(&mut self, operator: &str, descriptor: &str, target: Word) -> Result<bool, Doubt> {
        let is_harmless = match (operator, target.literal()) {
            // Bash expands the word after `>&` a second time if it is a file's name.
            (">&", text) if text.is_none_or(|text| text.contains(['$', '`', '('])) => return Err(NOT_LITERAL),
            (">&", Some("1" | "2")) => matches!(descriptor, "" | "1" | "2"),
            ("<<<" | "<&", _) => false,
            (_, text) => text == Some("/dev/null"),
        };
        if operator.contains('>') {
            self.lexer.analysis.written.push(target);
        }
        Ok(is_harmless)
    }

    /// Reads words that are no command, with these operators among them.
    fn read_data(&mut self, end: usize, operators: &[&'static str]) -> Result<Vec<Word>, Doubt> {
        let mut words = Vec::new();
        while self.lexer.at < end {
            self.lexer.skip_blanks();
            if self.lexer.peek() == Some('#') {
                return Err(UNREADABLE);
            } else if self.lexer.is_at_word() || self.lexer.eat_any(operators).is_none() {
                words.push(self.read_word()?);
            }
        }
        Ok(words)
    }

    fn read_loop(&mut self, end: usize) -> Result<(), Doubt> {
        let words = self.read_data(end, &[])?;
        let (Some("for" | "select"), Some(name)) = (words[0].literal(), words.get(1).and_then(Word::literal)) else {
            return Err(UNREADABLE);
        };
        // With no list, it goes through the arguments.
        let arguments = [Word::unknown(Count::Any)];
        let values = words.get(3..).filter(|values| !values.is_empty()).unwrap_or(&arguments);
        values.iter().for_each(|value| self.lexer.analysis.assign(name, value));
        Ok(())
    }

    /// `[[ ]]` reads both sides of `-eq` as arithmetic, and the subscript of a name after `-v`.
    fn read_test(&mut self, end: usize) -> Result<(), Doubt> {
        let words = self.read_data(end, &["&&", "||", "|", "(", ")", "<", ">"])?;
        let brackets: Vec<_> = words.iter().filter_map(Word::literal).filter(|it| matches!(*it, "[[" | "]]")).collect();
        if brackets != ["[[", "]]"] {
            return Err(UNREADABLE);
        }
        for window in words.windows(3) {
            match window[1].literal() {
                Some("-v") => self.lexer.analysis.check_name(&window[2])?,
                Some(operator) if COMPARISONS.contains(&operator) => {
                    self.lexer.analysis.evaluate(&window[0])?;
                    self.lexer.analysis.evaluate(&window[2])?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
