//! Finds where a here-document ends, by bash's rules.

use super::{Doubt, UNREADABLE, lexer::Lexer};

/// One whose body begins on the next line.
pub struct HereDocument {
    delimiter: String,
    /// Nothing in its body is expanded.
    is_quoted: bool,
    strips_tabs: bool,
}

impl HereDocument {
    /// Reads the word after `<<` or `<<-`.
    pub fn announced(lexer: &mut Lexer, strips_tabs: bool) -> Result<Self, Doubt> {
        let start = lexer.at;
        let word = lexer.word()?;
        let spelling = &lexer.text[start..lexer.at];
        let delimiter = word.literal().filter(|text| !text.is_empty() && !spelling.contains(['$', '\n', '\t']));
        let is_quoted = spelling.contains(['\'', '"', '\\']);
        Ok(Self { delimiter: delimiter.ok_or(UNREADABLE)?.into(), is_quoted, strips_tabs })
    }

    /// Reads the body and the line that ends it.
    pub fn read_body(&self, lexer: &mut Lexer) -> Result<(), Doubt> {
        let (body_end, end) = self.find_end(lexer.rest())?;
        let start = lexer.at;
        if !self.is_quoted {
            lexer.expand_up_to(start + body_end)?;
        }
        lexer.at = start + end;
        Ok(())
    }

    /// The offsets at which the delimiter's line starts and ends.
    fn find_end(&self, text: &str) -> Result<(usize, usize), Doubt> {
        let (mut start, mut joined) = (0, String::new());
        for whole in text.split_inclusive('\n') {
            let line = whole.strip_suffix('\n').unwrap_or(whole);
            let line = if self.strips_tabs { line.trim_start_matches('\t') } else { line };
            if joined.is_empty() && line == self.delimiter {
                return Ok((start, start + whole.len()));
            }
            let backslashes = line.len() - line.trim_end_matches('\\').len();
            let is_continued = !self.is_quoted && backslashes % 2 == 1;
            joined.push_str(&line[..line.len() - usize::from(is_continued)]);
            // Shells differ on whether these end it: the delimiter put together from continued lines, or before a `)`.
            let after_delimiter = joined.trim_start_matches('\t').strip_prefix(&self.delimiter);
            if after_delimiter.is_some_and(|after| after.is_empty() || after.trim_start().starts_with(')')) {
                return Err(UNREADABLE);
            }
            if !is_continued {
                joined.clear();
            } else if joined.is_empty() {
                return Err(UNREADABLE);
            }
            start += whole.len();
        }
        Err(UNREADABLE)
    }
}
