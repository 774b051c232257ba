//! The grants that are in force. Each is stored, and ended, with its audit entry.

use sqlx::{AnyConnection, query};

use super::{
    Store, audit, claims,
    format::encode,
    query::{Sql, record, records, text},
    tokens,
};
use crate::model::*;

impl Store {
    pub async fn grant(&self, id: &Id) -> Result<Option<Grant>> {
        unexpired().bind(" AND id = ", &**id).build().fetch_optional(&self.readers).await?.map(record).transpose()
    }

    pub async fn grants_of(&self, session: &Id) -> Result<Vec<Grant>> {
        let select = unexpired().bind(" AND session_id = ", &**session).text(" ORDER BY id");
        records(select.build().fetch_all(&self.readers).await?)
    }

    /// One page of grants, with one extra if another page follows.
    pub async fn list_grants(&self, filter: &GrantFilter, page: &Page) -> Result<Vec<Grant>> {
        let select = unexpired()
            .filter(" AND org = ", text(&filter.org))
            .filter(" AND conversation = ", filter.conversation.as_deref().map(hex::encode))
            .filter(" AND user_name = ", text(&filter.user))
            .one_of(" AND agent", &filter.agents);
        records(select.page(page).build().fetch_all(&self.readers).await?)
    }

    /// Ends a grant, unless someone else has just done so.
    pub async fn end_grant(&self, grant: &Grant, principal: &str, cause: &str) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        lock(&mut tx).await?;
        end_all(&mut tx, " AND id = ", &grant.id, principal, cause).await?;
        self.signal(&mut tx, Signal::Governance).await?;
        self.commit(tx).await
    }

    pub async fn forget_expired_grants(&self) -> Result<()> {
        query("DELETE FROM grants WHERE ends_at <= $1").bind(Timestamp::now().0).execute(&self.writer).await?;
        Ok(())
    }
}

/// A transaction that gives or ends grants, or makes or revokes a token, takes this before it touches them or the audit
/// log. So a revocation never misses what its token is just giving.
pub(super) async fn lock(connection: &mut AnyConnection) -> Result<()> {
    claims::lock(connection, "grants").await
}

pub(super) async fn insert(connection: &mut AnyConnection, grant: &Grant) -> Result<()> {
    let created = entry(&grant.giver, "grant.created", grant).with("expires", grant.expires_at);
    audit::append(connection, created.with("call", &grant.call_id)).await?;
    if let Some(token) = &grant.giver_token {
        tokens::check_not_revoked(connection, token).await?;
    }
    let Provenance { session_id, key, user, agent } = &grant.holder;
    query("INSERT INTO grants VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)")
        .bind(&*grant.id)
        .bind(&**session_id)
        .bind(&*key.org)
        .bind(hex::encode(&*key.conversation))
        .bind(&**user)
        .bind(&**agent)
        .bind(text(&grant.giver_token))
        .bind(grant.expires_at.0)
        .bind(encode(grant))
        .execute(connection)
        .await?;
    Ok(())
}

pub(super) async fn end_with_workspace(connection: &mut AnyConnection, session: &Id, principal: &str) -> Result<()> {
    end_all(connection, " AND session_id = ", session, principal, "the workspace was reset").await
}

pub(super) async fn end_with_token(connection: &mut AnyConnection, token: &Id, principal: &str) -> Result<()> {
    end_all(connection, " AND token_id = ", token, principal, "its giver's token was revoked").await
}

async fn end_all(
    connection: &mut AnyConnection,
    condition: &'static str,
    id: &Id,
    principal: &str,
    cause: &str,
) -> Result<()> {
    let delete = Sql::new("DELETE FROM grants").bind(" WHERE ends_at > ", Timestamp::now().0).bind(condition, &**id);
    for grant in records(delete.text(" RETURNING body").build().fetch_all(&mut *connection).await?)? {
        audit::append(connection, entry(principal, "grant.ended", &grant).with("cause", cause)).await?;
    }
    Ok(())
}

fn unexpired() -> Sql {
    Sql::new("SELECT body FROM grants").bind(" WHERE ends_at > ", Timestamp::now().0)
}

fn entry(principal: &str, action: &str, grant: &Grant) -> Change {
    let key = &grant.holder.key;
    let change = Change::new(Some(&key.org), principal, action, &grant.id);
    let change = grant.giver_user.iter().fold(change, |change, user| change.with("giver_user", user));
    change.with("grant", &grant.scope).with("conversation", &key.conversation)
}
