//! Sessions, their staged files, and the tombstones of deleted conversations.

use std::collections::BTreeMap;

use sqlx::{Any, Executor, Row, query};

use super::{
    Store,
    query::{Sql, json, record, records, text},
};
use crate::model::*;

/// Rows in one statement.
const BATCH: usize = 200;

impl Store {
    pub async fn session(&self, key: &SessionKey) -> Result<Option<SessionRecord>> {
        let select = query("SELECT body FROM sessions WHERE org = $1 AND conversation = $2");
        let row = select.bind(&*key.org).bind(hex::encode(&*key.conversation)).fetch_optional(&self.readers).await?;
        row.map(record).transpose()
    }

    pub async fn is_deleted(&self, key: &SessionKey) -> Result<bool> {
        let select = query("SELECT 1 FROM tombstones WHERE digest = $1").bind(Digest::of_value(key).to_string());
        Ok(select.fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn save_session(&self, session: &SessionRecord) -> Result<()> {
        save(&self.writer, session).await
    }

    /// Saves a session whose files are gone.
    pub async fn reset_session(&self, session: &SessionRecord) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        save(&mut *tx, session).await?;
        query("DELETE FROM staged_files WHERE session_id = $1").bind(&*session.id).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// Replaces the session, if there is one, with a tombstone.
    pub async fn delete_conversation(&self, key: &SessionKey, purge: bool) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        query("INSERT INTO tombstones VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(Digest::of_value(key).to_string())
            .bind(Timestamp::now().0)
            .execute(&mut *tx)
            .await?;
        let records = purge.then_some("DELETE FROM tool_calls WHERE org = $1 AND conversation = $2");
        for statement in records.into_iter().chain(["DELETE FROM sessions WHERE org = $1 AND conversation = $2"]) {
            query(statement).bind(&*key.org).bind(hex::encode(&*key.conversation)).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Returns one more than the page holds, if another page follows.
    pub async fn list_sessions(&self, filter: &SessionFilter, page: &Page) -> Result<Vec<SessionRecord>> {
        let sql = Sql::new("SELECT body FROM sessions WHERE TRUE")
            .filter(" AND org = ", text(&filter.org))
            .filter(" AND user_name = ", text(&filter.user))
            .filter(" AND state = ", text(&filter.state));
        records(sql.page(page).build().fetch_all(&self.readers).await?)
    }

    pub async fn sessions_in_scope(&self, org: &Name, scope: &Name) -> Result<Vec<SessionRecord>> {
        let select = query("SELECT body FROM sessions WHERE org = $1 AND scope = $2 ORDER BY id");
        records(select.bind(&**org).bind(&**scope).fetch_all(&self.readers).await?)
    }

    /// The sessions whose records counted on the last daemon's processes.
    pub async fn sessions_to_recover(&self) -> Result<Vec<SessionRecord>> {
        let select = query("SELECT body FROM sessions WHERE state = 'live' OR storage = 'memory'");
        records(select.fetch_all(&self.readers).await?)
    }

    /// Some of the sessions whose files are due to go: unused since `unused_since`, or retired long enough.
    pub async fn sessions_to_erase(&self, unused_since: Timestamp) -> Result<Vec<SessionRecord>> {
        let select = query(
            "SELECT body FROM sessions WHERE storage IN ('disk', 'memory') AND last_used_at < $1 \
             UNION ALL SELECT body FROM sessions WHERE erase_at < $2 LIMIT 1000",
        );
        records(select.bind(unused_since.0).bind(Timestamp::now().0).fetch_all(&self.readers).await?)
    }

    /// Some of the sessions that have no files, and have had no use since then.
    pub async fn sessions_to_forget(&self, unused_since: Timestamp) -> Result<Vec<SessionRecord>> {
        let select = query("SELECT body FROM sessions WHERE storage IS NULL AND last_used_at < $1 LIMIT 1000");
        records(select.bind(unused_since.0).fetch_all(&self.readers).await?)
    }

    pub async fn forget_session(&self, id: &Id) -> Result<()> {
        query("DELETE FROM sessions WHERE id = $1").bind(&**id).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn session_ids(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar("SELECT id FROM sessions").fetch_all(&self.readers).await?)
    }

    pub async fn staged_files(&self, session: &Id) -> Result<BTreeMap<String, StagedFile>> {
        let select = query("SELECT path, digest, staged_at FROM staged_files WHERE session_id = $1");
        let rows = select.bind(&**session).fetch_all(&self.readers).await?;
        let staged = |row: &sqlx::any::AnyRow| {
            let digest = row.try_get::<Option<String>, _>(1)?.map(|digest| digest.parse()).transpose()?;
            Ok((row.try_get(0)?, StagedFile { digest, staged_at: Timestamp(row.try_get(2)?) }))
        };
        rows.iter().map(staged).collect()
    }

    pub async fn save_staged_files(&self, session: &Id, files: &BTreeMap<String, StagedFile>) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for batch in files.iter().collect::<Vec<_>>().chunks(BATCH) {
            let mut sql = Sql::new("INSERT INTO staged_files VALUES ");
            for (row, (path, file)) in batch.iter().enumerate() {
                sql = sql.bind(if row == 0 { "(" } else { "), (" }, &**session).bind(", ", path.as_str());
                sql = sql.bind(", ", text(&file.digest)).bind(", ", file.staged_at.0);
            }
            let replace = ") ON CONFLICT (session_id, path) \
                           DO UPDATE SET digest = excluded.digest, staged_at = excluded.staged_at";
            sql.text(replace).build().execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }
}

async fn save(database: impl Executor<'_, Database = Any>, session: &SessionRecord) -> Result<()> {
    query(
        "INSERT INTO sessions VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT (id) \
         DO UPDATE SET state = $6, storage = $7, last_used_at = $8, erase_at = $9, body = $10",
    )
    .bind(&*session.id)
    .bind(&*session.key.org)
    .bind(hex::encode(&*session.key.conversation))
    .bind(&*session.user)
    .bind(&*session.scope)
    .bind(session.state.to_string())
    .bind(text(&session.storage))
    .bind(session.last_used_at.0)
    .bind(session.erase_at.map(|at| at.0))
    .bind(json(session))
    .execute(database)
    .await?;
    Ok(())
}
