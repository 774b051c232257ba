//! Sessions, and the tombstones of deleted conversations.

use sqlx::{Any, AnyConnection, Row, any::AnyArguments, query, query::Query};

use super::{
    Store, audit,
    batch::{Durability, Statement},
    calls::was_saved,
    claims::lock,
    format::{Stored, encode},
    grants,
    query::{Sql, record, text},
    workspaces,
};
use crate::model::*;

const SAVE: &str = "UPDATE sessions SET image = $1, state = $2, storage = $3, last_used_at = $4, erase_at = $5, body = $6, \
    lease_ends_at = $7 WHERE id = $8 AND node = $9";

impl Store {
    pub async fn session(&self, key: &SessionKey) -> Result<Option<SessionRecord>> {
        let select = by_key("SELECT body, node FROM sessions WHERE org = $1 AND conversation = $2", key);
        Ok(self.sessions_where(select).await?.pop())
    }

    pub async fn is_deleted(&self, key: &SessionKey) -> Result<bool> {
        Ok(tombstone(key).fetch_optional(&self.readers).await?.is_some())
    }

    /// Creates a session on this node. Fails, recoverably, if another node has just made or deleted the conversation.
    pub async fn create_session(&self, session: &SessionRecord, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        lock(&mut tx, &conversation_lock(&session.key)).await?;
        let insert = query(
            "INSERT INTO sessions VALUES ($1, $2, $3, $4, $5, $6, $7, $8, NULL, $9, NULL, $10, $11, $12) \
             ON CONFLICT DO NOTHING",
        );
        let SessionRecord { id, key, user, agent, image, scope, state, .. } = session;
        let texts = [id, &*key.org, &hex::encode(&*key.conversation), user, agent, image, scope, &state.to_string()];
        let insert = texts.into_iter().fold(insert, |insert, text: &str| insert.bind(text));
        let insert = insert.bind(session.last_used_at.0).bind(&self.node).bind(encode(session));
        let insert = insert.bind(session.lease_ends_at().map(|at| at.0));
        if insert.execute(&mut *tx).await?.rows_affected() == 0
            || tombstone(key).fetch_optional(&mut *tx).await?.is_some()
        {
            return Err(Error::moved());
        }
        audit::append(&mut tx, change).await?;
        self.commit(tx).await
    }

    /// Updates a session of this node. Pass `claim` when the session is becoming live.
    pub async fn save_session(
        &self,
        session: &SessionRecord,
        change: Option<Change>,
        claim: Option<Claim>,
        durability: Durability,
    ) -> Result<()> {
        let claim = claim.filter(|_| self.shared.is_some());
        if change.is_none() && claim.is_none() {
            let statement = Statement::new(SAVE, save(session, &self.node), durability)?;
            return was_saved(self.execute(statement).await?);
        }
        let mut tx = self.writer.begin().await?;
        self.reserve(&mut tx, claim.as_ref()).await?;
        self.save_own(&mut tx, session).await?;
        if let Some(change) = change {
            audit::append(&mut tx, change).await?;
        }
        self.commit(tx).await
    }

    /// Saves a session whose files are gone.
    pub async fn reset_session(&self, session: &SessionRecord, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        self.save_own(&mut tx, session).await?;
        workspaces::end(&mut tx, &session.key).await?;
        workspaces::forget_staged_files(&mut tx, &session.id).await?;
        grants::lock(&mut tx).await?;
        let principal = change.principal.clone();
        audit::append(&mut tx, change).await?;
        grants::end_with_workspace(&mut tx, &session.id, &principal).await?;
        self.commit(tx).await
    }

    /// Replaces the session, if there is one, with a tombstone. It must not be another node's.
    pub async fn delete_conversation(&self, key: &SessionKey, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        lock(&mut tx, &conversation_lock(key)).await?;
        grants::lock(&mut tx).await?;
        let deleted = by_key("DELETE FROM sessions WHERE org = $1 AND conversation = $2 RETURNING node", key);
        for row in deleted.fetch_all(&mut *tx).await? {
            (row.try_get::<&str, _>(0)? == self.node).then_some(()).ok_or_else(Error::moved)?;
        }
        workspaces::end(&mut tx, key).await?;
        let bury = query("INSERT INTO tombstones VALUES ($1, $2) ON CONFLICT DO NOTHING");
        let bury = bury.bind(Digest::of_value(&key.to_form()).to_string()).bind(Timestamp::now().0);
        if bury.execute(&mut *tx).await?.rows_affected() > 0 {
            audit::append(&mut tx, change).await?;
        }
        self.commit(tx).await
    }

    /// Deletes the records of a conversation's calls, writes and artifacts.
    pub async fn purge_conversation(&self, key: &SessionKey, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        by_key("DELETE FROM tool_calls WHERE org = $1 AND conversation = $2", key).execute(&mut *tx).await?;
        by_key("DELETE FROM workspaces WHERE org = $1 AND conversation = $2", key).execute(&mut *tx).await?;
        by_key("DELETE FROM artifacts WHERE org = $1 AND conversation = $2", key).execute(&mut *tx).await?;
        audit::append(&mut tx, change).await?;
        self.commit(tx).await
    }

