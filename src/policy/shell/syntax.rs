//! Parses a line with tree-sitter-bash, and lists the parts that give it its structure.

use std::{
    collections::HashMap,
    ops::{ControlFlow, Range},
    time::Instant,
};

use tree_sitter::{Node, ParseOptions, Parser, Tree};

/// The nodes whose own tokens are operators and keywords. All that lies between those is simple commands.
const COMPOUNDS: [&str; 19] = [
    "ERROR",
    "c_style_for_statement",
    "case_item",
    "case_statement",
    "compound_statement",
    "do_group",
    "elif_clause",
    "else_clause",
    "for_statement",
    "function_definition",
    "heredoc_redirect",
    "if_statement",
    "list",
    "negated_command",
    "pipeline",
    "program",
    "redirected_statement",
    "subshell",
    "while_statement",
];
const OPERATORS: [&str; 11] = [";", "&", "&&", "||", "|", "|&", "(", ")", ";;", ";&", ";;&"];
const KEYWORDS: [&str; 13] =
    ["!", "{", "}", "do", "done", "elif", "else", "esac", "fi", "if", "then", "until", "while"];

#[derive(Default)]
pub struct Syntax {
    /// In the line's order.
    pub parts: Vec<Part>,
    /// Where each `$(`, `<(` and `>(` is closed, by the offset just after it.
    pub closings: HashMap<usize, usize>,
    pub has_error: bool,
}

pub struct Part {
    pub role: Role,
    pub range: Range<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Operator,
    Keyword,
    /// `for NAME in WORDS`.
    Loop,
    /// `case WORD in`.
    Case,
    /// `PATTERN | PATTERN)`.
    Patterns,
    /// `function NAME ()`.
    Function,
    /// `[[ ... ]]`.
    Test,
    /// `(( ... ))`, also after `for`.
    Arithmetic,
}

/// `None` means that the time ran out.
pub fn parse(line: &str, deadline: Instant) -> Option<Syntax> {
    let tree = tree_of(&simplified(line), deadline)?;
    let mut syntax = Syntax { has_error: tree.root_node().has_error(), ..Syntax::default() };
    // Each with whether all above it is a compound.
    let (mut unseen, mut cursor) = (vec![(tree.root_node(), true)], tree.walk());
    while let Some((node, is_outer)) = unseen.pop() {
        let children: Vec<_> = node.children(&mut cursor).collect();
        if matches!(node.kind(), "command_substitution" | "process_substitution")
            && let [opening, .., closing] = children[..]
        {
            syntax.closings.insert(opening.end_byte(), closing.end_byte().saturating_sub(1));
            continue;
        }
        let header = header_of(node, &children).filter(|_| is_outer);
        let header_end = header.as_ref().map_or(0, |header| header.range.end);
        syntax.parts.extend(header.or_else(|| token(node).filter(|_| is_outer)));
        let is_compound = is_outer && COMPOUNDS.contains(&node.kind());
        unseen.extend(children.into_iter().rev().map(|child| (child, is_compound && child.end_byte() > header_end)));
    }
    Some(syntax)
}

/// The line, at the same length, without what the grammar reads otherwise than bash does. To bash these are all parts
/// of ordinary words: `[` as a program, control characters, and all beyond ASCII.
fn simplified(line: &str) -> Vec<u8> {
    let bytes = line.as_bytes();
    let simplify = |(at, &byte): (usize, &u8)| match byte {
        b'[' if bytes.get(at + 1) == Some(&b' ') && (at == 0 || bytes[at - 1] != b'[') => b'x',
        b'\t' | b'\n' | b' '..=b'~' => byte,
        _ => b'x',
    };
    bytes.iter().enumerate().map(simplify).chain([b'\n']).collect()
}

fn tree_of(text: &[u8], deadline: Instant) -> Option<Tree> {
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
    let mut check_time =
        |_: &_| if Instant::now() < deadline { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    let options = ParseOptions::new().progress_callback(&mut check_time);
    parser.parse_with_options(&mut |offset, _| text.get(offset..).unwrap_or_default(), None, Some(options))
}

fn token(node: Node) -> Option<Part> {
    let role = match node.kind() {
        _ if node.is_missing() => return None,
        kind if OPERATORS.contains(&kind) => Role::Operator,
        kind if KEYWORDS.contains(&kind) => Role::Keyword,
        _ => return None,
    };
    // A token may take in the spaces before it.
    Some(Part { role, range: node.end_byte().checked_sub(node.kind().len())?..node.end_byte() })
}

/// The start of a construct whose words are no command.
fn header_of(node: Node, children: &[Node]) -> Option<Part> {
    let first = |kind: &str| children.iter().find(|child| child.kind() == kind);
    let last_before = |kinds: &[&str]| children.iter().take_while(|child| !kinds.contains(&child.kind())).last();
    let (role, last) = match node.kind() {
        "for_statement" => (Role::Loop, last_before(&[";", "&", ";;", "comment", "do_group"])),
        "case_statement" => (Role::Case, first("in")),
        "case_item" => (Role::Patterns, first(")")),
        "function_definition" => (Role::Function, first(")").or(first("word"))),
        "test_command" => (Role::Test, first("]]")),
        "compound_statement" | "c_style_for_statement" => (Role::Arithmetic, first("))")),
        _ => return None,
    };
    Some(Part { role, range: node.start_byte()..last?.end_byte() })
}
