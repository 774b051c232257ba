//! Reads one word by bash's rules for quotes and expansions, and has the commands in its substitutions analysed.

use std::collections::HashMap;

use super::{
    Analysis, Dialect, Doubt, UNREADABLE,
    word::{Count, Word, is_name, is_name_character, is_numeric},
};

/// `${...}` within `${...}`.
const MAX_NESTING: usize = 16;

pub struct Lexer<'a> {
    pub text: &'a str,
    /// The offset of the next character.
    pub at: usize,
    pub dialect: Dialect,
    pub analysis: &'a mut Analysis,
    closings: &'a HashMap<usize, usize>,
    depth: usize,
}

/// A part of a word.
enum Piece {
    Quoted(char),
    /// It may belong to a pattern or to braces.
    Bare(char),
    Home,
    Variable(String, Count),
    Number(Count),
    Text(Count),
}

pub fn ends_word(c: char) -> bool {
    " \t\n;&|<>()".contains(c)
}

impl<'a> Lexer<'a> {
    pub fn new(
        text: &'a str,
        closings: &'a HashMap<usize, usize>,
        dialect: Dialect,
        analysis: &'a mut Analysis,
    ) -> Self {
        Self { text, at: 0, dialect, analysis, closings, depth: 0 }
    }

    pub fn rest(&self) -> &'a str {
        self.text.get(self.at..).unwrap_or_default()
    }

    pub fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    pub fn eat(&mut self, expected: &str) -> bool {
        let is_there = self.rest().starts_with(expected);
        self.at += if is_there { expected.len() } else { 0 };
        is_there
    }

    /// Takes the first of these that is there.
    pub fn eat_any(&mut self, choices: &[&'static str]) -> Option<&'static str> {
        choices.iter().copied().find(|choice| self.eat(choice))
    }

    pub fn eat_while(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let taken = &rest[..rest.find(|c| !is_wanted(c)).unwrap_or(rest.len())];
        self.at += taken.len();
        taken
    }

    pub fn skip_blanks(&mut self) {
        while self.eat_any(&[" ", "\t", " \\\n"]).is_some() || self.eat_continuation() {}
    }

    /// Bash removes one before it reads anything else, so that it can join two halves of an operator or a keyword.
    /// One with a space on either side joins nothing.
    fn eat_continuation(&mut self) -> bool {
        let has_space = self.text[..self.at].ends_with([' ', '\t', '\n']) || self.rest().starts_with("\\\n ");
        has_space && self.eat("\\\n")
    }

    pub fn is_at_word(&self) -> bool {
        self.peek().is_some_and(|c| !ends_word(c)) || self.is_at_process_substitution()
    }

    fn is_at_process_substitution(&self) -> bool {
        self.rest().starts_with("<(") || self.rest().starts_with(">(")
    }

    fn next(&mut self) -> Result<char, Doubt> {
        let c = self.peek().ok_or(UNREADABLE)?;
        self.at += c.len_utf8();
        Ok(c)
    }

    /// Reads up to the next space or operator.
    pub fn word(&mut self) -> Result<Word, Doubt> {
        let (start, mut pieces) = (self.at, Vec::new());
        while self.is_at_word() && !self.rest().starts_with("\\\n ") {
            if self.is_at_process_substitution() {
                self.at += 2;
                self.substitution()?;
                pieces.push(Piece::Text(Count::One));
                continue;
            }
            let is_at_start = self.at == start;
            match self.next()? {
                '\\' => pieces.push(Piece::Quoted(Some(self.next()?).filter(|c| *c != '\n').ok_or(UNREADABLE)?)),
                '\'' => pieces.extend(self.up_to('\'')?.chars().map(Piece::Quoted)),
                '"' => self.double_quoted(&mut pieces)?,
                '$' if self.eat("'") => pieces.extend(self.escaped()?.chars().map(Piece::Quoted)),
                '$' if self.eat("\"") => self.double_quoted(&mut pieces)?,
                '$' => pieces.push(self.expansion(Count::Any)?.unwrap_or(Piece::Bare('$'))),
                '`' => pieces.push(self.backquoted(Count::Any)?),
                '~' if is_at_start || follows_assignment(&self.text[start..self.at - 1]) => {
                    let user = self.eat_while(|c| is_name_character(c) || "+-.".contains(c));
                    let is_home =
                        is_at_start && user.is_empty() && self.peek().is_none_or(|c| c == '/' || ends_word(c));
                    pieces.push(if is_home { Piece::Home } else { Piece::Text(Count::One) });
                }
                c => pieces.push(Piece::Bare(c)),
            }
        }
        assemble(&pieces)
    }

    /// The text before `end`, which is taken too.
    fn up_to(&mut self, end: char) -> Result<&'a str, Doubt> {
        let text = self.eat_while(|c| c != end);
        self.next().map(|_| text)
    }

    fn double_quoted(&mut self, pieces: &mut Vec<Piece>) -> Result<(), Doubt> {
        while !self.eat("\"") {
            pieces.extend(self.quoted_piece()?);
        }
        Ok(())
    }

    /// Reads the body of a here-document, in which expansions work as they do in double quotes.
    pub fn expand_up_to(&mut self, end: usize) -> Result<(), Doubt> {
        while self.at < end {
            self.quoted_piece()?;
        }
        if self.at == end { Ok(()) } else { Err(UNREADABLE) }
    }

    fn quoted_piece(&mut self) -> Result<Option<Piece>, Doubt> {
        Ok(Some(match self.next()? {
            '\\' if self.eat("\n") => return Ok(None),
            '\\' if self.rest().starts_with(['$', '`', '"', '\\']) => Piece::Quoted(self.next()?),
            '$' => self.expansion(Count::One)?.unwrap_or(Piece::Quoted('$')),
            '`' => self.backquoted(Count::One)?,
            c => Piece::Quoted(c),
        }))
    }

    /// The value of `$'...'`.
    fn escaped(&mut self) -> Result<String, Doubt> {
        const UNUSUAL: Doubt = "it has an unusual escape in $'...'";
        self.analysis.note("it has a $'...', which shells read differently");
        let mut value = String::new();
        // dash would end the string at `\'`, so that is not among the escapes.
        let mut characters = self.up_to('\'')?.chars().peekable();
        while let Some(c) = characters.next() {
            if c != '\\' {
                value.push(c);
                continue;
            }
            let letter = *characters.peek().ok_or(UNUSUAL)?;
            let (radix, most_digits) = match letter {
                '0'..='7' => (8, 3),
                'x' => (16, 2),
                'u' => (16, 4),
                _ => {
                    let at = "abefnrtv\\\"".find(letter).ok_or(UNUSUAL)?;
                    value.push("\x07\x08\x1b\x0c\n\r\t\x0b\\\"".as_bytes()[at].into());
                    characters.next();
                    continue;
                }
            };
            characters.next_if(|_| radix == 16);
            let digits = std::iter::from_fn(|| characters.next_if(|c| c.is_digit(radix))).take(most_digits);
            let code = u32::from_str_radix(&digits.collect::<String>(), radix).map_err(|_| UNUSUAL)?;
            // A NUL would end the word, and a byte beyond ASCII is no character.
            let is_plain = code != 0 && (code < 0x80 || letter == 'u');
            value.push(char::from_u32(code).filter(|_| is_plain).ok_or(UNUSUAL)?);
        }
        Ok(value)
    }

    /// What follows a `$`. `None` means that the sign stands for itself.
    fn expansion(&mut self, count: Count) -> Result<Option<Piece>, Doubt> {
        if self.rest().starts_with('[') || self.rest().starts_with("\\\n") {
            return Err(UNREADABLE);
        }
        Ok(Some(if self.eat("((") {
            self.arithmetic()?;
            Piece::Number(count)
        } else if self.eat("(") {
            self.substitution()?;
            Piece::Text(count)
        } else if self.eat("{") {
            self.depth += 1;
            let piece = if self.depth < MAX_NESTING { self.parameter(count)? } else { return Err(UNREADABLE) };
            self.depth -= 1;
            piece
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

    /// The rest of `${...}`. An indirect name or a transformation, such as `${x@P}`, may run anything.
    fn parameter(&mut self, count: Count) -> Result<Piece, Doubt> {
        let is_length = !self.rest().starts_with("#}") && self.eat("#");
        let is_indirect = self.rest().starts_with('!') && !self.rest().starts_with("!}");
        let mut piece = self.parameter_name(count).filter(|_| !is_indirect).ok_or(UNREADABLE)?;
        let name = if let Piece::Variable(name, _) = &piece { name.clone() } else { String::new() };
        let mut count = if let Piece::Text(count) = piece { count } else { count };
        if self.eat("[") {
            match self.up_to(']')? {
                "@" => count = Count::Any,
                "*" => {}
                index => self.analysis.evaluate_text(index)?,
            }
            piece = Piece::Text(count);
        }
        if self.eat("}") {
            return Ok(if is_length { Piece::Number(count) } else { piece });
        }
        match self.eat_any(&[":-", ":+", ":?", ":=", "-", "+", "?", "=", "#", "%", "/", "^", ",", ":"]) {
            Some(":") => {
                let bounds = self.up_to('}')?;
                self.analysis.evaluate_text(bounds)?;
            }
            Some(operator) => {
                if operator.ends_with('=') {
                    self.analysis.assign(&name, &Word::unknown(Count::One));
                }
                if self.operand(count)? {
                    count = Count::Any;
                }
            }
            None => return Err(UNREADABLE),
        }
        Ok(Piece::Text(count))
    }

    /// Reads the word in `${name:-word}` and the like. Returns whether that may give several words.
    fn operand(&mut self, count: Count) -> Result<bool, Doubt> {
        let mut pieces = Vec::new();
        while !self.eat("}") {
            // What these mean depends on the operator, the quotes around it and the shell.
            if self.is_at_process_substitution() || self.rest().starts_with("$'") {
                return Err(UNREADABLE);
            }
            match self.next()? {
                '\'' if count == Count::One => return Err(UNREADABLE),
                '\'' if self.up_to('\'')?.contains(['$', '`', '"', '}']) => return Err(UNREADABLE),
                '{' => return Err(UNREADABLE),
                '\\' => drop(self.next()?),
                '"' => self.double_quoted(&mut pieces)?,
                '$' => pieces.extend(self.expansion(Count::One)?),
                '`' => pieces.push(self.backquoted(Count::One)?),
                _ => {}
            }
        }
        Ok(pieces.iter().any(|piece| piece.count() == Count::Any))
    }

    /// The rest of `((...))`.
    pub fn arithmetic(&mut self) -> Result<(), Doubt> {
        let (start, mut open) = (self.at, 0usize);
        loop {
            match self.next()? {
                '(' => open += 1,
                ')' if open > 0 => open -= 1,
                // Otherwise the two opening brackets were not one token.
                ')' if self.eat(")") => return self.analysis.evaluate_text(&self.text[start..self.at - 2]),
                ')' => return Err(UNREADABLE),
                _ => {}
            }
        }
    }

    /// The rest of `$(...)`.
    fn substitution(&mut self) -> Result<(), Doubt> {
        let end = *self.closings.get(&self.at).ok_or(UNREADABLE)?;
        let line = self.text.get(self.at..end).ok_or(UNREADABLE)?;
        // A comment or a backslash would take the closing bracket with it.
        let last_line = line.rsplit('\n').next().unwrap_or_default();
        self.analysis.read_line(line, self.dialect);
        self.at = end;
        let is_closed = self.eat(")") && !last_line.ends_with('\\') && !may_end_in_comment(last_line);
        if is_closed { Ok(()) } else { Err(UNREADABLE) }
    }

    /// The rest of `` `...` ``. What a backslash means in it depends on the quotes around it.
    fn backquoted(&mut self, count: Count) -> Result<Piece, Doubt> {
        let line = Some(self.up_to('`')?).filter(|line| !line.contains('\\')).ok_or(UNREADABLE)?;
        self.analysis.read_line(line, self.dialect);
        Ok(Piece::Text(count))
    }
}

impl Piece {
    fn count(&self) -> Count {
        match *self {
            Self::Variable(_, count) | Self::Number(count) | Self::Text(count) => count,
            Self::Quoted(_) | Self::Bare(_) | Self::Home => Count::One,
        }
    }

    fn character(&self) -> Option<char> {
        if let Self::Quoted(c) | Self::Bare(c) = *self { Some(c) } else { None }
    }
}

fn may_end_in_comment(line: &str) -> bool {
    line.match_indices('#').any(|(at, _)| line[..at].chars().next_back().is_none_or(ends_word))
}

/// Whether bash expands a `~` after this much of a word, as in `PATH=~/bin:~/.local/bin`.
fn follows_assignment(before: &str) -> bool {
    before.ends_with(['=', ':']) && before.split_once('=').is_some_and(|(name, _)| is_name(name.trim_end_matches('+')))
}

/// Keeps what comes before the first part that is not known, and after the last.
fn assemble(pieces: &[Piece]) -> Result<Word, Doubt> {
    let text = |pieces: &[Piece]| pieces.iter().filter_map(Piece::character).collect::<String>();
    let first = |wanted: char| pieces.iter().position(|piece| matches!(piece, Piece::Bare(c) if *c == wanted));
    let last = |wanted: char| pieces.iter().rposition(|piece| matches!(piece, Piece::Bare(c) if *c == wanted));
    let between = |open, close| first(open).zip(last(close)).filter(|(start, end)| start < end);

    let braces = between('{', '}').filter(|&(start, end)| {
        let inner = text(&pieces[start..end]);
        inner.contains(',') || inner.contains("..")
    });
    // Braces are expanded first, and so can put an expansion together: `{$,}{x@P}`, or a backquote from `{Z..a}`.
    if let Some((start, end)) = braces {
        let inner = text(&pieces[start..end]);
        let is_letter_range = inner.split(['{', '}', ',']).any(|item| {
            matches!(item.as_bytes(), [from, b'.', b'.', to, ..] if from.is_ascii_lowercase() != to.is_ascii_lowercase())
        });
        if is_letter_range || first('$').is_some() {
            return Err(UNREADABLE);
        }
    }
    let patterns = [first('*').zip(last('*')), first('?').zip(last('?')), between('[', ']'), braces];
    let expansions = pieces.iter().enumerate().filter(|(_, piece)| piece.character().is_none());
    let unknown: Vec<_> = patterns.into_iter().flatten().chain(expansions.map(|(at, _)| (at, at))).collect();
    let (Some(start), Some(end)) = (unknown.iter().map(|it| it.0).min(), unknown.iter().map(|it| it.1).max()) else {
        return Ok(Word::of(&text(pieces)));
    };

    let count = match pieces.iter().any(|piece| piece.count() == Count::Any) {
        true => Count::Any,
        false if patterns.iter().any(Option::is_some) => Count::Matches,
        false => Count::One,
    };
    let mut numeric_if = Some(Vec::new());
    for piece in pieces {
        match piece {
            Piece::Quoted(c) | Piece::Bare(c) if is_numeric(*c) => {}
            Piece::Number(_) => {}
            Piece::Variable(name, _) if braces.is_none() => {
                numeric_if.iter_mut().for_each(|all| all.push(name.clone()))
            }
            _ => numeric_if = None,
        }
    }
    let is_in_home = matches!(pieces, [Piece::Home, rest @ ..] if rest.iter().all(|piece| piece.character().is_some()));
    let is_pattern = pieces.iter().all(|piece| piece.character().is_some());
    let (start, end) = (text(&pieces[..start]), Some(text(&pieces[end + 1..])));
    Ok(Word { start, end, count, is_pattern, is_in_home, numeric_if })
}
