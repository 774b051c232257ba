//! Shows untrusted text so that it cannot pass for anything else.

use std::borrow::Cow;

use unicode_general_category::{GeneralCategory::*, get_general_category};

/// The last part of `path`, with no character that could disguise its extension.
pub fn download_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or_default().replace(is_hidden, "_")
}

/// The `Content-Disposition` of a download.
pub fn attachment_named(path: &str) -> String {
    let name = download_name(path);
    format!(
        "attachment; filename*=UTF-8''{}",
        percent_encoding::utf8_percent_encode(&name, percent_encoding::NON_ALPHANUMERIC)
    )
}

/// Whether a character is a control, is invisible, or reorders its neighbours.
pub fn is_hidden(c: char) -> bool {
    let by_category = matches!(
        get_general_category(c),
        Control | Format | LineSeparator | ParagraphSeparator | SpaceSeparator | PrivateUse | Unassigned
    );
    // Fillers and variation selectors count as letters and marks, yet draw nothing.
    let blank = matches!(c, '\u{34f}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}'
        | '\u{2800}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{ffa0}' | '\u{e0100}'..='\u{e01ef}');
    c != ' ' && (by_category || blank)
}

/// The text on one line, with each hidden character written as its escape.
pub fn escape(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match is_hidden(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

/// The text, cut to `max` bytes and an ellipsis if it is longer.
pub fn shorten(text: &str, max: usize) -> Cow<'_, str> {
    match text.len() > max {
        true => format!("{}…", &text[..text.floor_char_boundary(max)]).into(),
        false => text.into(),
    }
}

/// The length of `bytes` without any incomplete UTF-8 sequence at the end.
pub fn whole_length(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let has_only_begun = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if has_only_begun { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidden_characters_are_escaped_and_ordinary_ones_are_not() {
        for (given, want) in [
            ("naïve 日本語 'q' \\", "naïve 日本語 'q' \\"),
            ("a\x1b[2Kb\r\n", "a\\u{1b}[2Kb\\r\\n"),
            ("x\u{202e}y\u{200b}z\u{a0}\u{3164}", "x\\u{202e}y\\u{200b}z\\u{a0}\\u{3164}"),
        ] {
            assert_eq!(escape(given), want);
        }
    }
}
