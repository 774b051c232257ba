//! The names under which other servers' tools are listed. Several clients refuse a whole list unless each name is 1 to
//! 64 letters, digits, `_` and `-`.

use crate::model::Digest;

const MAX_LENGTH: usize = 64;
const SEPARATOR: &str = "__";
const DIGITS: usize = 8;

/// `office.lookup` is `office__lookup`. A name that could not be read back from that ends in part of its digest.
pub fn listed(function: &str) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    let mut name = function.replacen('.', SEPARATOR, 1).replace(|c| !is_allowed(c), "_");
    if name.len() <= MAX_LENGTH && dotted(&name) == function {
        return name;
    }
    name.truncate(MAX_LENGTH - DIGITS - 1);
    format!("{name}_{:.DIGITS$}", Digest::of(function.as_bytes()).to_string())
}

/// The function that a name stands for, unless it [has a digest](may_have_digest).
pub fn dotted(name: &str) -> String {
    if name.contains('.') { name.into() } else { name.replacen(SEPARATOR, ".", 1) }
}

pub fn may_have_digest(name: &str) -> bool {
    name.rsplit_once('_').is_some_and(|(_, end)| end.len() == DIGITS && end.bytes().all(|it| it.is_ascii_hexdigit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_function_gets_a_name_of_its_own_that_clients_accept() {
        let long = format!("office.{}", "x".repeat(128));
        let functions = ["a.b_c", "a.b.c", "a.b/c", "a.b__c", "a__b.c", "a_.b", "a._b", &long, &long[..134]];
        let names: std::collections::BTreeSet<_> = functions.into_iter().map(listed).collect();
        assert_eq!(names.len(), functions.len());
        let accepted = regex::Regex::new("^[A-Za-z0-9_-]{1,64}$").unwrap();
        for (function, name) in functions.map(|function| (function, listed(function))) {
            assert!(accepted.is_match(&name) && (dotted(&name) == function || may_have_digest(&name)), "{name}");
        }
        assert_eq!(listed("office.lookup"), "office__lookup");
    }
}
