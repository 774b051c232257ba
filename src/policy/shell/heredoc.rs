//! Reads here-documents.

use super::{
    parser::{HereDocument, Parser, Place},
    script::{Doubt, UNREADABLE},
};

impl Parser<'_> {
    /// Reads the word after `<<` or `<<-`.
    pub fn announce_here_document(&mut self, strips_tabs: bool) -> Result<(), Doubt> {
        let start = self.at;
        let word = self.word()?;
        let spelling = &self.text[start..self.at];
        let is_plain = !spelling.contains(|c: char| c == '$' || c.is_control());
        let delimiter = word.literal().filter(|text| !text.is_empty() && is_plain);
        let is_quoted = spelling.contains(['\'', '"', '\\']);
        if self.place == Place::InSubstitution {
            self.place = Place::InSubstitutionAfterHereDocument;
        }
        self.here_documents.push(HereDocument {
            delimiter: delimiter.ok_or(UNREADABLE)?.into(),
            is_quoted,
            strips_tabs,
        });
        Ok(())
    }

    /// At the start of a line, reads the bodies that the line before has announced.
    pub fn read_here_documents(&mut self) -> Result<(), Doubt> {
        for document in std::mem::take(&mut self.here_documents) {
            let (body, length) = document.split(self.rest(), self.place)?;
            self.at += length;
            if !document.is_quoted {
                self.nested(|parser| Parser::new(body, parser.dialect, parser.analysis).expand_body(&document))?;
            }
        }
        Ok(())
    }

    /// Reads a body, in which expansions work as they do in double quotes.
    fn expand_body(&mut self, document: &HereDocument) -> Result<(), Doubt> {
        while !self.rest().is_empty() {
            let start = self.at;
            if self.quoted_piece()?.is_some() {
                // Bash joins lines and strips tabs before it reads a substitution, and dash does not.
                let spelling = &self.text[start..self.at];
                let is_rewritten = spelling.contains("\\\n") || (document.strips_tabs && spelling.contains("\n\t"));
                self.doubt_if(is_rewritten, UNREADABLE);
            }
        }
        Ok(())
    }
}

impl HereDocument {
    /// The body at the start of `text`, and its length together with the line that ends it.
    fn split<'a>(&self, text: &'a str, place: Place) -> Result<(&'a str, usize), Doubt> {
        let mut start = 0;
        let mut joined = String::new();
        let mut was_continued = false;
        for whole in text.split_inclusive('\n') {
            let line = whole.strip_suffix('\n').unwrap_or(whole);
            let line = if self.strips_tabs { line.trim_start_matches('\t') } else { line };
            if !was_continued && line == self.delimiter {
                return Ok((&text[..start], start + whole.len()));
            }
            let backslashes = line.len() - line.trim_end_matches('\\').len();
            was_continued = !self.is_quoted && backslashes % 2 == 1;
            joined.push_str(&line[..line.len() - usize::from(was_continued)]);
            if !was_continued {
                // Shells differ on whether the body ends at a delimiter made of continued lines, or at
                // one before a `)`.
                let after_delimiter = joined.strip_prefix(&self.delimiter);
                let may_close = |after: &str| place != Place::Outside && after.contains(')');
                if after_delimiter.is_some_and(|after| after.is_empty() || may_close(after)) {
                    return Err(UNREADABLE);
                }
                joined.clear();
            }
            start += whole.len();
        }
        Err(UNREADABLE)
    }
}
