//! A word of a command, with as much of its value as is known without running it.

#[derive(Clone, Debug, Default)]
pub struct Word {
    /// The word's known prefix. For a literal word, this is all of it.
    pub(super) start: String,
    /// The word's known suffix, after a part that is not known. `None` for a literal word.
    pub(super) end: Option<String>,
    pub(super) count: Count,
    /// Whether its only unknown parts are patterns, braces or the home folder.
    pub is_pattern: bool,
    /// The variables that must hold numbers for the word to be a number. `None` if it may be text anyway.
    pub(super) numeric_if: Option<Vec<String>>,
}

/// How many words it expands to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Count {
    #[default]
    One,
    /// Any number, each with the word's start and end, as from a pattern or from braces.
    Matches,
    /// Any number of any words, as from a variable outside quotes.
    Any,
}

impl Word {
    pub fn of(text: &str) -> Self {
        Self { start: text.into(), numeric_if: text.chars().all(is_numeric).then(Vec::new), ..Self::default() }
    }

    pub(super) fn unknown(count: Count) -> Self {
        Self { end: Some(String::new()), count, ..Self::default() }
    }

    pub fn literal(&self) -> Option<&str> {
        self.end.is_none().then_some(&self.start)
    }

    pub fn known_start(&self) -> &str {
        &self.start
    }

    pub fn is_single(&self) -> bool {
        self.count == Count::One
    }

    /// Whether it could expand to anything at all.
    pub fn is_split(&self) -> bool {
        self.count == Count::Any
    }

    pub(super) fn is_number(&self) -> bool {
        self.numeric_if.as_ref().is_some_and(Vec::is_empty)
    }

    /// Whether it is a literal word of options that has one of these letters.
    pub(super) fn has_flag(&self, letters: &str) -> bool {
        self.literal().is_some_and(|text| text.starts_with(['-', '+']) && text.contains(|c| letters.contains(c)))
    }

    /// The memory that it takes.
    pub(super) fn size(&self) -> usize {
        let variables = self.numeric_if.iter().flatten().map(|name| size_of::<String>() + name.len());
        size_of::<Self>() + self.start.len() + self.end.as_ref().map_or(0, String::len) + variables.sum::<usize>()
    }

    /// Whether `text` could be among the words that it expands to. A pattern may be set to ignore case.
    pub fn may_be(&self, text: &str) -> bool {
        let Some(end) = &self.end else { return self.start == text };
        let text = text.to_lowercase();
        self.is_split() || (text.starts_with(&self.start.to_lowercase()) && text.ends_with(&end.to_lowercase()))
    }

    pub fn may_start_with(&self, text: &str) -> bool {
        self.is_split() || self.start.starts_with(text) || (self.end.is_some() && text.starts_with(&self.start))
    }

    pub fn may_be_option(&self) -> bool {
        self.may_start_with("-") || self.may_start_with("+")
    }

    /// Whether it could be a group of short options that has this one, as `-fr` has `r`.
    pub fn may_have_short_option(&self, letter: char) -> bool {
        let after_letters = |text: &'_ str| text.trim_start_matches(|c: char| c.is_ascii_alphabetic()).len();
        let group = self.start.strip_prefix('-');
        let is_known = group.is_some_and(|group| group[..group.len() - after_letters(group)].contains(letter));
        let is_open = self.start.is_empty() || group.is_some_and(|group| after_letters(group) == 0);
        let may_end_group = |end: &String| after_letters(end.trim_start_matches('-')) == 0;
        is_known || (is_open && self.end.as_ref().is_some_and(may_end_group))
    }

    /// What follows its last slash, if that is known.
    pub fn file_name(&self) -> Option<&str> {
        match &self.end {
            None => self.start.rsplit('/').next(),
            Some(end) => end.rsplit_once('/').map(|(_, name)| name).filter(|_| self.is_single()),
        }
    }

    /// The name and the value, if it is known to start with `NAME=`.
    pub(super) fn as_assignment(&self) -> Option<(&str, Self)> {
        let (name, start) = self.start.split_once('=')?;
        let value = match self.end {
            None => Self::of(start),
            Some(_) => Self { start: start.into(), numeric_if: None, ..self.clone() },
        };
        Some((name, value))
    }
}

/// Whether a character can be part of a number, or of a range of them in braces.
pub(super) fn is_numeric(c: char) -> bool {
    c.is_ascii_digit() || "-+.,{}".contains(c)
}

pub(super) fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_name_character)
}

/// The variables that an arithmetic expression reads. `None` means that it has more than those, numbers and operators.
pub(super) fn variables_of_arithmetic(expression: &str) -> Option<Vec<String>> {
    let mut variables = Vec::new();
    let mut rest = expression;
    let mut follows_name = false;
    while let Some(first) = rest.chars().next() {
        let name_at = |start: usize| rest[start..].split(|c| !is_name_character(c)).next().unwrap_or_default();
        let length = match first {
            // A name and the expansion after it would join into the name of another variable.
            '$' if follows_name => return None,
            '$' if rest.starts_with("$#") || rest.starts_with("$?") || rest.starts_with("$$") => 2,
            '$' if rest.starts_with("${#") => {
                let after = 3 + name_at(3).len();
                after + ["}", "[@]}", "[*]}"].into_iter().find(|end| rest[after..].starts_with(end))?.len()
            }
            '$' => {
                let braces = usize::from(rest.starts_with("${"));
                let name = name_at(1 + braces);
                let is_closed = braces == 0 || rest[2 + name.len()..].starts_with('}');
                (is_closed && !name.is_empty()).then(|| variables.push(name.into()))?;
                1 + name.len() + 2 * braces
            }
            _ if is_name_character(first) => {
                let name = name_at(0);
                variables.extend(is_name(name).then(|| name.into()));
                name.len()
            }
            // `#` may follow a base, as in `10#08`. Elsewhere it may begin a comment.
            '#' if follows_name => 1,
            _ if " \t+-*/%<>=!&|^~?:,;()".contains(first) => 1,
            _ => return None,
        };
        follows_name = is_name_character(first);
        rest = &rest[length..];
    }
    Some(variables)
}
