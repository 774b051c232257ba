//! The tables in previews: a workbook's sheets, and delimited text.

use std::{borrow::Cow, sync::LazyLock};

use csv_nose::Sniffer;
use regex::Regex;

use super::{
    listing::mark,
    text::{Show, Text},
};
use crate::model::*;

/// The library also knows rarer ones, which it would find in any column of dates or sentences.
const DELIMITERS: [(u8, &str); 4] = [(b',', "commas"), (b';', "semicolons"), (b'\t', "tabs"), (b'|', "bars")];

static DECIMAL_COMMA: LazyLock<Regex> = LazyLock::new(|| Regex::new("([0-9]),([0-9])").expect("it is valid"));

pub struct Table {
    /// A sheet's name, or how a text was split.
    pub title: String,
    pub is_hidden: bool,
    pub is_cut: bool,
    /// Its rows differ in length, so it may have been split wrongly.
    pub is_uneven: bool,
    pub rows: Vec<Vec<Text>>,
}

pub fn is_table(path: &str) -> bool {
    [".csv", ".tsv"].iter().any(|end| path.to_ascii_lowercase().ends_with(end))
}

impl Table {
    /// `None` means that no dialect fits.
    pub fn of_text(path: &str, text: &str, is_flagged: bool) -> Option<Self> {
        let mut sniffer = Sniffer::new();
        if path.to_ascii_lowercase().ends_with(".tsv") {
            sniffer.delimiter(b'\t');
        }
        let dialect = sniffer.sniff_bytes(with_decimal_points(text).as_bytes()).ok()?.dialect;
        let (delimiter, name) = DELIMITERS.into_iter().find(|(it, _)| *it == dialect.delimiter)?;
        let quote = dialect.quote.char();
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(delimiter).quoting(quote.is_some()).quote(quote.unwrap_or_default());
        let records = reader.has_headers(false).flexible(true).from_reader(text.as_bytes()).into_records();
        let rows: Vec<_> = records.flatten().take(MAX_ROWS + 1).collect();
        let cells = |row: &csv::StringRecord| row.iter().take(MAX_COLUMNS).map(|cell| mark(cell, is_flagged)).collect();
        Some(Self {
            title: format!("Split at {name}"),
            is_hidden: false,
            is_cut: rows.len() > MAX_ROWS || rows.iter().any(|row| row.len() > MAX_COLUMNS),
            is_uneven: rows.iter().any(|row| row.len() != rows[0].len()),
            rows: rows.iter().take(MAX_ROWS).map(cells).collect(),
        })
    }
}

impl From<Sheet> for Table {
    fn from(Sheet { name, is_hidden, rows, is_cut }: Sheet) -> Self {
        let rows = rows.iter().map(|row| row.iter().map(Show::in_lines).collect()).collect();
        Self { title: name, is_hidden, is_cut, is_uneven: false, rows }
    }
}

/// Beside semicolons, a comma between digits is part of a number. With no header to go by, the library would split there.
fn with_decimal_points(text: &str) -> Cow<'_, str> {
    let has_semicolons = text.lines().next().is_some_and(|line| line.contains(';'));
    if has_semicolons { DECIMAL_COMMA.replace_all(text, "$1.$2") } else { text.into() }
}
