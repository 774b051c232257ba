//! What the network refused, by destination.

use std::ops::Range;

use sqlx::{AnyConnection, FromRow, query};

use super::{
    Store,
    query::{Sql, text},
};
use crate::model::*;

impl Store {
    /// The denials since `since`, summed by destination and reason, most frequent first.
    pub async fn denied_hosts(
        &self,
        org: &Option<Name>,
        since: Timestamp,
        part_of_host: Option<&str>,
        rows: Range<usize>,
    ) -> Result<Vec<DeniedHost>> {
        let columns =
            "SELECT host, port, reason, CAST(SUM(attempts) AS BIGINT), COUNT(*), MAX(call_id), MAX(at) FROM denials";
        let sql = Sql::new(columns).bind(" WHERE at >= ", since.0).filter(" AND org = ", text(org));
        let sql = sql.containing(" AND host", part_of_host, " LIKE ");
        let sql = sql.bind(" GROUP BY host, port, reason ORDER BY 4 DESC, 1, 2, 3 LIMIT ", rows.len() as i64);
        let sql = sql.bind(" OFFSET ", i64::try_from(rows.start).unwrap_or(i64::MAX));
        let summed = |row| {
            let (host, port, reason, attempts, calls, last_call, at) = FromRow::from_row(row)?;
            Ok(DeniedHost { host, port, reason, attempts, calls, last_call, last_at: Timestamp(at) })
        };
        sql.build().fetch_all(&self.readers).await?.iter().map(summed).collect()
    }
}

pub(super) async fn replace(connection: &mut AnyConnection, call: &ToolCall) -> Result<()> {
    query("DELETE FROM denials WHERE call_id = $1").bind(&*call.id).execute(&mut *connection).await?;
    for denial in call.result.iter().flat_map(|result| &result.denials) {
        insert(connection, call, denial).await?;
    }
    Ok(())
}

pub(super) async fn insert(connection: &mut AnyConnection, call: &ToolCall, denial: &Denial) -> Result<()> {
    query("INSERT INTO denials VALUES ($1, $2, $3, $4, $5, $6, $7)")
        .bind(&*call.id)
        // PostgreSQL's text holds no NUL.
        .bind(denial.host.replace('\0', "\\0"))
        .bind(i64::from(denial.port))
        .bind(denial.reason.to_string())
        .bind(i64::from(denial.count))
        .bind(&*call.key.org)
        .bind(Timestamp::now().0)
        .execute(connection)
        .await?;
    Ok(())
}
