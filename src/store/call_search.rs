//! Lists tool calls by a filter.
//!
//! Each query walks one index in the order of its page, and tests the other conditions on the rows that it meets. The
//! narrowest kind of condition leads. The others compare `column || ''`, which keeps the planner off their indexes: it
//! knows nothing of how common a value is, and could walk a whole organization to find one user.

use futures::TryStreamExt;
use sqlx::{Row, query, query_scalar};

use super::{
    Store,
    query::{Sql, record, text},
};
use crate::model::*;

/// The size limit of one page of stored records. With one more of any size, they fit in a gRPC message.
const PAGE_BYTES: usize = 1 << 20;
/// An index of trigrams finds nothing shorter.
const SHORTEST_TEXT: usize = 3;
const LONGEST_TEXT: usize = 200;
/// How many calls SQLite's index of commands takes in at once, and how many it may lack when a search begins.
const TEXT_BATCH: i64 = 200;
const MOST_UNINDEXED: i64 = 5000;

/// Calls, and whether more follow.
type Found = (Vec<ToolCall>, bool);

#[derive(Clone, Copy, PartialEq)]
enum Lead {
    Ids,
    Text,
    Host,
    Unfinished,
    Status,
    Column(&'static str),
    Nothing,
}

impl Store {
    /// One page of calls, without their files. The flag says whether another page follows.
    pub async fn list_calls(&self, filter: &CallFilter, page: &Page) -> Result<Found> {
        if let Some(text) = &filter.text {
            self.prepare_search(text).await?;
        }
        let asked: Vec<_> = filter.statuses.iter().flat_map(|status| status.parts()).collect();
        let statuses: Vec<_> = Status::all().filter(|status| asked.contains(status)).collect();
        let lead = Lead::of(filter);
        if lead != Lead::Status {
            return self.fetch_page(self.select(filter, lead, &statuses, page), page).await;
        }
        let mut parts = Vec::new();
        for status in statuses {
            parts.push(self.fetch_page(self.select(filter, lead, &[status], page), page).await?);
        }
        Ok(merge(parts, page.size))
    }

    /// Adds commands to SQLite's index of their text, for as long as a whole batch is waiting.
    pub async fn index_commands(&self) -> Result<()> {
        while self.unindexed_calls().await? >= TEXT_BATCH {
            self.index_batch().await?;
        }
        Ok(())
    }

    fn select(&self, filter: &CallFilter, lead: Lead, statuses: &[Status], page: &Page) -> Sql {
        let is_postgres = self.shared.is_some();
        let uses_text_table = lead == Lead::Text && !is_postgres;
        let mut sql = match &filter.denied_host {
            _ if uses_text_table => Sql::new("SELECT body FROM command_text CROSS JOIN tool_calls")
                .text(" WHERE tool_calls.rowid = command_text.rowid")
                .filter(" AND line MATCH ", filter.text.as_ref().map(|it| format!("\"{}\"", it.replace('"', "\"\"")))),
            // Of a call's denials of the host, only the first counts.
            Some(host) if lead == Lead::Host => {
                Sql::new("SELECT body FROM (SELECT call_id FROM denials AS own").bind(" WHERE host = ", &**host).text(
                    " AND NOT EXISTS (SELECT 1 FROM denials WHERE call_id = own.call_id AND host = own.host \
                     AND (port, reason) < (own.port, own.reason))) AS denied CROSS JOIN tool_calls WHERE id = call_id",
                )
            }
            _ => Sql::new("SELECT body FROM tool_calls WHERE TRUE"),
        };
        if let Some(host) = filter.denied_host.as_deref().filter(|_| lead != Lead::Host) {
            sql = sql.bind(" AND EXISTS (SELECT 1 FROM denials WHERE call_id = id AND host = ", host).text(")");
        }
        for (column, value) in columns(filter) {
            let is_equal = if lead == Lead::Column(column) { " = " } else { " || '' = " };
            sql = value.into_iter().fold(sql, |sql, value| sql.text(" AND ").text(column).bind(is_equal, value));
        }
        for (at, status) in statuses.iter().enumerate() {
            sql = self.add_status(sql.text(if at == 0 { " AND (" } else { " OR " }), *status, lead);
        }
        let sql = sql
            .text(if statuses.is_empty() { "" } else { ")" })
            // Spelled out, so that the partial index is used.
            .text(if lead == Lead::Unfinished || filter.is_unfinished { " AND state <> 'finished'" } else { "" })
            .filter(" AND state = ", text(&filter.state))
            .containing(" AND command_line(body)", filter.text.as_deref().filter(|_| is_postgres), " ILIKE ")
            .one_of(" AND id", &filter.ids)
            .one_of(" AND agent || ''", &filter.agents)
            .one_of(" AND function || ''", &filter.functions)
            .filter(" AND principal = ", text(&filter.principal))
            .filter(" AND created_at >= ", filter.since.map(|at| at.0))
            .filter(" AND created_at < ", filter.until.map(|at| at.0));
        let limit = page.size as i64 + 1;
        match lead {
            _ if uses_text_table => sql
                .filter(" AND command_text.rowid < (SELECT rowid FROM tool_calls WHERE id = ", text(&page.before))
                .text(if page.before.is_some() { ")" } else { "" })
                .bind(" ORDER BY command_text.rowid DESC LIMIT ", limit),
            Lead::Host => {
                sql.filter(" AND call_id < ", text(&page.before)).bind(" ORDER BY call_id DESC LIMIT ", limit)
            }
            _ if filter.oldest_first => sql.page_from_oldest(page),
            _ => sql.page(page),
        }
    }

