//! What a shell line would run, as far as a parse can tell.

use brush_parser::{
    ast::{self, CommandPrefixOrSuffixItem as Item, CompoundCommand as Compound, CompoundList, IoRedirect, Word},
    word::{WordPiece, WordPieceWithSource},
};

use super::{parse, rules::WRAPPERS};
use crate::model::Program;

const MAX_NESTING: usize = 6;
const NOT_LITERAL: &str = "a word of it is not literal";

/// A program and its arguments. A word is absent if it is not literal.
pub type Invocation = Vec<Option<String>>;

#[derive(Debug, Default)]
pub struct Script {
    /// Those in substitutions, loops and `sh -c` too.
    pub invocations: Vec<Invocation>,
    /// The names that it assigns to.
    pub variables: Vec<String>,
    /// The first thing that makes it more than literal commands joined by pipes, `;`, `&&` and `||`.
    pub irregularity: Option<&'static str>,
    /// It may run more than `invocations` holds.
    pub is_opaque: bool,
    depth: usize,
}

impl Script {
    pub fn of(program: &Program) -> Self {
        let mut script = Self::default();
        match program {
            Program::Shell(line) => script.line(line),
            Program::Argv(argv) => script.invoke(argv.iter().cloned().map(Some).collect()),
        }
        script
    }

    fn line(&mut self, line: &str) {
        let Some(program) = (self.depth < MAX_NESTING).then(|| parse::line(line)).flatten() else {
            return self.give_up();
        };
        // Parsers differ on what a control character, a comment or a continued line joins and separates.
        if line.contains("\\\n")
            || line.contains(|c: char| {
                c == '#' || (c != ' ' && c != '\n' && c != '\t' && (c.is_control() || c.is_whitespace()))
            })
        {
            self.note("it has a `#`, a continued line or an unusual space");
        }
        self.depth += 1;
        program.complete_commands.iter().for_each(|list| self.list(list));
        self.depth -= 1;
    }

    fn list(&mut self, list: &CompoundList) {
        for ast::CompoundListItem(chain, separator) in &list.0 {
            if matches!(separator, ast::SeparatorOperator::Async) {
                self.note("it starts a background job");
            }
            let rest = chain.additional.iter().map(|(ast::AndOr::And(next) | ast::AndOr::Or(next))| next);
            [&chain.first].into_iter().chain(rest).flat_map(|pipeline| &pipeline.seq).for_each(|it| self.command(it));
        }
    }

    fn command(&mut self, command: &ast::Command) {
        let redirects = match command {
            ast::Command::Simple(simple) => return self.simple(simple),
            ast::Command::Compound(compound, redirects)
            | ast::Command::Function(ast::FunctionDefinition {
                body: ast::FunctionBody(compound, redirects), ..
            }) => {
                self.compound(compound);
                redirects
            }
            ast::Command::ExtendedTest(test, redirects) => {
                self.unwalked(&test.to_string());
                redirects
            }
        };
        self.note("it has a compound command");
        redirects.iter().flat_map(|list| &list.0).for_each(|redirect| self.redirect(redirect));
    }

    fn compound(&mut self, compound: &Compound) {
        let (words, lists): (Vec<&Word>, Vec<&CompoundList>) = match compound {
            Compound::BraceGroup(group) => (vec![], vec![&group.list]),
            Compound::Subshell(subshell) => (vec![], vec![&subshell.list]),
            Compound::ForClause(it) => (it.values.iter().flatten().collect(), vec![&it.body.list]),
            Compound::CaseClause(it) => {
                let patterns = it.cases.iter().flat_map(|case| &case.patterns);
                (patterns.chain([&it.value]).collect(), it.cases.iter().flat_map(|case| &case.cmd).collect())
            }
            Compound::IfClause(it) => {
                let elses = it.elses.iter().flatten().flat_map(|other| other.condition.iter().chain([&other.body]));
                (vec![], [&it.condition, &it.then].into_iter().chain(elses).collect())
            }
            Compound::WhileClause(it) | Compound::UntilClause(it) => (vec![], vec![&it.0, &it.1.list]),
            Compound::Coprocess(it) => return self.command(&it.body),
            Compound::Arithmetic(it) => return self.unwalked(&it.to_string()),
            Compound::ArithmeticForClause(it) => {
                [&it.initializer, &it.condition, &it.updater]
                    .into_iter()
                    .flatten()
                    .for_each(|it| self.unwalked(&it.value));
                (vec![], vec![&it.body.list])
            }
        };
        words.into_iter().for_each(|word| drop(self.word(word)));
        lists.into_iter().for_each(|list| self.list(list));
    }

    fn simple(&mut self, command: &ast::SimpleCommand) {
        let mut words = Vec::new();
        command.prefix.iter().flat_map(|prefix| &prefix.0).for_each(|item| self.item(item, &mut words));
        words.extend(command.word_or_name.iter().map(|name| self.word(name)));
        command.suffix.iter().flat_map(|suffix| &suffix.0).for_each(|item| self.item(item, &mut words));
        self.invoke(words);
    }

