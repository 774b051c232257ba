//! The console's links and cookies, by the digests of their secrets.

use sqlx::query;

use super::{Store, format::encode, query::record};
use crate::model::*;

impl Store {
    /// Stores a sign-in link or cookie, and deletes those that have expired.
    pub async fn add_sign_in(&self, secret: Digest, who: &Vouched, ends_at: Timestamp, change: Change) -> Result<()> {
        query("DELETE FROM sign_ins WHERE ends_at < $1").bind(Timestamp::now().0).execute(&self.writer).await?;
        let insert = query("INSERT INTO sign_ins VALUES ($1, $2, $3)").bind(secret.to_string());
        self.audited(insert.bind(ends_at.0).bind(encode(who)), change, None).await
    }

    pub async fn sign_in(&self, secret: Digest) -> Result<Option<Vouched>> {
        let select = query("SELECT body FROM sign_ins WHERE digest = $1 AND ends_at > $2").bind(secret.to_string());
        select.bind(Timestamp::now().0).fetch_optional(&self.readers).await?.map(record).transpose()
    }

    /// Deletes and returns a sign-in, so that only one caller can use it.
    pub async fn take_sign_in(&self, secret: Digest) -> Result<Option<Vouched>> {
        let delete = query("DELETE FROM sign_ins WHERE digest = $1 AND ends_at > $2 RETURNING body");
        let taken = delete.bind(secret.to_string()).bind(Timestamp::now().0).fetch_all(&self.writer).await?;
        taken.into_iter().next().map(record).transpose()
    }
}
