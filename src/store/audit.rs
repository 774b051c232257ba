//! The audit log.

use futures::{Stream, StreamExt, TryStreamExt};
use sqlx::{
    Any, AnyConnection, Row,
    any::{AnyArguments, AnyRow},
    query,
    query::Query,
};

use super::{Store, claims::lock, format::encode, query::Sql};
use crate::{model::*, policy::masking::mask};

const COLUMNS: &str = "SELECT sequence, at, org, principal, action, subject, details, previous, hash FROM audit";
/// The size limit of the entries' details on one page.
const PAGE_BYTES: usize = 1 << 20;

impl Store {
    /// Appends an audit entry on its own, for a change that is not stored in the database.
    pub async fn audit(&self, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        append(&mut tx, change).await?;
        self.commit(tx).await
    }

    /// Runs a statement and appends its audit entry, in one transaction. If no row changes, no entry is written.
    pub(super) async fn audited(
        &self,
        statement: Query<'_, Any, AnyArguments>,
        change: Change,
        signal: Option<Signal>,
    ) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        if statement.execute(&mut *tx).await?.rows_affected() > 0 {
            append(&mut tx, change).await?;
            if let Some(signal) = signal {
                self.signal(&mut tx, signal).await?;
            }
        }
        self.commit(tx).await
    }

    /// One page of the audit log. The flag says whether another page follows.
    pub async fn list_audit(
        &self,
        filter: &AuditFilter,
        oldest_first: bool,
        beyond: Option<i64>,
        size: usize,
    ) -> Result<(Vec<AuditEntry>, bool)> {
        let (bound, order) = match oldest_first {
            true => (" AND sequence > ", " ORDER BY sequence LIMIT "),
            false => (" AND sequence < ", " ORDER BY sequence DESC LIMIT "),
        };
        let mut sql = Sql::new(COLUMNS).text(" WHERE TRUE");
        if let Some(org) = &filter.org {
            let or_setting = " OR org = '' AND action = 'config.changed' AND subject LIKE ";
            sql = sql.bind(" AND (org = ", &**org);
            sql = filter.host_keys.iter().fold(sql, |sql, key| sql.bind(or_setting, format!("{key}%"))).text(")");
        }
        let parts =
            [(" AND action", &filter.action), (" AND principal", &filter.principal), (" AND subject", &filter.subject)];
        let like = if self.shared.is_some() { " ILIKE " } else { " LIKE " };
        let sql = parts.into_iter().fold(sql, |sql, (column, part)| sql.containing(column, part.as_deref(), like));
        let mut rows = sql.filter(bound, beyond).bind(order, size as i64 + 1).build().fetch(&self.readers);
        let mut entries = Vec::new();
        let mut bytes = 0;
        while let Some(row) = rows.try_next().await? {
            bytes += row.try_get::<&str, _>(6)?.len();
            if entries.len() == size || (bytes > PAGE_BYTES && !entries.is_empty()) {
                return Ok((entries, true));
            }
            entries.push(entry(&row)?);
        }
        Ok((entries, false))
    }

    /// Every entry in order, as of one moment.
    pub fn whole_audit(&self) -> impl Stream<Item = Result<AuditEntry>> {
        Sql::new(COLUMNS).text(" ORDER BY sequence").build().fetch(&self.readers).map(|row| entry(&row?))
    }

    /// If the oldest entry predates `overdue`, removes the entries that predate `due`, and records that in a new entry.
    pub async fn prune_audit(&self, overdue: Timestamp, due: Timestamp) -> Result<()> {
        let oldest = sqlx::query_scalar("SELECT at FROM audit ORDER BY sequence LIMIT 1");
        if oldest.fetch_optional(&self.readers).await?.is_none_or(|at: i64| at >= overdue.0) {
            return Ok(());
        }
        let mut tx = self.writer.begin().await?;
        lock(&mut tx, "audit").await?;
        let last = Sql::new(COLUMNS).bind(" WHERE at < ", due.0).text(" ORDER BY sequence DESC LIMIT 1");
        // Another node may have pruned them already.
        let Some(last) = last.build().fetch_optional(&mut *tx).await? else { return Ok(()) };
        let last = entry(&last)?;
        append(&mut tx, Change::new(None, DAEMON, AUDIT_PRUNED, last.head())).await?;
        query("DELETE FROM audit WHERE sequence <= $1").bind(last.sequence).execute(&mut *tx).await?;
        self.commit(tx).await
    }
}

pub(super) async fn append(connection: &mut AnyConnection, mut change: Change) -> Result<()> {
    // PostgreSQL's text holds no NUL, which a conversation's id may.
    change.subject = mask(&change.subject).replace('\0', "\\0");
    change.details = change.details.iter().map(|(key, value)| (mask(key).into(), mask(value).into())).collect();
    lock(connection, "audit").await?;
    let head = sqlx::query_as("SELECT sequence, hash FROM audit ORDER BY sequence DESC LIMIT 1");
    let AuditEntry { sequence, at, change, previous, hash } =
        AuditEntry::after(head.fetch_optional(&mut *connection).await?.unwrap_or_default(), change);
    let insert = query("INSERT INTO audit VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)").bind(sequence).bind(at.0);
    let texts = [change.org, change.principal, change.action, change.subject, encode(&change.details), previous, hash];
    texts.into_iter().fold(insert, Query::bind).execute(connection).await?;
    Ok(())
}

fn entry(row: &AnyRow) -> Result<AuditEntry> {
    let sequence = row.try_get(0)?;
    let details = serde_json::from_str(row.try_get(6)?)
        .map_err(|_| Reason::AuditBroken.because(format_args!("entry {sequence} has been edited")))?;
    let org = row.try_get(2)?;
    let principal = row.try_get(3)?;
    let action = row.try_get(4)?;
    let subject = row.try_get(5)?;
    let change = Change { org, principal, action, subject, details };
    Ok(AuditEntry {
        sequence,
        at: Timestamp(row.try_get(1)?),
        change,
        previous: row.try_get(7)?,
        hash: row.try_get(8)?,
    })
}
