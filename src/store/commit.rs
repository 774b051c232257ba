//! Commits a transaction. PostgreSQL's answer can be lost on its way, and a caller who took that for a failure would
//! write the same change and its audit entry again.

use std::time::{Duration, Instant};

use sqlx::{Any, Transaction, query_scalar};

use super::Store;
use crate::model::Result;

/// How long to try to learn what became of a commit.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(100);

impl Store {
    /// An error means that nothing was stored, unless the database has been out of reach ever since.
    pub(super) async fn commit(&self, mut tx: Transaction<'_, Any>) -> Result<()> {
        if self.shared.is_none() {
            return Ok(tx.commit().await?);
        }
        let id: String = query_scalar("SELECT pg_current_xact_id()::text").fetch_one(&mut *tx).await?;
        match tx.commit().await {
            Err(_) if self.was_committed(&id).await => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    async fn was_committed(&self, transaction: &str) -> bool {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            let ask = query_scalar::<_, String>("SELECT COALESCE(pg_xact_status($1::text::xid8), 'forgotten')");
            match ask.bind(transaction).fetch_one(&self.readers).await {
                Ok(status) if status != "in progress" => return status == "committed",
                _ => tokio::time::sleep(PAUSE).await,
            }
        }
        false
    }
}
