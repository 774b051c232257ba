//! The words and variables that mean something to the shell itself.

use super::word::is_name;

/// The programs whose output is taken for a number.
pub const COUNTERS: [&str; 5] = ["date", "id", "nproc", "seq", "wc"];
const RESERVED_WORDS: [&str; 21] = [
    "!", "[[", "]]", "{", "}", "case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function", "if",
    "in", "select", "then", "until", "while",
];

pub fn is_reserved_word(word: &str) -> bool {
    RESERVED_WORDS.contains(&word)
}

/// Whether the shell itself may put text in a variable. A number is a positional argument.
pub fn is_text_of_the_shell(name: &str) -> bool {
    let known = ["_", "COPROC", "DIRSTACK", "FUNCNAME", "MAPFILE", "OLDPWD", "OPTARG", "PWD", "REPLY"];
    !is_name(name) || name.starts_with("BASH") || known.contains(&name)
}

pub fn is_number_of_the_shell(name: &str) -> bool {
    ["EPOCHSECONDS", "EUID", "LINENO", "PIPESTATUS", "PPID", "RANDOM", "SECONDS", "SRANDOM", "UID"].contains(&name)
}

/// Whether the shell expands this variable's value, reads it as arithmetic, or finds commands in it.
pub fn is_run_by_the_shell(name: &str) -> bool {
    let known = ["DIRSTACK", "HISTCMD", "MAPFILE", "OPTIND", "PROMPT_COMMAND", "PS4", "SHELLOPTS"];
    name.starts_with("BASH") || known.contains(&name) || is_number_of_the_shell(name)
}
