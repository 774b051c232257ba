//! Whether a program with its arguments is what a `deny` or `confirm` rule names.
//!
//! The program matches by its file name. The rule's subcommands, such as `push`, must be the first arguments apart from
//! options. Its other words, such as `--force` or a path, match anywhere.

use crate::policy::shell::Word;

/// git's options before a subcommand: those that take the next word as their value, and those that take none. Any other
/// option, and any of another program, may take one.
const GIT_OPTIONS: [&str; 6] = ["-C", "-c", "--config-env", "--git-dir", "--namespace", "--work-tree"];
const GIT_FLAGS: [&str; 7] =
    ["-P", "-p", "--bare", "--literal-pathspecs", "--no-optional-locks", "--no-pager", "--paginate"];

/// How closely a command matches a rule, from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    No,
    Maybe,
    Yes,
}

pub fn match_rule(rule: &[String], words: &[Word]) -> Match {
    let (Some((wanted, rest)), Some((program, arguments))) = (rule.split_first(), words.split_first()) else {
        return Match::No;
    };
    let name = wanted.rsplit('/').next().unwrap_or(wanted);
    // A subcommand may be a program of its own, as `git-push` is.
    let (rest, is_joined) = match program.file_name().and_then(|own| own.strip_prefix(name)) {
        Some("") => (rest, false),
        Some(more) if rest.first().is_some_and(|first| more.strip_prefix('-') == Some(first)) => (&rest[1..], true),
        _ => return Match::No,
    };
    let (subcommands, others) = rest.split_at(rest.iter().take_while(|word| is_subcommand(word)).count());
    let closeness = find_subcommands(subcommands, arguments, name == "git" && !is_joined);
    others.iter().map(|wanted| find_anywhere(wanted, arguments)).fold(closeness, Match::min)
}

fn find_subcommands(subcommands: &[String], arguments: &[Word], is_of_git: bool) -> Match {
    let occurrences = |wanted: &String| arguments.iter().filter(|word| word.may_be(wanted)).count();
    let mut rest = arguments;
    for (at, wanted) in subcommands.iter().enumerate() {
        match find_subcommand(wanted, &mut rest, is_of_git && at == 0) {
            Match::Yes => {}
            // What was taken for a subcommand may be an option's value, as in `aws --profile s3 s3 rm`.
            Match::No if occurrences(wanted) > 0 && subcommands[..at].iter().any(|it| occurrences(it) > 1) => {
                return Match::Maybe;
            }
            closeness => return closeness,
        }
    }
    Match::Yes
}

pub fn is_subcommand(word: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_:".contains(c);
    word.starts_with(|c: char| c.is_ascii_lowercase()) && word.chars().all(is_plain)
}

/// Looks past options and their values, and leaves `arguments` at what follows the subcommand.
fn find_subcommand(wanted: &str, arguments: &mut &[Word], is_of_git: bool) -> Match {
    // `closeness` is how sure it is that the subcommand is still to come. `may_be_value` is how sure it is that the
    // next word could be an option's value.
    let mut closeness = Match::Yes;
    let mut may_be_value = Match::No;
    while let Some((word, rest)) = arguments.split_first() {
        if word.literal() != Some(wanted) && (word.may_be(wanted) || word.is_split()) {
            return Match::Maybe;
        }
        *arguments = rest;
        match word.literal() {
            Some(text) if text == wanted => return closeness,
            Some(option) if is_of_git && GIT_OPTIONS.contains(&option) => match rest.first() {
                // A setting can make an alias for any subcommand.
                Some(value) if matches!(option, "-c" | "--config-env") && may_set_alias(value) => return Match::Maybe,
                Some(value) if value.is_single() => *arguments = &rest[1..],
                _ => (closeness, may_be_value) = (Match::Maybe, Match::Maybe),
            },
            _ if is_of_git && (word.may_start_with("--config-env") || word.may_be("-c")) => return Match::Maybe,
            Some(option) if word.may_be_option() => {
                let takes_none = option.contains('=') || (is_of_git && GIT_FLAGS.contains(&option));
                may_be_value = if takes_none { Match::No } else { Match::Yes };
            }
            None if word.may_be_option() => (closeness, may_be_value) = (Match::Maybe, Match::Maybe),
            // A pattern may match nothing, and so vanish.
            None if !word.is_single() => closeness = Match::Maybe,
            _ if may_be_value == Match::No => return Match::No,
            // An option may have several values.
            _ => (closeness, may_be_value) = (closeness.min(may_be_value), Match::Maybe),
        }
    }
    Match::No
}

fn may_set_alias(setting: &Word) -> bool {
    let section = setting.known_start().split_once('.').map(|(section, _)| section.to_lowercase());
    section.is_none_or(|section| matches!(&*section, "alias" | "help" | "include" | "includeif"))
}

fn find_anywhere(wanted: &str, arguments: &[Word]) -> Match {
    let is_long_option = wanted.starts_with("--");
    let has_value = |word: &Word| word.known_start().split_once('=').is_some_and(|(option, _)| option == wanted);
    if arguments.iter().any(|word| word.literal() == Some(wanted) || (is_long_option && has_value(word))) {
        return Match::Yes;
    }
    // `--forc` may stand for `--force`, and `-f -r` for `-rf`.
    let is_abbreviated = is_long_option && arguments.iter().any(|word| may_stand_for(word, wanted));
    let has_letter = |letter| arguments.iter().any(|word| word.may_have_short_option(letter));
    let is_regrouped =
        short_options(wanted).is_some_and(|letters| letters.len() <= 4 && letters.chars().all(has_letter));
    let in_home = wanted.replacen('~', "/", 1);
    let may_expand_to_it = arguments.iter().any(|word| word.may_be(wanted) || word.may_be(&in_home));
    if is_abbreviated || is_regrouped || may_expand_to_it { Match::Maybe } else { Match::No }
}

fn may_stand_for(word: &Word, long_option: &str) -> bool {
    let name = word.known_start().split('=').next().unwrap_or_default();
    (name.len() > 2 && long_option.starts_with(name)) || (word.literal().is_none() && word.may_start_with(long_option))
}

fn short_options(word: &str) -> Option<&str> {
    word.strip_prefix('-').filter(|letters| !letters.is_empty() && letters.chars().all(|c| c.is_ascii_alphabetic()))
}
