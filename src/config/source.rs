//! Finds where in the file a setting stands.

use toml::de::DeTable;

/// The parts of a dotted key, unquoted.
pub type Key = Vec<String>;

pub fn key(parts: &[&str]) -> Key {
    parts.iter().map(ToString::to_string).collect()
}

/// The line of `key`, or of the deepest table on the way to it.
pub fn line_of(text: &str, key: &[String]) -> Option<usize> {
    let document = DeTable::parse(text).ok()?;
    let (mut table, mut position) = (Some(document.get_ref()), None);
    for part in key {
        let Some((name, value)) = table.and_then(|table| table.iter().find(|(name, _)| name.get_ref() == part)) else {
            break;
        };
        (table, position) = (value.get_ref().as_table(), Some(name.span().start));
    }
    Some(text.get(..position?)?.matches('\n').count() + 1)
}

pub fn complain(text: &str, key: &[String], problem: &str) -> anyhow::Error {
    let place = line_of(text, key).map(|line| format!("line {line}: ")).unwrap_or_default();
    anyhow::anyhow!("{place}{} {problem}", key.join("."))
}