    fn add_status(&self, sql: Sql, status: Status, lead: Lead) -> Sql {
        let outcome_is = if lead == Lead::Status { "outcome = " } else { "outcome || '' = " };
        let code_is_not_zero = match self.shared {
            Some(_) => "CAST(call_part(body, '{result,exit,code}') AS TEXT) <> '0'",
            None => "body ->> '$.result.exit.code' <> 0",
        };
        match status {
            Status::State(CallState::Finished) => sql.text("state = 'finished'"),
            Status::State(state) => sql.bind("state <> 'finished' AND state = ", state.to_string()),
            Status::Outcome(outcome) => sql.bind(outcome_is, outcome.to_string()),
            Status::ExitedZero => sql.text(outcome_is).text("'exited' AND NOT ").text(code_is_not_zero),
            Status::ExitedNonZero => sql.text("outcome || '' = 'exited' AND ").text(code_is_not_zero),
            // It has been replaced by its parts.
            Status::WentWrong => sql.text("FALSE"),
        }
    }

    async fn fetch_page(&self, sql: Sql, page: &Page) -> Result<Found> {
        let mut rows = sql.build().fetch(&self.readers);
        let mut calls = Vec::new();
        let mut bytes = 0;
        while let Some(row) = rows.try_next().await? {
            bytes += row.try_get::<&str, _>(0)?.len();
            if calls.len() == page.size || (bytes > PAGE_BYTES && !calls.is_empty()) {
                return Ok((calls, true));
            }
            calls.push(record(row)?);
        }
        Ok((calls, false))
    }

    /// Checks the text, and brings the index up to the latest call.
    async fn prepare_search(&self, text: &str) -> Result<()> {
        if !(SHORTEST_TEXT..=LONGEST_TEXT).contains(&text.chars().count()) || text.contains('\0') {
            return Err(Error::invalid(format_args!("search for {SHORTEST_TEXT} to {LONGEST_TEXT} characters")));
        }
        let waiting = self.unindexed_calls().await?;
        if waiting > MOST_UNINDEXED {
            return Err(Error::transient(format!("{waiting} calls are still being indexed; search again in a minute")));
        }
        for _ in (0..waiting).step_by(TEXT_BATCH as usize) {
            self.index_batch().await?;
        }
        Ok(())
    }

    /// At least as many as there are. PostgreSQL keeps its index up by itself.
    async fn unindexed_calls(&self) -> Result<i64> {
        let count = "SELECT COALESCE((SELECT MAX(rowid) FROM tool_calls), 0) \
            - COALESCE((SELECT rowid FROM command_text ORDER BY rowid DESC LIMIT 1), \
            (SELECT MIN(rowid) - 1 FROM tool_calls), 0)";
        Ok(if self.shared.is_some() { 0 } else { query_scalar(count).fetch_one(&self.readers).await? })
    }

    /// Every call gets a row, so the last row says how far the index has got.
    async fn index_batch(&self) -> Result<()> {
        let insert = query(
            "INSERT INTO command_text (rowid, line) SELECT rowid, CASE WHEN json_valid(body) THEN substr(COALESCE( \
             body ->> '$.request.run_command.program.shell', \
             (SELECT group_concat(value, ' ') FROM json_each(body, '$.request.run_command.program.argv'))), 1, 4096) END \
             FROM tool_calls WHERE rowid > COALESCE((SELECT rowid FROM command_text ORDER BY rowid DESC LIMIT 1), 0) \
             ORDER BY rowid LIMIT $1",
        );
        Ok(insert.bind(TEXT_BATCH).execute(&self.writer).await.map(drop)?)
    }
}

impl Lead {
    fn of(filter: &CallFilter) -> Self {
        let column = columns(filter).into_iter().find_map(|(column, value)| value.map(|_| column));
        match column {
            _ if !filter.ids.is_empty() => Self::Ids,
            _ if filter.text.is_some() => Self::Text,
            _ if filter.denied_host.is_some() => Self::Host,
            _ if filter.is_unfinished || filter.state.is_some_and(|state| state != CallState::Finished) => {
                Self::Unfinished
            }
            Some(column @ ("conversation" | "user_name")) => Self::Column(column),
            _ if !filter.statuses.is_empty() && !filter.statuses.contains(&Status::State(CallState::Finished)) => {
                Self::Status
            }
            _ => column.map_or(Self::Nothing, Self::Column),
        }
    }
}

/// The columns that have an index, narrowest first, with the value that each must have.
fn columns(filter: &CallFilter) -> [(&'static str, Option<String>); 6] {
    [
        ("conversation", filter.conversation.as_deref().map(hex::encode)),
        ("user_name", text(&filter.user)),
        ("outcome", text(&filter.outcome)),
        ("agent", text(&filter.agent)),
        ("function", text(&filter.function)),
        ("org", text(&filter.org)),
    ]
}

/// Makes one page of several, newest first. It ends no later than any part that has more.
fn merge(parts: Vec<Found>, size: usize) -> Found {
    let end = parts.iter().filter(|(_, more)| *more).filter_map(|(calls, _)| Some(calls.last()?.id.clone())).max();
    let mut calls: Vec<_> = parts.into_iter().flat_map(|(calls, _)| calls).collect();
    calls.retain(|call| Some(&call.id) >= end.as_ref());
    calls.sort_by(|one, other| other.id.cmp(&one.id));
    calls.dedup_by(|one, other| one.id == other.id);
    let more = end.is_some() || calls.len() > size;
    calls.truncate(size);
    (calls, more)
}
