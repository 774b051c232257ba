//! Links, by the digests of their secrets. Each is made, used and revoked with its audit entry.

use sqlx::{Row, any::AnyRow, query};

use super::{
    Store,
    format::encode,
    query::{Sql, record, text},
};
use crate::model::*;

impl Store {
    pub async fn add_link(&self, link: &WebLink, secret: Digest, change: Change) -> Result<()> {
        let Provenance { session_id, key, agent, .. } = &link.holder;
        let insert = query("INSERT INTO links VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, 0, $10)")
            .bind(&*link.id)
            .bind(secret.to_string())
            .bind(&**session_id)
            .bind(&*key.org)
            .bind(hex::encode(&*key.conversation))
            .bind(&**agent)
            .bind(&*link.call_id)
            .bind(text(&link.maker.token))
            .bind(link.expires_at.0)
            .bind(encode(link));
        self.audited(insert, change, None).await
    }

    pub async fn link(&self, id: &Id) -> Result<Option<WebLink>> {
        Ok(self.links(in_force().bind(" AND id = ", &**id)).await?.pop())
    }

    pub async fn link_for(&self, secret: Digest) -> Result<Option<WebLink>> {
        Ok(self.links(in_force().bind(" AND digest = ", secret.to_string())).await?.pop())
    }

    /// One page of links, with one extra if another page follows. No `agents` means all of them.
    pub async fn list_links(&self, filter: &LinkFilter, agents: &[Name], page: &Page) -> Result<Vec<WebLink>> {
        let select = in_force()
            .filter(" AND org = ", text(&filter.org))
            .filter(" AND conversation = ", filter.conversation.as_deref().map(hex::encode))
            .one_of(" AND agent", agents);
        self.links(select.page(page)).await
    }

    pub async fn count_links(&self, session: &Id) -> Result<usize> {
        let select = in_force().bind(" AND session_id = ", &**session);
        Ok(select.build().fetch_all(&self.readers).await?.len())
    }

    /// Records a use, unless the link has had `most` of them.
    pub async fn note_link_use(&self, id: &Id, most: i64, change: Change) -> Result<()> {
        let update = query("UPDATE links SET uses = uses + 1 WHERE id = $1 AND uses < $2");
        self.audited(update.bind(&**id).bind(most), change, None).await
    }

    pub async fn revoke_link(&self, id: &Id, change: Change) -> Result<()> {
        self.audited(query("UPDATE links SET ends_at = 0 WHERE id = $1").bind(&**id), change, Some(Signal::Governance))
            .await
    }

    pub async fn has_revoked_link(&self, call: &Id) -> Result<bool> {
        let select = query("SELECT 1 FROM links WHERE call_id = $1 AND ends_at = 0").bind(&**call);
        Ok(select.fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn forget_expired_links(&self) -> Result<()> {
        query("DELETE FROM links WHERE ends_at BETWEEN 1 AND $1")
            .bind(Timestamp::now().0)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    async fn links(&self, select: Sql) -> Result<Vec<WebLink>> {
        let with_uses = |row: AnyRow| Ok(WebLink { uses: row.try_get(1)?, ..record(row)? });
        select.build().fetch_all(&self.readers).await?.into_iter().map(with_uses).collect()
    }
}

/// A link needs its maker's token and its call's record. A preview's call must still be running.
fn in_force() -> Sql {
    let now = Timestamp::now().0;
    Sql::new("SELECT body, uses FROM links")
        .bind(" WHERE ends_at > ", now)
        .bind(" AND (token_id IS NULL OR EXISTS (SELECT 1 FROM tokens WHERE id = token_id AND tokens.ends_at > ", now)
        .text("))")
        .text(
            " AND NOT EXISTS (SELECT 1 FROM links AS other WHERE other.call_id = links.call_id AND other.ends_at = 0)",
        )
        .text(" AND EXISTS (SELECT 1 FROM tool_calls WHERE id = call_id")
        .text(" AND (function <> 'forward_port' OR state = 'running'))")
}
