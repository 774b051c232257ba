//! Puts the parts of a word together, and finds its patterns and braces.

use super::{
    script::{Doubt, UNREADABLE},
    word::{Count, Word, is_numeric},
};

pub enum Piece {
    Quoted(char),
    /// An unquoted character, which may belong to a pattern or to braces.
    Bare(char),
    /// The home folder, at a word's start.
    Home,
    Variable(String, Count),
    Number(Count),
    Text(Count),
}

impl Piece {
    pub fn count(&self) -> Count {
        match *self {
            Self::Variable(_, count) | Self::Number(count) | Self::Text(count) => count,
            Self::Quoted(_) | Self::Bare(_) | Self::Home => Count::One,
        }
    }

    pub fn character(&self) -> Option<char> {
        if let Self::Quoted(c) | Self::Bare(c) = *self { Some(c) } else { None }
    }
}

/// Builds a word from its pieces, keeping the literal text before the first unknown piece and after the last.
pub fn assemble(pieces: &[Piece]) -> Result<Word, Doubt> {
    let first = |wanted: char| pieces.iter().position(|piece| matches!(piece, Piece::Bare(c) if *c == wanted));
    let last = |wanted: char| pieces.iter().rposition(|piece| matches!(piece, Piece::Bare(c) if *c == wanted));
    let span = |open, close| first(open).zip(last(close)).filter(|(start, end)| start <= end);

    let in_braces = span('{', '}').map(|(start, end)| text_of(&pieces[start..end])).unwrap_or_default();
    let braces = span('{', '}').filter(|_| in_braces.contains(',') || in_braces.contains(".."));
    // Braces are expanded first, and so can put an expansion together: `{$,}{x@P}`, or a backquote from `{Z..a}`.
    if braces.is_some() && (first('$').is_some() || in_braces.split(['{', '}', ',']).any(is_range_across_cases)) {
        return Err(UNREADABLE);
    }
    let patterns: Vec<_> = [span('*', '*'), span('?', '?'), span('[', ']'), braces].into_iter().flatten().collect();
    let expansions = pieces.iter().enumerate().filter(|(_, piece)| piece.character().is_none());
    let unknown = patterns.iter().flat_map(|&(start, end)| [start, end]).chain(expansions.map(|(at, _)| at));
    let (Some(start), Some(end)) = (unknown.clone().min(), unknown.max()) else {
        return Ok(Word::of(&text_of(pieces)));
    };

    let count = match pieces.iter().any(|piece| piece.count() == Count::Any) {
        true => Count::Any,
        false if patterns.is_empty() => Count::One,
        false => Count::Matches,
    };
    Ok(Word {
        start: if matches!(pieces[0], Piece::Home) { "/".into() } else { text_of(&pieces[..start]) },
        end: Some(text_of(&pieces[end + 1..])),
        count,
        is_pattern: pieces.iter().all(|piece| matches!(piece, Piece::Quoted(_) | Piece::Bare(_) | Piece::Home)),
        numeric_if: numeric_if(pieces).filter(|variables| variables.is_empty() || braces.is_none()),
    })
}

fn text_of(pieces: &[Piece]) -> String {
    pieces.iter().filter_map(Piece::character).collect()
}

fn is_range_across_cases(item: &str) -> bool {
    matches!(item.as_bytes(), [from, b'.', b'.', to, ..] if from.is_ascii_lowercase() != to.is_ascii_lowercase())
}

/// The variables of a word that is otherwise made of numbers.
fn numeric_if(pieces: &[Piece]) -> Option<Vec<String>> {
    let mut variables = Vec::new();
    for piece in pieces {
        match piece {
            Piece::Quoted(c) | Piece::Bare(c) if is_numeric(*c) => {}
            Piece::Number(_) => {}
            Piece::Variable(name, _) => variables.push(name.clone()),
            _ => return None,
        }
    }
    Some(variables)
}
