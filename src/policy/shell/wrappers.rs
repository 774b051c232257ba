//! Programs that run another one, which their arguments name: `env`, `xargs`, `find -exec`, `sh -c` and their like.

use super::{
    analysis::Analysis,
    script::{Dialect, Doubt, Invocation, TOO_COMPLEX},
    word::{Count, Word},
};

const UNKNOWN_OPTION: Doubt = "a program that runs another has an argument that cannot be told";
/// The length limit, in bytes, of the placeholder of `xargs -I`, which is searched for in each word.
const MAX_PLACEHOLDER: usize = 64;
const FROM_INPUT: Doubt = "a shell reads its commands from its input";

/// A program whose arguments are options, then `operands` words of its own, then a command.
struct Wrapper {
    name: &'static str,
    /// Its options that take no value, and those that take one. Any other may change what it runs.
    flags: &'static str,
    options: &'static str,
    operands: usize,
}

const fn wrapper(name: &'static str, flags: &'static str, options: &'static str, operands: usize) -> Wrapper {
    Wrapper { name, flags, options, operands }
}

const WRAPPERS: [Wrapper; 19] = [
    wrapper("builtin", "", "", 0),
    wrapper("busybox", "", "", 0),
    wrapper("chroot", "", "", 1),
    wrapper("chrt", "-b -f -i -o -r", "", 1),
    wrapper("command", "-p", "", 0),
    wrapper("doas", "-n", "-u", 0),
    wrapper("env", "- -0 -i -v --ignore-environment --null", "-C -u --chdir --unset", 0),
    wrapper("exec", "-c -l", "", 0),
    wrapper("flock", "-n -o -s -u -x", "-E -w", 1),
    wrapper("ionice", "-t", "-c -n --class --classdata", 0),
    wrapper("nice", "", "-n --adjustment", 0),
    wrapper("nohup", "", "", 0),
    wrapper("setsid", "-c -f -w --ctty --fork --wait", "", 0),
    wrapper("stdbuf", "", "-e -i -o --error --input --output", 0),
    wrapper("sudo", "-E -H -S -n", "-g -u --group --user", 0),
    wrapper("taskset", "-a -c", "", 1),
    wrapper("time", "-a -p -q -v --portability --verbose", "-f -o --format --output", 0),
    wrapper("timeout", "-v --foreground --preserve-status --verbose", "-k -s --kill-after --signal", 1),
    wrapper(
        "xargs",
        "-0 -r -t -x --no-run-if-empty --null --verbose",
        "-E -I -L -P -a -d -n -s --arg-file --delimiter --max-args --max-procs",
        0,
    ),
];
/// Programs that also run a command, in ways that this parser does not follow.
const OTHER_RUNNERS: &str = "bwrap capsh choom csh fakeroot fish ksh ld.so linux32 linux64 ltrace mksh newgrp nsenter \
    parallel prlimit rbash runuser script setarch setpriv sg ssh-agent strace su tcsh unshare valgrind watch zsh";
const FIND_ACTIONS: [&str; 4] = ["-exec", "-execdir", "-ok", "-okdir"];

pub fn is_wrapper_or_shell(name: &str) -> bool {
    dialect_of(name).is_some() || is_other_runner(name) || WRAPPERS.iter().any(|it| it.name == name)
}

fn is_other_runner(name: &str) -> bool {
    name.starts_with("ld-linux") || OTHER_RUNNERS.split(' ').any(|runner| runner == name)
}

fn dialect_of(name: &str) -> Option<Dialect> {
    match name {
        "bash" => Some(Dialect::Bash),
        "ash" | "dash" | "sh" => Some(Dialect::Posix),
        _ => None,
    }
}

