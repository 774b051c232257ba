//! The outbox of notices not yet delivered to webhooks. Each is written with the change that it reports.

use sqlx::{AnyConnection, query, query_as};

use super::Store;
use crate::model::*;

impl Store {
    /// Claims up to `most` of a webhook's notices that are due. Nobody else gets them before `until`.
    pub async fn claim_notices(&self, webhook: &str, most: usize, until: Timestamp) -> Result<Vec<Notice>> {
        let claim = query_as(
            "UPDATE outbox SET due_at = $1, attempts = attempts + 1 WHERE due_at <= $2 AND id IN \
             (SELECT id FROM outbox WHERE webhook = $3 AND due_at <= $2 ORDER BY due_at LIMIT $4) \
             RETURNING id, body, attempts",
        );
        let claim = claim.bind(until.0).bind(Timestamp::now().0).bind(webhook).bind(most as i64);
        let notice = |(id, body, attempts): (String, _, _)| {
            Ok(Notice { id: id.parse()?, webhook: webhook.into(), body, attempts })
        };
        claim.fetch_all(&self.writer).await?.into_iter().map(notice).collect()
    }

    /// Records delivery attempts: each notice is given the time of its next attempt or, with none, removed.
    pub async fn settle_notices(&self, outcomes: &[(Id, Option<Timestamp>)]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for (id, retry_at) in outcomes {
            let statement = match retry_at {
                Some(at) => query("UPDATE outbox SET due_at = $1 WHERE id = $2").bind(at.0),
                None => query("DELETE FROM outbox WHERE id = $1"),
            };
            statement.bind(&**id).execute(&mut *tx).await?;
        }
        self.commit(tx).await
    }

    /// Deletes the notices made before `made_before`, and all but the newest `most`. Returns how many were deleted.
    pub async fn expire_notices(&self, made_before: Timestamp, most: usize) -> Result<u64> {
        let delete = query(
            "DELETE FROM outbox WHERE created_at < $1 OR id <= (SELECT id FROM outbox ORDER BY id DESC LIMIT 1 OFFSET $2)",
        );
        Ok(delete.bind(made_before.0).bind(most as i64).execute(&self.writer).await?.rows_affected())
    }
}

pub(super) async fn insert(connection: &mut AnyConnection, notice: &Notice) -> Result<()> {
    // Ignore a duplicate, since a save is repeated if the answer to its commit is lost.
    let insert = query("INSERT INTO outbox VALUES ($1, $2, $3, $3, $4, $5) ON CONFLICT (id) DO NOTHING");
    let insert = insert.bind(&*notice.id).bind(&notice.webhook);
    insert.bind(Timestamp::now().0).bind(notice.attempts).bind(&notice.body).execute(connection).await?;
    Ok(())
}
