//! Finds the line of a setting in the configuration file.

use std::collections::BTreeMap;

use toml::de::DeTable;

/// The line of `key`, or of the deepest table on the way to it.
pub fn line_of(text: &str, key: &[String]) -> Option<usize> {
    let document = DeTable::parse(text).ok()?;
    let mut table = Some(document.get_ref());
    let mut position = None;
    for part in key {
        let Some((name, value)) = table.and_then(|table| table.iter().find(|(name, _)| name.get_ref() == part)) else {
            break;
        };
        table = value.get_ref().as_table();
        position = Some(name.span().start);
    }
    Some(text.get(..position?)?.matches('\n').count() + 1)
}

pub fn complain(text: &str, key: &[String], problem: &str) -> anyhow::Error {
    let place = line_of(text, key).map(|line| format!("line {line}: ")).unwrap_or_default();
    anyhow::anyhow!("{place}{} {problem}", key.join("."))
}

pub fn flatten(text: &str) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    let mut tables = vec![(String::new(), text.parse::<toml::Table>().unwrap_or_default())];
    while let Some((prefix, table)) = tables.pop() {
        for (name, value) in table {
            let key = if name.contains('.') { format!("{prefix}{name:?}") } else { format!("{prefix}{name}") };
            match value {
                toml::Value::Table(inner) if !inner.is_empty() => tables.push((key + ".", inner)),
                value => drop(settings.insert(key, value.to_string())),
            }
        }
    }
    settings
}