    /// One page of sessions, with one extra if another page follows.
    pub async fn list_sessions(&self, filter: &SessionFilter, page: &Page) -> Result<Vec<SessionRecord>> {
        let sql = Sql::new("SELECT body, node FROM sessions WHERE TRUE")
            .filter(" AND org = ", text(&filter.org))
            .filter(" AND user_name = ", text(&filter.user))
            .one_of(" AND agent", &filter.agents)
            .filter(" AND state = ", text(&filter.state))
            .filter(" AND scope = ", text(&filter.scope));
        let sql = if filter.oldest_first { sql.page_from_oldest(page) } else { sql.page(page) };
        self.sessions_where(sql.build()).await
    }

    pub async fn sessions_in_scope(&self, org: &Name, scope: &Name) -> Result<Vec<SessionRecord>> {
        let select = query("SELECT body, node FROM sessions WHERE org = $1 AND scope = $2 ORDER BY id");
        self.sessions_where(select.bind(&**org).bind(&**scope)).await
    }

    /// This node's sessions that were live, or had their files in memory, when the previous daemon stopped.
    pub async fn sessions_to_recover(&self) -> Result<Vec<SessionRecord>> {
        let select =
            query("SELECT body, node FROM sessions WHERE node = $1 AND (state = 'live' OR storage = 'memory')");
        self.sessions_where(select.bind(&self.node)).await
    }

    /// Up to 1000 of this node's sessions whose files are due for erasure: unused since `unused_since`,
    /// or past `erase_at`.
    pub async fn sessions_to_erase(&self, unused_since: Timestamp) -> Result<Vec<SessionRecord>> {
        let select = query(
            "SELECT body, node FROM sessions WHERE node = $1 AND storage IN ('disk', 'memory') AND last_used_at < $2 \
             UNION ALL SELECT body, node FROM sessions WHERE erase_at < $3 AND node || '' = $1 LIMIT 1000",
        );
        self.sessions_where(select.bind(&self.node).bind(unused_since.0).bind(Timestamp::now().0)).await
    }

    /// Up to 1000 sessions, of this node or of none, that have no files and are unused since `unused_since`.
    pub async fn sessions_to_forget(&self, unused_since: Timestamp) -> Result<Vec<SessionRecord>> {
        let select = query(
            "SELECT body, node FROM sessions WHERE node IN ($1, '') AND storage IS NULL AND last_used_at < $2 LIMIT 1000",
        );
        self.sessions_where(select.bind(&self.node).bind(unused_since.0)).await
    }

    /// Up to 1000 sessions, of this node or of none, whose lease has ended.
    pub async fn sessions_out_of_lease(&self) -> Result<Vec<SessionRecord>> {
        let select =
            query("SELECT body, node FROM sessions WHERE lease_ends_at <= $1 AND node || '' IN ($2, '') LIMIT 1000");
        self.sessions_where(select.bind(Timestamp::now().0).bind(&self.node)).await
    }

    pub async fn forget_session(&self, id: &Id, change: Change) -> Result<()> {
        self.audited(query("DELETE FROM sessions WHERE id = $1").bind(&**id), change, None).await
    }

    /// The ids of this node's sessions.
    pub async fn session_ids(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar("SELECT id FROM sessions WHERE node = $1")
            .bind(&self.node)
            .fetch_all(&self.readers)
            .await?)
    }

    /// Runs a query that selects `body, node`, and returns the sessions.
    pub(super) async fn sessions_where(&self, select: Query<'_, Any, AnyArguments>) -> Result<Vec<SessionRecord>> {
        let session = |row: sqlx::any::AnyRow| Ok(SessionRecord { node: row.try_get(1)?, ..record(row)? });
        select.fetch_all(&self.readers).await?.into_iter().map(session).collect()
    }

    async fn save_own(&self, tx: &mut AnyConnection, session: &SessionRecord) -> Result<()> {
        was_saved(save(session, &self.node).execute(tx).await?.rows_affected())
    }
}

fn by_key<'q>(statement: &'static str, key: &SessionKey) -> Query<'q, Any, AnyArguments> {
    query(statement).bind(&*key.org).bind(hex::encode(&*key.conversation))
}

fn tombstone<'q>(key: &SessionKey) -> Query<'q, Any, AnyArguments> {
    query("SELECT 1 FROM tombstones WHERE digest = $1").bind(Digest::of_value(&key.to_form()).to_string())
}

/// The name of a conversation's lock. There are only 256 names, so that the table of locks stays small.
fn conversation_lock(key: &SessionKey) -> String {
    format!("conversation {:.2}", Digest::of_value(&key.to_form()).to_string())
}

/// The statement that updates a session. It changes nothing unless the session belongs to `node`.
pub(super) fn save<'q>(session: &SessionRecord, node: &str) -> Query<'q, Any, AnyArguments> {
    query(SAVE)
        .bind(&*session.image)
        .bind(session.state.to_string())
        .bind(text(&session.storage))
        .bind(session.last_used_at.0)
        .bind(session.erase_at.map(|at| at.0))
        .bind(encode(session))
        .bind(session.lease_ends_at().map(|at| at.0))
        .bind(&*session.id)
        .bind(node)
}