/// Analyses what the program `name` would run, if it is a wrapper or a shell. Other programs raise no doubt.
pub fn examine(
    name: &str,
    invocation: &Invocation,
    shell: Option<Dialect>,
    analysis: &mut Analysis,
) -> Result<(), Doubt> {
    let arguments = &invocation.words[1..];
    if let Some(dialect) = dialect_of(name) {
        return examine_shell(arguments, dialect, analysis);
    }
    match (name, WRAPPERS.iter().find(|wrapper| wrapper.name == name)) {
        ("find", _) => examine_find(arguments, analysis),
        ("tee", _) => {
            arguments.iter().for_each(|path| analysis.note_written(path));
            Ok(())
        }
        // `command -v` only prints what a name stands for.
        ("command", _) if matches!(arguments.first().and_then(Word::literal), Some("-v" | "-V")) => Ok(()),
        (_, Some(wrapper)) => wrapper.examine(invocation, shell, analysis),
        _ if is_other_runner(name) => Err(UNKNOWN_OPTION),
        _ => Ok(()),
    }
}

impl Wrapper {
    fn examine(&self, invocation: &Invocation, shell: Option<Dialect>, analysis: &mut Analysis) -> Result<(), Doubt> {
        let mut rest = &invocation.words[1..];
        let mut placeholder = None;
        while let Some((word, after)) = rest.split_first().filter(|(word, _)| word.may_start_with("-")) {
            let text = word.literal().ok_or(UNKNOWN_OPTION)?;
            rest = after;
            match text {
                "--" => break,
                "--help" | "--version" => return Ok(()),
                _ => match self.read_option(text, &mut rest)? {
                    Some(("-I", value)) => {
                        let text = value.literal().filter(|text| text.len() <= MAX_PLACEHOLDER);
                        placeholder = Some(text.ok_or(UNKNOWN_OPTION)?.to_owned());
                    }
                    _ => continue,
                },
            }
        }
        // `env -- -` is `env -i`.
        if rest.iter().take(self.operands).any(|word| !word.is_single())
            || rest.first().is_some_and(|it| it.may_be("-"))
        {
            return Err(UNKNOWN_OPTION);
        }
        rest = rest.get(self.operands..).unwrap_or_default();
        while let ("env" | "sudo" | "time", [word, after @ ..]) = (self.name, rest)
            && let Some((name, value)) = word.as_assignment().filter(|_| !word.is_split())
        {
            analysis.assign(name, &value);
            rest = after;
        }
        // `env "$X/ls" rm` runs `rm` if the variable holds a `=`.
        if self.name == "env" && rest.first().is_some_and(|program| program.literal().is_none()) {
            return Err(UNKNOWN_OPTION);
        }

        if self.name == "chroot" && rest.is_empty() {
            return Err(FROM_INPUT);
        }

        let mut command = rest.to_vec();
        if self.name == "xargs" && !command.is_empty() {
            command.iter_mut().for_each(|word| fill_in(word, placeholder.as_deref()));
            // A later option may undo `-I`, and then its input is appended after all.
            command.push(Word::unknown(Count::Any));
        }
        if !command.is_empty() {
            let own = &invocation.words[..invocation.words.len() - rest.len()];
            let shell = shell.filter(|_| matches!(self.name, "builtin" | "command" | "time"));
            analysis.invoke(command, [&invocation.wrapped_in, own].concat(), shell);
        }
        Ok(())
    }

    /// Reads one word of options. If the last takes a value, returns both. The value may be the next word of `rest`.
    fn read_option(&self, text: &str, rest: &mut &[Word]) -> Result<Option<(&'static str, Word)>, Doubt> {
        let is_flag = |option: &str| self.flags.split(' ').any(|flag| flag == option);
        let is_number = self.name == "nice" && text[1..].parse::<i32>().is_ok();
        if is_flag(text) || is_number {
            return Ok(None);
        }
        let (option, attached) = match text.split_once('=').filter(|_| text.starts_with("--")) {
            Some((option, value)) => (option.to_owned(), Some(value)),
            None if text.starts_with("--") => (text.to_owned(), None),
            None => {
                let Some((at, letter)) = text.char_indices().skip(1).find(|(_, c)| !is_flag(&format!("-{c}"))) else {
                    return if text == "-" { Err(UNKNOWN_OPTION) } else { Ok(None) };
                };
                (format!("-{letter}"), Some(&text[at + letter.len_utf8()..]).filter(|value| !value.is_empty()))
            }
        };
        let option = self.options.split(' ').find(|known| *known == option).ok_or(UNKNOWN_OPTION)?;
        let value = match attached {
            Some(value) => Word::of(value),
            None => rest.split_off_first().filter(|word| word.is_single()).ok_or(UNKNOWN_OPTION)?.clone(),
        };
        Ok(Some((option, value)))
    }
}

