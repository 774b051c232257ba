//! The files that have been staged in each session.

use std::collections::BTreeMap;

use sqlx::{Row, query};

use super::{
    Store,
    query::{Sql, text},
};
use crate::model::*;

/// Rows in one statement. Binding `$n` in SQLite takes time by the square of their number.
const BATCH: usize = 40;
const LONGEST_KEY: usize = 1024;

impl Store {
    pub async fn staged_files(&self, session: &Id) -> Result<BTreeMap<String, StagedFile>> {
        let select = query(
            "SELECT COALESCE(long_path, path), digest, staged_at, flagged FROM staged_files WHERE session_id = $1",
        );
        let rows = select.bind(&**session).fetch_all(&self.readers).await?;
        let staged = |row: &sqlx::any::AnyRow| {
            let digest = row.try_get::<Option<String>, _>(1)?.map(|digest| digest.parse()).transpose()?;
            let (staged_at, has_credential) = (Timestamp(row.try_get(2)?), row.try_get::<i64, _>(3)? != 0);
            Ok((row.try_get(0)?, StagedFile { digest, has_credential, staged_at }))
        };
        rows.iter().map(staged).collect()
    }

    pub async fn save_staged_files(
        &self,
        session: &Id,
        gone: &[String],
        files: &BTreeMap<String, StagedFile>,
    ) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for batch in gone.chunks(BATCH) {
            let delete = Sql::new("DELETE FROM staged_files").bind(" WHERE session_id = ", &**session);
            delete
                .one_of(" AND path", &batch.iter().map(|path| key_for(path)).collect::<Vec<_>>())
                .build()
                .execute(&mut *tx)
                .await?;
        }
        for batch in files.iter().collect::<Vec<_>>().chunks(BATCH) {
            let mut sql = Sql::new("INSERT INTO staged_files VALUES ");
            for (row, (path, file)) in batch.iter().enumerate() {
                sql = sql.bind(if row == 0 { "(" } else { "), (" }, &**session).bind(", ", key_for(path));
                sql = sql.bind(", ", text(&file.digest)).bind(", ", file.staged_at.0);
                sql = sql
                    .bind(", ", i64::from(file.has_credential))
                    .bind(", ", (path.len() > LONGEST_KEY).then_some(path.as_str()));
            }
            let replace = ") ON CONFLICT (session_id, path) \
                           DO UPDATE SET digest = excluded.digest, staged_at = excluded.staged_at, flagged = excluded.flagged";
            sql.text(replace).build().execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }
}

fn key_for(path: &str) -> String {
    if path.len() > LONGEST_KEY { Digest::of(path.as_bytes()).to_string() } else { path.into() }
}
