//! Reads one word by bash's rules for quotes and expansions.

use super::{
    parser::{MAX_NESTING, Parser, ends_word},
    pieces::{Piece, assemble},
    script::{Dialect, Doubt, EVALUATES_TEXT, TOO_COMPLEX, UNREADABLE},
    word::{Count, Word, is_name_character},
};

impl Parser<'_> {
    /// Reads up to the next space or operator.
    pub fn word(&mut self) -> Result<Word, Doubt> {
        let start = self.at;
        let mut pieces = Vec::new();
        let after_name = self.rest().trim_start_matches(is_name_character);
        let is_assignment = after_name.starts_with('=') || after_name.starts_with("+=");
        while self.is_at_word() && !self.rest().starts_with("\\\n ") {
            if self.is_at_process_substitution() {
                self.at += 2;
                self.substitution()?;
                pieces.push(Piece::Text(Count::One));
                continue;
            }
            let is_at_start = self.at == start;
            // As in `PATH=~/bin:~/.local/bin`.
            let is_at_value = is_assignment && self.text[..self.at].ends_with(['=', ':']);
            if is_at_start && ["$HOME/", "${HOME}/"].iter().any(|home| self.rest().starts_with(home)) {
                self.eat_while(|c| c != '/');
                pieces.push(self.home());
            }
            match self.next()? {
                // A line continuation may join the halves of a keyword, an assignment or an expansion.
                '\\' if self.eat("\n") => self.analysis.doubt(UNREADABLE),
                '\\' => pieces.push(Piece::Quoted(self.next()?)),
                '\'' => pieces.extend(self.up_to('\'')?.chars().map(Piece::Quoted)),
                '"' => self.double_quoted(&mut pieces)?,
                '$' if self.rest().starts_with(['\'', '"']) => self.dollar_quoted(&mut pieces)?,
                '$' => pieces.push(self.expansion(Count::Any)?.unwrap_or(Piece::Bare('$'))),
                '`' => pieces.push(self.backquoted(Count::Any)?),
                '~' if is_at_start && self.peek().is_none_or(|c| c == '/' || ends_word(c)) => pieces.push(self.home()),
                '~' if is_at_start || is_at_value => {
                    self.eat_while(|c| is_name_character(c) || "+-.".contains(c));
                    pieces.push(Piece::Text(Count::One));
                }
                c => pieces.push(Piece::Bare(c)),
            }
        }
        if self.at == start { Err(UNREADABLE) } else { assemble(&pieces) }
    }

    fn home(&mut self) -> Piece {
        self.analysis.uses_home = true;
        Piece::Home
    }

    fn double_quoted(&mut self, pieces: &mut Vec<Piece>) -> Result<(), Doubt> {
        while !self.eat("\"") {
            pieces.extend(self.quoted_piece()?);
        }
        Ok(())
    }

    /// Reads a character or an expansion within double quotes. `None` stands for a continued line.
    pub fn quoted_piece(&mut self) -> Result<Option<Piece>, Doubt> {
        Ok(Some(match self.next()? {
            '\\' if self.eat("\n") => return Ok(None),
            '\\' if self.rest().starts_with(['$', '`', '"', '\\']) => Piece::Quoted(self.next()?),
            '$' => self.expansion(Count::One)?.unwrap_or(Piece::Quoted('$')),
            '`' => self.backquoted(Count::One)?,
            c => Piece::Quoted(c),
        }))
    }

    /// Reads the rest of `$'...'` or `$"..."`. To dash the `$` is an ordinary character.
    fn dollar_quoted(&mut self, pieces: &mut Vec<Piece>) -> Result<(), Doubt> {
        const NOT_PORTABLE: Doubt = "it has a $'...' or $\"...\", which shells read differently";
        self.analysis.note(NOT_PORTABLE);
        self.doubt_if(self.dialect == Dialect::Posix, NOT_PORTABLE);
        if self.next()? == '"' {
            return self.double_quoted(pieces);
        }
        while !self.eat("'") {
            pieces.push(match self.next()? {
                '\\' => self.escape()?.map_or(Piece::Text(Count::One), Piece::Quoted),
                c => Piece::Quoted(c),
            });
        }
        Ok(())
    }

    /// Reads what follows a backslash in `$'...'`. `None` stands for a byte that is not ASCII.
    fn escape(&mut self) -> Result<Option<char>, Doubt> {
        let (radix, most_digits) = match self.eat_any(&["x", "u"]) {
            Some("x") => (16, 2),
            Some(_) => (16, 4),
            None if self.peek().is_some_and(|c| c.is_digit(8)) => (8, 3),
            None => {
                let at = "abeEfnrtv\\\"'".find(self.next()?).ok_or(UNREADABLE)?;
                return Ok(Some(b"\x07\x08\x1b\x1b\x0c\n\r\t\x0b\\\"'"[at].into()));
            }
        };
        let digits: String = self.rest().chars().take(most_digits).take_while(|c| c.is_digit(radix)).collect();
        self.at += digits.len();
        match u32::from_str_radix(&digits, radix) {
            Ok(code @ 1..0x80) => Ok(char::from_u32(code)),
            // A NUL ends the string, and a larger octal number wraps round.
            Ok(code) if code != 0 && (radix == 16 || code <= 0xff) => Ok(None),
            _ => Err(UNREADABLE),
        }
    }

    /// Reads what follows a `$`. `None` means that the `$` is literal.
    fn expansion(&mut self, count: Count) -> Result<Option<Piece>, Doubt> {
        // `$[...]` is arithmetic, and a continued line may put any expansion together.
        self.doubt_if(self.rest().starts_with('[') || self.rest().starts_with("\\\n"), UNREADABLE);
        // When bash looks for the end of a quote, it takes the second sign of `$$(` for the start of a substitution.
        self.doubt_if(["$(", "${", "$[", "$\\\n"].iter().any(|it| self.rest().starts_with(it)), UNREADABLE);
        Ok(Some(if self.eat("((") {
            self.arithmetic()?;
            Piece::Number(count)
        } else if self.eat("(") {
            let start = self.at;
            self.substitution()?;
            if prints_numbers(&self.text[start..self.at - 1]) { Piece::Number(count) } else { Piece::Text(count) }
        } else if self.eat("{") {
            self.nested(|parser| parser.parameter(count))?
        } else if self.peek().is_some_and(|c| c.is_ascii_digit()) {
            self.at += 1;
            Piece::Text(count)
        } else {
            return Ok(self.parameter_name(count));
        }))
    }

    fn parameter_name(&mut self, count: Count) -> Option<Piece> {
        Some(match self.eat_any(&["?", "#", "$", "!", "@", "*", "-"]) {
            Some("@") => Piece::Text(Count::Any),
            Some("*" | "-") => Piece::Text(count),
            Some(_) => Piece::Number(count),
            None => match self.eat_while(is_name_character) {
                "" => return None,
                name => Piece::Variable(name.into(), count),
            },
        })
    }

    /// Reads the rest of `${...}`.
    fn parameter(&mut self, count: Count) -> Result<Piece, Doubt> {
        let prefix = if self.rest().get(1..2) == Some("}") { None } else { self.eat_any(&["#", "!"]) };
        let mut piece = self.parameter_name(count).ok_or(UNREADABLE)?;
        let name = if let Piece::Variable(name, _) = &piece { name.clone() } else { String::new() };
        // `${!x}` reads a name, with any subscript, from `x`. `${!x[@]}` only lists subscripts.
        self.doubt_if(prefix == Some("!") && !self.rest().starts_with("[@]}"), EVALUATES_TEXT);
        let has_subscript = self.eat("[");
        if has_subscript {
            match self.up_to(']')? {
                "@" => piece = Piece::Variable(name.clone(), Count::Any),
                "*" => {}
                subscript => self.analysis.evaluate_text(subscript),
            }
        }
        match (self.eat("}"), prefix) {
            (true, None) => return Ok(piece),
            (true, Some("#")) => return Ok(Piece::Number(count)),
            (true, Some(_)) => return Ok(Piece::Text(Count::Any)),
            (false, _) => {}
        }
        match self.eat_any(&[":-", ":+", ":?", ":=", "-", "+", "?", "=", "#", "%", "/", "^", ",", ":"]) {
            Some(":") => {
                let bounds = self.up_to('}')?;
                self.analysis.evaluate_text(bounds);
                return Ok(Piece::Text(piece.count()));
            }
            Some(":=" | "=") => {
                self.analysis.arrays.extend(has_subscript.then(|| name.clone()));
                self.analysis.assign(&name, &Word::unknown(Count::One));
            }
            Some(_) => {}
            // Any other operator, such as that of `${x@P}`, may evaluate the value.
            None => self.analysis.doubt(EVALUATES_TEXT),
        }
        let is_split = self.operand()? || count == Count::Any;
        Ok(Piece::Text(if is_split { Count::Any } else { piece.count() }))
    }

    /// Reads the word in `${name:-word}` and the like. Returns whether that may give several words.
    ///
    /// What quotes mean there depends on the operator, the quotes around it and the shell, and bash may expand the
    /// word again once they are gone. So a `$` that begins no expansion is in doubt, quoted or not.
    fn operand(&mut self) -> Result<bool, Doubt> {
        let mut pieces = Vec::new();
        while !self.eat("}") {
            if self.eat_any(&["$'\\n'", "$'\\t'", "$'\\r'"]).is_some() {
                continue;
            }
            self.doubt_if(self.is_at_process_substitution(), UNREADABLE);
            match self.next()? {
                '\'' => {
                    let text = self.up_to('\'')?;
                    self.doubt_if(text.contains(['$', '`', '"', '}', '\\']), UNREADABLE);
                }
                '{' => self.analysis.doubt(UNREADABLE),
                '\\' => pieces.push(Piece::Quoted(self.next()?)),
                '"' => self.double_quoted(&mut pieces)?,
                '$' => pieces.push(self.expansion(Count::One)?.unwrap_or(Piece::Bare('$'))),
                '`' => pieces.push(self.backquoted(Count::One)?),
                _ => {}
            }
        }
        self.doubt_if(pieces.iter().any(|piece| matches!(piece.character(), Some('$' | '`'))), UNREADABLE);
        Ok(pieces.iter().any(|piece| piece.count() == Count::Any))
    }

    /// Reads the rest of `((...))`.
    pub fn arithmetic(&mut self) -> Result<(), Doubt> {
        let start = self.at;
        let mut open = 0usize;
        loop {
            match self.next()? {
                '(' if open == MAX_NESTING => return Err(TOO_COMPLEX),
                '(' => open += 1,
                ')' if open > 0 => open -= 1,
                ')' => break,
                _ => {}
            }
        }
        self.analysis.evaluate_text(&self.text[start..self.at - 1]);
        // Without a second `)`, the two opening brackets were not one token.
        self.expect(")")
    }

    /// Reads the rest of `` `...` ``. What a backslash means in it depends on the quotes around it.
    fn backquoted(&mut self, count: Count) -> Result<Piece, Doubt> {
        let line = self.up_to('`')?;
        self.doubt_if(line.contains('\\'), UNREADABLE);
        self.analysis.read_line(line, self.dialect);
        Ok(Piece::Text(count))
    }
}

/// Whether `line` is one of the common commands that print only numbers. `names::COUNTERS` lists their programs.
fn prints_numbers(line: &str) -> bool {
    let is_range = |rest: &str| rest.chars().all(|c| c.is_ascii_digit() || c == ' ');
    let is_path = |rest: &str| rest.trim_start().chars().all(|c| is_name_character(c) || "./-".contains(c));
    matches!(line, "date +%s" | "date +%s%N" | "id -u" | "nproc")
        || line.strip_prefix("seq ").is_some_and(is_range)
        || line.strip_prefix("wc -l <").is_some_and(is_path)
}
