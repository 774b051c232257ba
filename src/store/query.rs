//! Builds SQL whose shape varies. Only literal text goes into it; every value is bound.

use sqlx::{
    Any, Arguments, AssertSqlSafe, Encode, Row, Type,
    any::{AnyArguments, AnyRow},
    query::Query,
};

use super::format::{Stored, decode};
use crate::model::{Page, Result};

pub struct Sql {
    text: String,
    values: AnyArguments,
}

impl Sql {
    pub fn new(text: &'static str) -> Self {
        Self { text: text.into(), values: AnyArguments::default() }
    }

    pub fn text(mut self, text: &'static str) -> Self {
        self.text.push_str(text);
        self
    }

    /// Appends `text` and then a placeholder for `value`.
    pub fn bind<'q>(mut self, text: &'static str, value: impl Encode<'q, Any> + Type<Any>) -> Self {
        self.values.add(value).expect("strings and integers always encode");
        self.text.push_str(&format!("{text}${}", self.values.len()));
        self
    }

    /// Like `bind`, but appends nothing if `value` is `None`.
    pub fn filter<'q>(self, text: &'static str, value: Option<impl Encode<'q, Any> + Type<Any>>) -> Self {
        match value {
            Some(value) => self.bind(text, value),
            None => self,
        }
    }

    /// Appends `text` and a list of placeholders, unless there are no values.
    pub fn one_of(self, text: &'static str, values: &[impl std::ops::Deref<Target = str>]) -> Self {
        let Some((first, rest)) = values.split_first() else { return self };
        rest.iter().fold(self.text(text).bind(" IN (", &**first), |sql, value| sql.bind(", ", &**value)).text(")")
    }

    /// Appends a test of whether `column` holds `part` anywhere, unless that is `None`.
    pub fn containing(self, column: &'static str, part: Option<&str>, operator: &'static str) -> Self {
        let Some(part) = part else { return self };
        let literal = part.replace('!', "!!").replace('%', "!%").replace('_', "!_").replace('\0', "\\0");
        self.text(column).bind(operator, format!("%{literal}%")).text(" ESCAPE '!'")
    }

    /// Newest first, with one row more than the page holds, to tell whether another follows.
    pub fn page(self, page: &Page) -> Self {
        self.filter(" AND id < ", text(&page.before)).bind(" ORDER BY id DESC LIMIT ", page.size as i64 + 1)
    }

    pub fn page_from_oldest(self, page: &Page) -> Self {
        self.filter(" AND id > ", text(&page.before)).bind(" ORDER BY id LIMIT ", page.size as i64 + 1)
    }

    pub fn build(self) -> Query<'static, Any, AnyArguments> {
        sqlx::query_with(AssertSqlSafe(self.text), self.values)
    }
}

pub fn text(value: &Option<impl ToString>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

/// The record in a row's first column.
pub fn record<T: Stored>(row: AnyRow) -> Result<T> {
    decode(row.try_get(0)?)
}

pub fn records<T: Stored>(rows: Vec<AnyRow>) -> Result<Vec<T>> {
    rows.into_iter().map(record).collect()
}