    fn item(&mut self, item: &Item, words: &mut Invocation) {
        match item {
            Item::IoRedirect(redirect) => self.redirect(redirect),
            Item::AssignmentWord(assignment, word) if words.is_empty() => {
                self.variables.push(assignment.name.to_string());
                self.word(word);
            }
            Item::Word(word) | Item::AssignmentWord(_, word) => words.push(self.word(word)),
            Item::ProcessSubstitution(_, subshell) => {
                self.note(NOT_LITERAL);
                self.list(&subshell.list);
                words.push(None);
            }
        }
    }

    fn invoke(&mut self, words: Invocation) {
        let inner = match words.first().map(|program| program.as_deref()?.rsplit('/').next()) {
            None => return self.note("a part of it names no program"),
            Some(None) => Some(None),
            Some(Some("eval")) => Some(words[1..].iter().cloned().collect::<Option<Vec<_>>>().map(|all| all.join(" "))),
            Some(Some(program)) if is_shell(program) || WRAPPERS.contains(&program) => given_to_a_shell(&words),
            Some(Some(_)) => None,
        };
        self.invocations.push(words);
        inner.inspect(|line| match line {
            Some(line) => self.line(line),
            None => self.give_up(),
        });
    }

    fn redirect(&mut self, redirect: &IoRedirect) {
        use ast::{IoFileRedirectKind as Kind, IoFileRedirectTarget as Target};
        let is_harmless = match redirect {
            IoRedirect::File(None | Some(1 | 2), Kind::DuplicateOutput, Target::Fd(1 | 2)) => true,
            IoRedirect::File(_, _, Target::Fd(_)) => false,
            IoRedirect::File(_, kind, Target::Duplicate(word)) => {
                matches!((kind, self.word(word).as_deref()), (Kind::DuplicateOutput, Some("1" | "2")))
            }
            IoRedirect::File(_, _, Target::Filename(word)) | IoRedirect::OutputAndError(word, _) => {
                self.word(word).as_deref() == Some("/dev/null")
            }
            IoRedirect::File(_, _, Target::ProcessSubstitution(_, subshell)) => {
                self.list(&subshell.list);
                false
            }
            IoRedirect::HereString(..) | IoRedirect::HereDocument(..) => return self.give_up(),
        };
        if !is_harmless {
            self.note("it has a redirection");
        }
    }

    /// The word's value, if it has the same one wherever it runs.
    fn word(&mut self, word: &Word) -> Option<String> {
        let value = match parse::word(&word.value) {
            Some(pieces) => self.pieces(&pieces, &word.value, false),
            None => {
                self.give_up();
                None
            }
        };
        if value.is_none() {
            self.note(NOT_LITERAL);
        }
        value
    }

    fn pieces(&mut self, pieces: &[WordPieceWithSource], source: &str, is_quoted: bool) -> Option<String> {
        let values = pieces.iter().map(|WordPieceWithSource { piece, start_index, end_index }| match piece {
            WordPiece::Text(text) => {
                let special = if is_quoted { "$`" } else { "$`*?[{(~" };
                (text == "[" || text == "{}" || !text.contains(|c| special.contains(c))).then(|| text.clone())
            }
            WordPiece::SingleQuotedText(text) => Some(text.clone()),
            WordPiece::EscapeSequence(text) => text.strip_prefix('\\').map(String::from),
            WordPiece::DoubleQuotedSequence(inner) => self.pieces(inner, source, true),
            WordPiece::CommandSubstitution(line) | WordPiece::BackquotedCommandSubstitution(line) => {
                self.line(line);
                None
            }
            _ => {
                self.unwalked(source.get(start_index + 2..*end_index).unwrap_or_default());
                None
            }
        });
        // All of them, even past the first that has no value.
        values.collect::<Vec<_>>().into_iter().collect()
    }

    /// Text that this walk does not enter, where a substitution could hide.
    fn unwalked(&mut self, text: &str) {
        self.is_opaque |= text.contains("$(") || text.contains('`');
    }

    fn give_up(&mut self) {
        self.note("it cannot be parsed");
        self.is_opaque = true;
    }

    fn note(&mut self, irregularity: &'static str) {
        self.irregularity.get_or_insert(irregularity);
    }
}

fn is_shell(program: &str) -> bool {
    matches!(program.rsplit('/').next(), Some("sh" | "bash" | "dash"))
}

/// The word that the first shell among these gets with `-c`.
fn given_to_a_shell(words: &[Option<String>]) -> Option<Option<String>> {
    let is_dash_c = |word: &str| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    let shell = words.iter().position(|word| word.as_deref().is_some_and(is_shell))?;
    let mut rest = words[shell..].iter().skip_while(|word| !word.as_deref().is_some_and(is_dash_c));
    rest.find(|word| word.as_deref().is_none_or(|word| !word.starts_with('-'))).cloned()
}
