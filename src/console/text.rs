//! Untrusted text, made ready for a page. It is only ever a list of spans, which the template escapes.

use std::{fmt::Display, sync::LazyLock, time::Duration};

use askama::{Template, filters::HtmlSafe};
use regex::Regex;

use crate::model::{Name, Size, Timestamp, is_hidden};

static MASK: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\[masked [\w ]{1,40}\]").expect("a valid pattern"));

/// Pieces of text, each with a class or none.
#[derive(Default, Template)]
#[template(
    ext = "html",
    source = r#"{% for (class, text) in self.0 %}{% if class.is_empty() %}{{ text }}{% else %}<span class="{{ class }}">{{ text }}</span>{% endif %}{% endfor %}"#
)]
pub struct Text(pub Vec<(&'static str, String)>);

/// A time, which the page's script keeps up to date.
#[derive(Template)]
#[template(
    ext = "html",
    source = r#"<time datetime="{{ at }}" title="{{ at }}" data-as="{{ form }}">{{ text }}</time>"#
)]
pub struct Moment {
    at: Timestamp,
    form: &'static str,
    text: String,
}

impl HtmlSafe for Text {}

impl HtmlSafe for Moment {}

impl Text {
    /// Appends text that may have several lines, highlighting hidden characters and masked credentials.
    pub fn push(&mut self, class: &'static str, text: &str) {
        let mut from = 0;
        for mask in MASK.find_iter(text) {
            self.add(class, &text[from..mask.start()], "\n\t");
            self.add("credential", mask.as_str(), "");
            from = mask.end();
        }
        self.add(class, &text[from..], "\n\t");
    }

    fn add(&mut self, class: &'static str, text: &str, kept: &str) {
        for c in text.chars() {
            let hides = is_hidden(c) && !kept.contains(c);
            let class = if hides { "hidden-char" } else { class };
            if self.0.last().is_none_or(|(last, _)| *last != class) {
                self.0.push((class, String::new()));
            }
            if let Some((_, span)) = self.0.last_mut() {
                if hides { span.extend(c.escape_default()) } else { span.push(c) }
            }
        }
    }

    /// Its lines, without their line breaks.
    pub fn into_lines(self) -> Vec<Self> {
        let mut lines = vec![Self::default()];
        for (class, text) in self.0 {
            for (at, part) in text.split('\n').enumerate() {
                lines.extend((at > 0).then(Self::default));
                lines.last_mut().into_iter().for_each(|line| line.0.push((class, part.into())));
            }
        }
        lines.iter_mut().for_each(|line| line.0.retain(|(_, text)| !text.is_empty()));
        lines
    }

    pub fn hides_something(&self) -> bool {
        self.0.iter().any(|(class, _)| *class == "hidden-char")
    }
}

pub trait Show: Display {
    /// The text on one line, with line breaks and other hidden characters escaped.
    fn shown(&self) -> Text {
        let mut text = Text::default();
        text.add("", &self.to_string(), "");
        text
    }

    fn in_lines(&self) -> Text {
        let mut text = Text::default();
        text.push("", &self.to_string());
        text
    }

    /// `timed out` for `timed_out`.
    fn in_words(&self) -> String {
        self.to_string().replace('_', " ")
    }

    /// The first 12 digits of a digest.
    fn abridged(&self) -> String {
        self.to_string().trim_start_matches("sha256:").chars().take(12).collect()
    }
}

impl<T: Display + ?Sized> Show for T {}

pub trait When {
    fn ago(&self) -> Moment;
    fn left(&self) -> Moment;
}

impl When for Timestamp {
    fn ago(&self) -> Moment {
        Moment { at: *self, form: "ago", text: self.to_string() }
    }

    fn left(&self) -> Moment {
        Moment { at: *self, form: "left", text: format!("until {self}") }
    }
}

/// Formats a duration, truncated to milliseconds.
pub fn span(span: &Duration) -> String {
    humantime::format_duration(Duration::new(span.as_secs(), span.subsec_millis() * 1_000_000)).to_string()
}

/// Whom an agent works for, as in "for ada in acme". A name that nobody has chosen is left out.
pub fn on_behalf(user: &Name, org: &Name) -> Text {
    let named = [("for", user), ("in", org)].into_iter().filter(|(_, name)| **name != Name::default());
    named.map(|(word, name)| format!("{word} {name}")).collect::<Vec<_>>().join(" ").shown()
}

pub trait Amount {
    fn bytes(&self) -> Size;
}

impl Amount for u64 {
    fn bytes(&self) -> Size {
        Size(*self)
    }
}
