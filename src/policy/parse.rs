//! The shell parser, given only what it is sure to finish.
//!
//! It recurses, and backtracks for a time that is exponential in the nesting. Whatever opens a level is counted, and
//! nothing that closes one, since a quoted `)` or a pattern's would hide any depth.

use std::panic::catch_unwind;

use brush_parser::{ParserOptions, ast::Program, parse_tokens, uncached_tokenize_str, word::WordPieceWithSource};

const MAX_BYTES: usize = 32 << 10;
/// Brackets and keywords, quoted or not. This bounds the stack.
const MAX_OPENINGS: usize = 96;
/// Subshells, groups and `case`s in a line.
const MAX_COMPOUNDS: usize = 6;
/// Brackets in a word, from its first expansion or subscript on.
const MAX_BRACKETS: usize = 4;
const BRACKETS: [char; 3] = ['(', '{', '['];

pub fn line(line: &str) -> Option<Program> {
    let is_keyword = |word: &&str| ["if", "for", "while", "until", "coproc", "function"].contains(word);
    let keywords = line.split(|c: char| !c.is_ascii_alphabetic()).filter(is_keyword).count();
    let openings = keywords + line.matches(BRACKETS).count() + line.matches('!').count();
    // It can loop for ever on a malformed one. `<<<` counts, since its first `<` may be quoted.
    let has_here_document = line.replace("\\\n", "").contains("<<");
    if line.len() > MAX_BYTES || openings > MAX_OPENINGS || has_here_document {
        return None;
    }
    let parse = || {
        let options = ParserOptions::default();
        let tokens = uncached_tokenize_str(line, &options.tokenizer_options()).ok()?;
        let compounds = tokens.iter().filter(|token| matches!(token.to_str(), "(" | "{" | "case")).count();
        // It tries each word as an assignment, and so parses a subscript.
        let is_fit = compounds <= MAX_COMPOUNDS && tokens.iter().all(|token| is_shallow(token.to_str()));
        is_fit.then(|| parse_tokens(&tokens, &options).ok())?
    };
    catch_unwind(parse).ok()?
}

pub fn word(word: &str) -> Option<Vec<WordPieceWithSource>> {
    let parse = || brush_parser::word::parse(word, &ParserOptions::default()).ok();
    is_shallow(word).then(|| catch_unwind(parse).ok())??
}

fn is_shallow(word: &str) -> bool {
    let is_quoted = word.strip_prefix('\'').and_then(|it| it.strip_suffix('\'')).is_some_and(|it| !it.contains('\''));
    let subscript = word.find(|c: char| !c.is_alphanumeric() && c != '_').filter(|at| word[*at..].starts_with('['));
    let first = ["${", "$(", "$["].into_iter().filter_map(|start| word.find(start)).chain(subscript).min();
    is_quoted || first.is_none_or(|at| word[at..].matches(BRACKETS).count() <= MAX_BRACKETS)
}
