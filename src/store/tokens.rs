//! Tokens, by the digests of their secrets. Each change is stored with its audit entry.

use sqlx::{AnyConnection, query, query_scalar};

use super::{
    Store, audit,
    format::encode,
    grants,
    query::{Sql, record, records, text},
};
use crate::model::*;

impl Store {
    /// A token for a session goes with that session, and replaces any of its tokens that has the same secret.
    pub async fn add_token(&self, token: &Token, secret: Digest, session: Option<&Id>, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        grants::lock(&mut tx).await?;
        audit::append(&mut tx, change).await?;
        if let Some(maker) = &token.made_by {
            check_not_revoked(&mut tx, maker).await?;
        }
        if let Some(session) = session {
            let ended = query("DELETE FROM tokens WHERE session_id = $1 AND (digest = $2 OR ends_at <= $3)");
            ended.bind(&**session).bind(secret.to_string()).bind(Timestamp::now().0).execute(&mut *tx).await?;
        }
        let insert = query("INSERT INTO tokens VALUES ($1, $2, $3, $4, $5, $6, $7)").bind(&*token.id);
        let insert = insert.bind(secret.to_string()).bind(text(&token.org)).bind(token.expires_at.0);
        insert.bind(encode(token)).bind(text(&token.made_by)).bind(text(&session)).execute(&mut *tx).await?;
        self.commit(tx).await
    }

    /// Stores a token as revoked. The tokens that it has made go with it, and so do the grants of all of them.
    pub async fn revoke_token(&self, token: &Token, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        grants::lock(&mut tx).await?;
        let principal = change.principal.clone();
        audit::append(&mut tx, change).await?;
        // One that has expired may have given a grant that has not.
        let made = query(
            "SELECT body FROM tokens WHERE made_by = $1 AND (ends_at > $2 OR id IN (SELECT token_id FROM grants))",
        );
        let made: Vec<Token> = records(made.bind(&*token.id).bind(Timestamp::now().0).fetch_all(&mut *tx).await?)?;
        for ended in made.iter().chain([token]) {
            let update = query("UPDATE tokens SET ends_at = $1, body = $2 WHERE id = $3").bind(Timestamp::now().0);
            let body = encode(&Token { revoked_at: token.revoked_at, ..ended.clone() });
            update.bind(body).bind(&*ended.id).execute(&mut *tx).await?;
            grants::end_with_token(&mut tx, &ended.id, &principal).await?;
        }
        self.signal(&mut tx, Signal::Governance).await?;
        self.commit(tx).await
    }

    pub async fn token(&self, id: &Id) -> Result<Option<Token>> {
        let select = query("SELECT body FROM tokens WHERE id = $1").bind(&**id);
        select.fetch_optional(&self.readers).await?.map(record).transpose()
    }

    pub async fn token_for(&self, secret: Digest) -> Result<Option<Token>> {
        let select = query("SELECT body FROM tokens WHERE digest = $1").bind(secret.to_string());
        select.fetch_optional(&self.readers).await?.map(record).transpose()
    }

    /// One page of the tokens that are for no session, with one extra if another page follows.
    pub async fn list_tokens(&self, org: &Option<Name>, page: &Page) -> Result<Vec<Token>> {
        let sql = Sql::new("SELECT body FROM tokens WHERE session_id IS NULL").filter(" AND org = ", text(org));
        records(sql.page(page).build().fetch_all(&self.readers).await?)
    }

    /// How many of a session's tokens are still valid.
    pub async fn count_tokens_of(&self, session: &Id) -> Result<i64> {
        let count = query_scalar("SELECT COUNT(*) FROM tokens WHERE session_id = $1 AND ends_at > $2");
        Ok(count.bind(&**session).bind(Timestamp::now().0).fetch_one(&self.readers).await?)
    }

    /// How many of the tokens that a delegator's token has made are still valid.
    pub async fn count_tokens_made_by(&self, maker: &Id) -> Result<i64> {
        let count = query_scalar("SELECT COUNT(*) FROM tokens WHERE made_by = $1 AND ends_at > $2");
        Ok(count.bind(&**maker).bind(Timestamp::now().0).fetch_one(&self.readers).await?)
    }
}

pub(super) async fn check_not_revoked(connection: &mut AnyConnection, id: &Id) -> Result<()> {
    let row = query("SELECT body FROM tokens WHERE id = $1").bind(&**id).fetch_optional(connection).await?;
    match row.map(record).transpose()? {
        Some(Token { revoked_at: None, .. }) => Ok(()),
        _ => Err(Reason::Unauthenticated.because("the token has been revoked")),
    }
}
