//! Sessions, their staged files, and the tombstones of deleted conversations.

use std::collections::BTreeMap;

use sqlx::{Any, Row, any::AnyArguments, query, query::Query};

use super::{
    Store, audit,
    query::{Sql, json, record, records, text},
};
use crate::model::*;

/// Rows in one statement.
const BATCH: usize = 200;

impl Store {
    pub async fn session(&self, key: &SessionKey) -> Result<Option<SessionRecord>> {
        let select = by_key("SELECT body FROM sessions WHERE org = $1 AND conversation = $2", key);
        select.fetch_optional(&self.readers).await?.map(record).transpose()
    }

    pub async fn is_deleted(&self, key: &SessionKey) -> Result<bool> {
        let select = query("SELECT 1 FROM tombstones WHERE digest = $1").bind(Digest::of_value(key).to_string());
        Ok(select.fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn save_session(&self, session: &SessionRecord, change: Option<Change>) -> Result<()> {
        match change {
            Some(change) => self.audited(save(session), change).await,
            None => Ok(save(session).execute(&self.writer).await.map(drop)?),
        }
    }

    /// Saves a session whose files are gone.
    pub async fn reset_session(&self, session: &SessionRecord, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        save(session).execute(&mut *tx).await?;
        query("DELETE FROM staged_files WHERE session_id = $1").bind(&*session.id).execute(&mut *tx).await?;
        audit::append(&mut tx, change).await?;
        Ok(tx.commit().await?)
    }

    /// Replaces the session, if there is one, with a tombstone.
    pub async fn delete_conversation(&self, key: &SessionKey, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        let bury = query("INSERT INTO tombstones VALUES ($1, $2) ON CONFLICT DO NOTHING");
        let bury = bury.bind(Digest::of_value(key).to_string()).bind(Timestamp::now().0);
        if bury.execute(&mut *tx).await?.rows_affected() > 0 {
            audit::append(&mut tx, change).await?;
        }
        by_key("DELETE FROM sessions WHERE org = $1 AND conversation = $2", key).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// Deletes a conversation's calls and artifacts, and returns the artifacts.
    pub async fn purge_conversation(&self, key: &SessionKey, change: Change) -> Result<Vec<Artifact>> {
        let mut tx = self.writer.begin().await?;
        by_key("DELETE FROM tool_calls WHERE org = $1 AND conversation = $2", key).execute(&mut *tx).await?;
        let artifacts = by_key("DELETE FROM artifacts WHERE org = $1 AND conversation = $2 RETURNING body", key);
        let artifacts = records(artifacts.fetch_all(&mut *tx).await?)?;
        audit::append(&mut tx, change).await?;
        tx.commit().await?;
        Ok(artifacts)
    }

    /// Returns one more than the page holds, if another page follows.
    pub async fn list_sessions(&self, filter: &SessionFilter, page: &Page) -> Result<Vec<SessionRecord>> {
        let sql = Sql::new("SELECT body FROM sessions WHERE TRUE")
            .filter(" AND org = ", text(&filter.org))
            .filter(" AND user_name = ", text(&filter.user))
            .one_of(" AND agent", &filter.agents)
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

    pub async fn forget_session(&self, id: &Id, change: Change) -> Result<()> {
        self.audited(query("DELETE FROM sessions WHERE id = $1").bind(&**id), change).await
    }

    pub async fn session_ids(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar("SELECT id FROM sessions").fetch_all(&self.readers).await?)
    }

    pub async fn staged_files(&self, session: &Id) -> Result<BTreeMap<String, StagedFile>> {
        let select = query("SELECT path, digest, staged_at, flagged FROM staged_files WHERE session_id = $1");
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
            delete.one_of(" AND path", batch).build().execute(&mut *tx).await?;
        }
        for batch in files.iter().collect::<Vec<_>>().chunks(BATCH) {
            let mut sql = Sql::new("INSERT INTO staged_files VALUES ");
            for (row, (path, file)) in batch.iter().enumerate() {
                sql = sql.bind(if row == 0 { "(" } else { "), (" }, &**session).bind(", ", path.as_str());
                sql = sql.bind(", ", text(&file.digest)).bind(", ", file.staged_at.0);
                sql = sql.bind(", ", i64::from(file.has_credential));
            }
            let replace = ") ON CONFLICT (session_id, path) \
                           DO UPDATE SET digest = excluded.digest, staged_at = excluded.staged_at, flagged = excluded.flagged";
            sql.text(replace).build().execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }
}

fn by_key<'q>(statement: &'static str, key: &SessionKey) -> Query<'q, Any, AnyArguments> {
    query(statement).bind(&*key.org).bind(hex::encode(&*key.conversation))
}

fn save<'q>(session: &SessionRecord) -> Query<'q, Any, AnyArguments> {
    query(
        "INSERT INTO sessions VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) ON CONFLICT (id) \
         DO UPDATE SET image = $6, state = $8, storage = $9, last_used_at = $10, erase_at = $11, body = $12",
    )
    .bind(&*session.id)
    .bind(&*session.key.org)
    .bind(hex::encode(&*session.key.conversation))
    .bind(&*session.user)
    .bind(&*session.agent)
    .bind(&*session.image)
    .bind(&*session.scope)
    .bind(session.state.to_string())
    .bind(text(&session.storage))
    .bind(session.last_used_at.0)
    .bind(session.erase_at.map(|at| at.0))
    .bind(json(session))
}