/// Marks a word as unknown from the first `placeholder` on, since the wrapper replaces that at run time.
fn fill_in(word: &mut Word, placeholder: Option<&str>) {
    let Some(placeholder) = placeholder else { return };
    match word.literal().map(|text| text.find(placeholder)) {
        Some(None) => {}
        Some(Some(at)) => *word = Word { start: word.start[..at].into(), ..Word::unknown(Count::One) },
        None => *word = Word::unknown(word.count),
    }
}

fn examine_find(arguments: &[Word], analysis: &mut Analysis) -> Result<(), Doubt> {
    let may_end_action = |word: &Word| word.may_be(";") || word.may_be("+");
    let last_end = arguments.iter().rposition(may_end_action);
    for (at, word) in arguments.iter().enumerate().filter(|(_, word)| FIND_ACTIONS.iter().any(|it| word.may_be(it))) {
        let rest = &arguments[at + 1..];
        if word.literal().is_none() {
            // An unknown word can be an action only if a command and its terminator follow, in this word or later ones.
            let has_room = !word.is_single() || last_end > Some(at + 1);
            let is_before_test =
                word.is_single() && rest.first().and_then(Word::literal).is_some_and(|it| it.starts_with('-'));
            if has_room && !is_before_test {
                return Err(UNKNOWN_OPTION);
            }
            continue;
        }
        let length = rest.iter().position(|word| word.literal() == Some(";")).unwrap_or(rest.len());
        let mut command = rest[..length].to_vec();
        if let Some(at) =
            command.windows(2).position(|it| (it[0].literal(), it[1].literal()) == (Some("{}"), Some("+")))
        {
            command.splice(at.., [Word::unknown(Count::Any)]);
        }
        command.iter_mut().for_each(|word| fill_in(word, Some("{}")));
        analysis.invoke(command, Vec::new(), None);
        if analysis.is_exhausted() {
            return Err(TOO_COMPLEX);
        }
    }
    Ok(())
}

fn examine_shell(arguments: &[Word], dialect: Dialect, analysis: &mut Analysis) -> Result<(), Doubt> {
    let mut rest = arguments;
    let mut has_line = false;
    // No option has a slash in it.
    let is_option = |word: &Word| word.may_be_option() && (word.literal().is_some() || word.file_name().is_none());
    while let Some((word, after)) = rest.split_first().filter(|(word, _)| is_option(word)) {
        rest = after;
        match word.literal().ok_or(UNKNOWN_OPTION)? {
            "--" | "-" => break,
            "--help" | "--version" => return Ok(()),
            "--login" | "--noprofile" | "--norc" | "--posix" => {}
            letters => {
                for letter in letters.chars().skip(1) {
                    match letter {
                        'c' => has_line = true,
                        'E' | 'a' | 'e' | 'f' | 'l' | 'n' | 'u' | 'v' | 'x' => {}
                        'o' => match rest.split_off_first().and_then(Word::literal) {
                            Some("errexit" | "noglob" | "nounset" | "pipefail" | "xtrace") => {}
                            _ => return Err(UNKNOWN_OPTION),
                        },
                        's' => return Err(FROM_INPUT),
                        _ => return Err(UNKNOWN_OPTION),
                    }
                }
            }
        }
    }
    let operand = rest.first().ok_or(FROM_INPUT)?;
    if !has_line {
        return run_script(operand, analysis);
    }
    analysis.read_line(operand.literal().ok_or("a shell is given a line that is not literal")?, dialect);
    Ok(())
}

/// Records a script that is run. A path such as `/dev/stdin`, which names a descriptor, is a doubt instead.
pub fn run_script(path: &Word, analysis: &mut Analysis) -> Result<(), Doubt> {
    let name = path.file_name().ok_or(FROM_INPUT)?;
    let is_of_process = matches!(name, "cmdline" | "environ" | "stderr" | "stdin" | "stdout" | "tty");
    if is_of_process || name.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(FROM_INPUT);
    }
    analysis.executed.insert(name.into());
    Ok(())
}
