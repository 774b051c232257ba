//! Copies one database into another.

use anyhow::Context;
use futures::TryStreamExt;
use sqlx::{Row, any::AnyRow, query};

use super::{Store, query::Sql};

/// The tables to copy. Each comes after the tables that it refers to.
pub(super) const TABLES: [&str; 21] = [
    "sessions",
    "approved_credentials",
    "grants",
    "links",
    "tombstones",
    "staged_files",
    "workspaces",
    "workspace_entries",
    "tool_calls",
    "call_files",
    "background_jobs",
    "denials",
    "outbox",
    "artifacts",
    "images",
    "tokens",
    "sign_ins",
    "agents",
    "acceptances",
    "settings",
    "audit",
];
const BATCH: usize = 100;

impl Store {
    pub async fn is_used(&self) -> sqlx::Result<bool> {
        let any = query("SELECT 1 FROM audit UNION ALL SELECT 1 FROM nodes LIMIT 1");
        Ok(any.fetch_optional(&self.readers).await?.is_some())
    }

    /// Copies every table into an unused database, in one transaction, and assigns the sessions and calls to `target`'s
    /// node. Returns the row count of each table.
    pub async fn copy_into(&self, target: &Store) -> anyhow::Result<Vec<(&'static str, usize)>> {
        let mut tx = target.writer.begin().await?;
        // The transaction is idle whenever the source is being read, so it must not time out.
        query("SET LOCAL idle_in_transaction_session_timeout = 0").execute(&mut *tx).await?;
        let mut counts = Vec::new();
        for table in TABLES {
            let mut batches = Sql::new("SELECT * FROM ").text(table).build().fetch(&self.readers).try_chunks(BATCH);
            let mut count = 0;
            while let Some(rows) = batches.try_next().await? {
                insert(table, &rows)?.build().execute(&mut *tx).await.with_context(|| format!("copy {table}"))?;
                count += rows.len();
            }
            counts.push((table, count));
        }
        for claim in ["UPDATE sessions SET node = $1", "UPDATE tool_calls SET node = $1"] {
            query(claim).bind(&target.node).execute(&mut *tx).await?;
        }
        tx.commit().await?;
        Ok(counts)
    }
}

fn insert(table: &'static str, rows: &[AnyRow]) -> sqlx::Result<Sql> {
    let mut sql = Sql::new("INSERT INTO ").text(table);
    for (at, row) in rows.iter().enumerate() {
        for column in 0..row.len() {
            let before = match (at, column) {
                (0, 0) => " VALUES (",
                (_, 0) => "), (",
                _ => ", ",
            };
            sql = match row.try_get::<Option<i64>, _>(column) {
                Ok(None) => sql.text(before).text("NULL"),
                Ok(Some(number)) => sql.bind(before, number),
                Err(_) => sql.bind(before, row.try_get::<String, _>(column)?),
            };
        }
    }
    Ok(sql.text(")"))
}
