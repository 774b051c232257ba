//! The shell's own commands and variables through which a text can become a command.

use super::{
    Analysis, Dialect, Doubt, EVALUATES_TEXT, NOT_LITERAL, UNREADABLE,
    word::{Count, Word, is_name},
    wrappers,
};

const RESERVED_WORDS: [&str; 21] = [
    "!", "[[", "]]", "{", "}", "case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function", "if",
    "in", "select", "then", "until", "while",
];
const CHANGES_THE_SHELL: Doubt = "it changes how the shell reads or finds commands";

pub fn is_reserved_word(word: &str) -> bool {
    RESERVED_WORDS.contains(&word)
}

/// Whether the shell itself may put text in a variable. A number is a positional argument.
pub fn is_text_of_the_shell(name: &str) -> bool {
    let known = ["_", "COPROC", "DIRSTACK", "FUNCNAME", "MAPFILE", "OLDPWD", "OPTARG", "PWD", "REPLY"];
    !is_name(name) || name.starts_with("BASH") || known.contains(&name)
}

/// Whether the shell expands a variable's value, reads it as arithmetic, or finds commands or options in it.
pub fn is_run_by_the_shell(name: &str) -> bool {
    let known = ["ENV", "HISTCMD", "OPTIND", "PROMPT_COMMAND", "PS4", "RANDOM", "SECONDS", "SHELLOPTS", "SRANDOM"];
    name.starts_with("BASH") || known.contains(&name)
}

/// Analyses what a builtin would run or assign. Any other program passes.
pub fn examine(name: &str, arguments: &[Word], dialect: Dialect, analysis: &mut Analysis) -> Result<(), Doubt> {
    let has_flag = |letters: &str| {
        let is_flag = |text: &str| text.starts_with(['-', '+']) && text.contains(|c| letters.contains(c));
        arguments.iter().any(|word| word.literal().is_some_and(is_flag))
    };
    let operands = &arguments[usize::from(arguments.first().and_then(Word::literal) == Some("--"))..];
    match name {
        // The parser took it for a program, and bash may not.
        _ if is_reserved_word(name) || name.starts_with('-') => return Err(UNREADABLE),
        "eval" => analysis.read_line(&literals(operands)?.join(" "), dialect),
        "trap" if has_flag("lp") && arguments.len() == 1 => {}
        "trap" => literals(operands)?
            .first()
            .filter(|it| **it != "-")
            .into_iter()
            .for_each(|it| analysis.read_line(it, dialect)),
        "." | "source" => wrappers::run_script(operands.first().ok_or(UNREADABLE)?, analysis)?,
        "alias" | "bind" | "compgen" | "complete" | "enable" | "fc" if !arguments.is_empty() => {
            return Err(CHANGES_THE_SHELL);
        }
        "hash" | "jobs" | "shopt" if literals(arguments).is_err() => return Err(NOT_LITERAL),
        "hash" if has_flag("p") => return Err(CHANGES_THE_SHELL),
        "jobs" if has_flag("x") => return Err(CHANGES_THE_SHELL),
        "shopt" if has_flag("o") => return Err(CHANGES_THE_SHELL),
        "set" => {
            let options = literals(arguments.split(|word| word.literal() == Some("--")).next().unwrap_or_default())?;
            if has_flag("kH") || options.iter().any(|it| matches!(*it, "keyword" | "history" | "histexpand")) {
                return Err(CHANGES_THE_SHELL);
            }
        }
        "let" => arguments.iter().try_for_each(|word| analysis.evaluate(word))?,
        "declare" | "local" | "typeset" if has_flag("in") => return Err(EVALUATES_TEXT),
        "declare" | "export" | "local" | "readonly" | "typeset" => {
            analysis.has_array |= has_flag("aA");
            arguments.iter().try_for_each(|word| analysis.declare(word))?;
        }
        "mapfile" | "readarray" if has_flag("C") => return Err(CHANGES_THE_SHELL),
        "getopts" | "mapfile" | "read" | "readarray" => {
            analysis.has_array |= name != "read" || has_flag("a");
            arguments.iter().try_for_each(|word| analysis.read_into(word))?;
        }
        "printf" if arguments.first().is_some_and(|first| first.may_start_with("-v")) => match arguments {
            [only] if only.is_single() => {}
            [first, name, ..] if first.literal() == Some("-v") => analysis.read_into(name)?,
            _ => return Err(EVALUATES_TEXT),
        },
        "unset" => arguments.iter().try_for_each(|word| analysis.check_name(word))?,
        "wait" if has_flag("p") => return Err(EVALUATES_TEXT),
        "wait" => arguments.iter().filter(|it| it.literal().is_none()).try_for_each(|it| analysis.evaluate(it))?,
        "test" | "[" => examine_test(arguments, analysis)?,
        _ => {}
    }
    Ok(())
}

fn literals(words: &[Word]) -> Result<Vec<&str>, Doubt> {
    words.iter().map(|word| word.literal().ok_or(NOT_LITERAL)).collect()
}

/// `test -v NAME` evaluates the name's subscript, and either word may come from an expansion.
fn examine_test(arguments: &[Word], analysis: &mut Analysis) -> Result<(), Doubt> {
    for (at, word) in arguments.iter().enumerate().filter(|(_, word)| word.may_be("-v")) {
        match arguments.get(at + 1) {
            _ if !word.is_single() => analysis.evaluate(word)?,
            Some(next) => analysis.check_name(next)?,
            None => {}
        }
    }
    Ok(())
}

impl Analysis {
    /// For a word that a builtin takes as a variable's name, which may have a subscript.
    pub(super) fn check_name(&mut self, word: &Word) -> Result<(), Doubt> {
        match word.literal() {
            Some(text) if text.contains('[') => Err(EVALUATES_TEXT),
            Some(_) => Ok(()),
            None => self.evaluate(word),
        }
    }

    /// For an argument of a builtin that puts text in the variables that it names.
    fn read_into(&mut self, word: &Word) -> Result<(), Doubt> {
        let text = word.literal().filter(|text| !text.contains('[')).ok_or(EVALUATES_TEXT)?;
        // A name may follow its option directly, as in `-aNAME`.
        let name = text.strip_prefix('-').map_or(Some(text), |flags| Some(flags.split_once('a')?.1));
        name.into_iter().for_each(|name| self.assign(name, &Word::unknown(Count::One)));
        Ok(())
    }

    /// For an argument of `export` and its like that is not written as a plain assignment.
    fn declare(&mut self, word: &Word) -> Result<(), Doubt> {
        match word.as_assignment() {
            Some((name, value)) if !name.contains('[') && !word.is_split() => {
                self.declares_text |= value.may_start_with("(");
                self.assign(name.trim_end_matches('+'), &value);
                Ok(())
            }
            _ => word.literal().filter(|text| !text.contains('[')).map(drop).ok_or(EVALUATES_TEXT),
        }
    }
}
