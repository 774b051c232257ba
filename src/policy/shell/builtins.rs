//! The shell builtins that can turn text into a command.

use super::{
    analysis::Analysis,
    script::{Dialect, Doubt, EVALUATES_TEXT, NOT_LITERAL, UNREADABLE},
    word::{Count, Word},
    wrappers,
};

const CHANGES_THE_SHELL: Doubt = "it changes how the shell reads or finds commands";

/// Analyses what a builtin would run or assign. Any other program is ignored.
pub fn examine(name: &str, arguments: &[Word], dialect: Dialect, analysis: &mut Analysis) -> Result<(), Doubt> {
    let has_flag = |letters: &str| arguments.iter().any(|word| word.has_flag(letters));
    let operands = &arguments[usize::from(arguments.first().and_then(Word::literal) == Some("--"))..];
    match name {
        "eval" => analysis.read_line(&literals(operands)?.join(" "), dialect),
        "trap" if has_flag("lp") && arguments.len() == 1 => {}
        "trap" => literals(operands)?
            .first()
            .filter(|it| **it != "-")
            .into_iter()
            .for_each(|it| analysis.read_line(it, dialect)),
        "." | "source" => wrappers::run_script(operands.first().ok_or(UNREADABLE)?, analysis)?,
        "alias" | "bind" | "compgen" | "complete" | "enable" if !arguments.is_empty() => {
            return Err(CHANGES_THE_SHELL);
        }
        "fc" => return Err(CHANGES_THE_SHELL),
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
        "let" => arguments.iter().for_each(|word| analysis.evaluate(word)),
        "declare" | "local" | "typeset" if has_flag("in") => return Err(EVALUATES_TEXT),
        "declare" | "export" | "local" | "readonly" | "typeset" => {
            let is_array = has_flag("aA");
            arguments.iter().try_for_each(|word| declare(word, is_array, analysis))?;
        }
        "mapfile" | "readarray" if has_flag("C") => return Err(CHANGES_THE_SHELL),
        "getopts" | "mapfile" | "read" | "readarray" => {
            let is_array = name != "read" || has_flag("a");
            // The prompt of `read -p` is not a variable's name.
            let is_prompt = |at: usize| name == "read" && asks_for_prompt(&arguments[..at]);
            let mut names = arguments.iter().enumerate().filter(|(at, word)| !(is_prompt(*at) && word.is_single()));
            names.try_for_each(|(_, word)| read_into(word, is_array, analysis))?;
        }
        "printf" if arguments.first().is_some_and(|first| first.may_start_with("-v")) => match arguments {
            [only] if only.is_single() => {}
            [first, name, format, ..] if first.literal() == Some("-v") && !format.may_start_with("-") => {
                read_into(name, false, analysis)?;
            }
            _ => return Err(EVALUATES_TEXT),
        },
        "unset" => arguments.iter().for_each(|word| analysis.check_name(word)),
        "wait" if has_flag("p") => return Err(EVALUATES_TEXT),
        "wait" => arguments.iter().filter(|word| word.literal().is_none()).for_each(|word| analysis.evaluate(word)),
        "test" | "[" => examine_test(arguments, analysis),
        _ => {}
    }
    Ok(())
}

fn literals(words: &[Word]) -> Result<Vec<&str>, Doubt> {
    words.iter().map(|word| word.literal().ok_or(NOT_LITERAL)).collect()
}

/// Whether the arguments of `read` so far are `-p` or the like of `-r -p` and `-rp`.
fn asks_for_prompt(arguments: &[Word]) -> bool {
    let options = arguments.iter().take(3).map(Word::literal).collect::<Option<Vec<_>>>();
    matches!(options.as_deref(), Some(["-p" | "-rp" | "-sp" | "-rsp"] | ["-r" | "-s" | "-rs", "-p"]))
}

/// `test -v NAME` evaluates the name's subscript, and either word may come from an expansion.
fn examine_test(arguments: &[Word], analysis: &mut Analysis) {
    for (at, word) in arguments.iter().enumerate().filter(|(_, word)| word.may_be("-v")) {
        match arguments.get(at + 1) {
            _ if !word.is_single() => analysis.evaluate(word),
            Some(next) => analysis.check_name(next),
            None => {}
        }
    }
}

/// Records an argument of a builtin, such as `read`, that stores text in the variables that it names.
fn read_into(word: &Word, is_array: bool, analysis: &mut Analysis) -> Result<(), Doubt> {
    let text = word.literal().filter(|text| !text.contains('[')).ok_or(EVALUATES_TEXT)?;
    // A name may follow its option directly, as in `-aNAME`.
    if let Some(name) = text.strip_prefix('-').map_or(Some(text), |flags| Some(flags.split_once('a')?.1)) {
        analysis.assign(name, &Word::unknown(Count::One));
        analysis.arrays.extend(is_array.then(|| name.into()));
    }
    Ok(())
}

/// Records an argument of `export` or a similar builtin that is not written as a plain assignment.
fn declare(word: &Word, is_array: bool, analysis: &mut Analysis) -> Result<(), Doubt> {
    match (word.as_assignment(), word.literal()) {
        (Some((name, value)), _) if !name.contains('[') && !word.is_split() => {
            analysis.assign(name.trim_end_matches('+'), &value);
            analysis.note_declared(name.trim_end_matches('+'), &value, is_array);
        }
        (None, Some(name)) if !name.contains('[') => analysis.arrays.extend(is_array.then(|| name.into())),
        _ => return Err(EVALUATES_TEXT),
    }
    Ok(())
}
